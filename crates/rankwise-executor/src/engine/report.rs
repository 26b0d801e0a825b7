//! Tells an observer of each try at a pass.

use smallvec::SmallVec;

use super::action::Operands;
use super::pass::Pass;
use crate::{Event, Lack, Observer};

impl Pass<'_> {
    /// A pass that has nothing to do is no step.
    #[inline(never)]
    pub(super) fn announce(&self, observer: &mut dyn Observer) {
        if self.elements().is_some() {
            observer.note(Event::Trying(self.share));
        }
    }

    /// `operands` are as the try left them.
    #[inline(never)]
    pub(super) fn report(&self, is_done: bool, operands: &Operands, observer: &mut dyn Observer) {
        let action = self.action;
        let peers = self.cached.plan.peers();
        let ranks = |of: &[usize]| SmallVec::<[_; 8]>::from_iter(of.iter().map(|&it| peers[it]));
        let sources = ranks(action.receives());
        let destinations = ranks(action.sends());
        if !is_done {
            // Messages are found first, then room, and then bytes that are still on their way.
            let unfetched = operands.inbound.iter().position(|message| message.ptr.is_null());
            let (lack, peer) = match (
                sources.get(operands.inbound.len()),
                destinations.get(operands.borrowers.len()),
            ) {
                (Some(&peer), _) => (Lack::Message, peer),
                (None, Some(&peer)) => (Lack::Room, peer),
                (None, None) => (Lack::Message, sources[unfetched.unwrap_or(0)]),
            };
            return observer.note(Event::Stuck { strand: Some(self.share), lack, peer });
        }
        let Some(count) = self.elements() else { return };
        let received =
            operands.inbound.iter().map(|it| count * self.bound.kernel.size(it.form)).sum();
        let sent = destinations.len() * count * self.size(self.on_the_way(action.form));
        observer.note(Event::Stepped {
            strand: self.share,
            step: action.step,
            tile: self.tile,
            received: (&sources, received),
            sent: (&destinations, sent),
        });
    }
}
