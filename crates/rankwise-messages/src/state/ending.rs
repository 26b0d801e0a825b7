//! How transfers end when a peer or the lane fails, or the engine closes.

use std::sync::Arc;

use rankwise_transport::Span;

use super::State;
use crate::error::Error;
use crate::matching::{Body, Unexpected};
use crate::message::{Excess, Filter};
use crate::peer::Shared;
use crate::transfer::{Record, Transfer};

impl State {
    /// Ends every transfer, now and from here on.
    #[cold]
    pub(crate) fn fail(&mut self, failure: Error) {
        let Shared { lane, queues, done } = &mut self.shared;
        // No buffer goes back before the channels have let go of it.
        lane.cancel();
        if self.failure.is_none()
            && let Some(on_failure) = self.on_failure.clone()
        {
            let failure = failure.clone();
            done.push(move || on_failure(failure));
        }
        let failure = self.failure.get_or_insert(failure);
        self.own_sends = 0;
        self.active.clear();
        for peer in self.peers.iter_mut().flatten() {
            if peer.holds_copies() {
                self.loss.get_or_insert(failure.clone());
            }
            peer.fail(failure.clone(), done);
        }
        let own = queues.drain().into_iter().filter_map(|message| match message.body {
            Body::Own(transfer) => Some(transfer),
            _ => None,
        });
        let successors = self.successors.drain().map(|(_, receive)| receive);
        for transfer in
            own.chain(queues.cancel_all(|_| true)).chain(successors).chain(self.closing.take())
        {
            transfer.finish(Err(failure.clone()), done);
        }
    }

    /// Fails what needs `rank`. A receive from anyone fails only when no peer is left.
    #[cold]
    pub(super) fn lose(&mut self, rank: usize, failure: Error) {
        let peer = self.peers[rank].as_deref_mut().expect("it is active");
        let is_first = peer.failure.is_none();
        let holds_copies = peer.holds_copies();
        peer.stop(&mut self.shared);
        if self.allows_leaving && peer.has_left {
            peer.discard_eager_sends(&mut self.shared.done);
            return peer.fail(failure, &mut self.shared.done);
        }
        peer.fail(failure.clone(), &mut self.shared.done);
        let is_lost =
            |rank| rank == self.rank || self.known(rank).is_some_and(|it| it.failure.is_some());
        let is_alone = (0..self.size).all(is_lost);
        let Shared { queues, done, .. } = &mut self.shared;
        for transfer in queues.cancel_all(|source| source.map_or(is_alone, |it| it == rank)) {
            transfer.finish(Err(failure.clone()), done);
        }
        if holds_copies {
            self.loss.get_or_insert(failure.clone());
        }
        if is_first && let Some(on_failure) = self.on_failure.clone() {
            done.push(move || on_failure(failure));
        }
    }

    /// From here on nothing is received, so that a peer which also closes needn't wait for us.
    /// If sends have yet to leave, it gives a record that is done when they have.
    pub(crate) fn close(&mut self) -> Option<Arc<Record>> {
        self.is_closing = true;
        self.turn_away(false);
        if self.is_busy() && self.closing.is_none() {
            let record = self.new_record(Filter::ANY, true);
            // SAFETY: it has no bytes.
            self.closing = Some(unsafe { Transfer::new(Span::EMPTY, Excess::Leave, record) });
            // Making it may have shown an abort.
            self.turn_away(false);
        }
        self.closing.as_ref().map(|closing| closing.record.clone())
    }

    pub(super) fn turn_away(&mut self, moved: bool) {
        self.own_sends = 0;
        let successors = self.successors.drain().map(|(_, receive)| receive);
        for receive in self.shared.queues.cancel_all(|_| true).into_iter().chain(successors) {
            receive.finish(Err(dropped()), &mut self.shared.done);
        }
        let lingers = self.is_busy();
        for Unexpected { arrival, body } in self.shared.queues.drain() {
            let source = arrival.status.source;
            match body {
                // If we have nothing to wait for, the lane's closing tells the peer.
                Body::Rendezvous(number) if lingers && self.peer(source).failure.is_none() => {
                    self.activate(source).refuse(number);
                }
                Body::Eager(_) if lingers => self.free_credit(arrival.status),
                Body::Own(send) => send.finish(Err(dropped()), &mut self.shared.done),
                _ => {}
            }
        }
        let is_busy = self.is_busy();
        if let Some(closing) = self.closing.take_if(|_| !is_busy) {
            closing.finish(Err(dropped()), &mut self.shared.done);
        } else if moved && let Some(closing) = &self.closing {
            closing.note_piece();
        }
    }
}

pub(super) fn dropped() -> Error {
    Error::aborted("the communicator was dropped")
}
