//! The proxy's dealings with one peer.
//!
//! Staged bytes cross the channel, a channel's slot at a time. For bytes that the peer reads in
//! place, an empty message says that a slot is full, and a *credit* that it is free again.

use std::collections::VecDeque;

use rankwise_transport::{self as transport, Envelope, Lane, Port, Progress, Span};

use super::step::{ProxyOp, SLOTS};
use super::teardown::UNMAPPED;
use crate::error::{Error, Result};
use crate::signature::Signature;

/// No call has the number zero.
const CREDIT: Envelope = Envelope([0; 3]);

#[derive(Default)]
pub(super) struct Connection {
    peer: usize,
    staged: bool,
    /// [`push`](Self::push) opens it.
    port: Option<Port>,
    /// Our slots that are promised to a step, or hold what the peer has yet to get.
    taken: usize,
    outgoing: VecDeque<Outgoing>,
    /// The peer's slots that it has said are full, and that no step has been promised.
    announced: VecDeque<Envelope>,
    /// Our staged slots that hold a message which the stream has yet to use.
    held: usize,
    /// The bytes that have come of the next staged message.
    filled: usize,
}

struct Outgoing {
    step: u64,
    envelope: Envelope,
    /// `None` once all of it is with the channel.
    rest: Option<Span>,
}

impl Connection {
    pub(super) fn new(peer: usize, staged: bool) -> Self {
        Self { peer, staged, ..Self::default() }
    }

    fn lost(&self, lane: &Lane) -> transport::Error {
        transport::Error::Lost { peer: lane.endpoint().name_of(self.peer), was_reset: false }
    }

    /// Brings the message within the stream's reach, and checks that it is the one expected.
    pub(super) fn receive(&mut self, op: &ProxyOp, lane: &mut Lane) -> Result<Progress> {
        let check = |envelope, has_length: bool| {
            if has_length && envelope == op.signature.seal(op.form) {
                return Ok(());
            }
            Err(Error::refusal(op.peer, op.signature, Signature::unseal(envelope).0))
        };
        if !self.staged {
            self.listen_until(lane, |it| !it.announced.is_empty())?;
            let Some(envelope) = self.announced.pop_front() else { return Ok(Progress::Stuck) };
            return check(envelope, true).map(Progress::Done);
        }
        let most = lane.endpoint().options().slot_size;
        let mut progress = Progress::Stuck;
        while self.held < SLOTS
            && let Some(port) = self.port
            && let Some(message) = lane.peek(port)?
        {
            if message.envelope == UNMAPPED {
                return Err(self.lost(lane).into());
            }
            let rest = op.bytes.skip(self.filled);
            check(message.envelope, message.len == rest.len.min(most))?;
            // SAFETY: the slot is free and has room, and the lane is cancelled before it goes.
            if !unsafe { lane.channel(port).read_into(&[Span { len: message.len, ..rest }])? } {
                break;
            }
            lane.release(port)?;
            self.filled += message.len;
            progress = Progress::Moved;
            if self.filled == op.bytes.len {
                self.filled = 0;
                self.held += 1;
                return Ok(Progress::Done(()));
            }
        }
        Ok(progress)
    }

    /// Whether what the stream has read so far is known to be what the peer sent. A peer that fails
    /// closes its channel, and then its stream may overwrite a slot while ours reads it.
    pub(super) fn confirm_read(&mut self, lane: &mut Lane) -> Result<bool> {
        if self.staged {
            return Ok(true);
        }
        Ok(lane.channel(self.port.expect("a message has come")).confirm_open()?)
    }

    /// The stream has used the oldest message, in `step`.
    pub(super) fn consumed(&mut self, step: u64) {
        if self.staged {
            self.held -= 1;
        } else {
            self.outgoing.push_back(Outgoing { step, envelope: CREDIT, rest: Some(Span::EMPTY) });
        }
    }

    pub(super) fn has_room(&mut self, lane: &mut Lane) -> Result<bool> {
        Ok(self.listen_until(lane, |it| it.taken < SLOTS)?)
    }

    pub(super) fn take_room(&mut self) {
        self.taken += 1;
    }

    /// Whether the peer has read all that it was sent.
    pub(super) fn is_read(&mut self, lane: &mut Lane) -> transport::Result<bool> {
        self.listen_until(lane, |it| it.taken == 0)
    }

    /// The stream has written the message, in `step`.
    pub(super) fn send(&mut self, step: u64, op: ProxyOp) {
        let rest = Some(if self.staged { op.bytes } else { Span::EMPTY });
        self.outgoing.push_back(Outgoing { step, envelope: op.signature.seal(op.form), rest });
    }

    pub(super) fn oldest_unsent(&self) -> Option<u64> {
        self.outgoing.front().map(|outgoing| outgoing.step)
    }

    /// Gives the channel what it will take, and returns whether that was anything.
    pub(super) fn push(&mut self, lane: &mut Lane) -> Result<bool> {
        if self.port.is_none() {
            self.port = lane.open(self.peer)?;
        }
        let Some(port) = self.port else { return Ok(false) };
        let most = lane.endpoint().options().slot_size;
        let channel = lane.channel(port);
        let mut moved = false;
        while let Some(next) = self.outgoing.front_mut() {
            if let Some(rest) = next.rest {
                let piece = Span { len: rest.len.min(most), ..rest };
                if channel.reserve(piece.len)?.is_none() {
                    break;
                }
                // SAFETY: there is room, and the slot stays as it is until the flush or a cancel.
                unsafe {
                    if channel.borrows(&[piece]) {
                        channel.lend(next.envelope, &[piece])?;
                    } else if !channel.send_copy(next.envelope, piece)? {
                        break;
                    }
                }
                next.rest = Some(rest.skip(piece.len)).filter(|it| it.len > 0);
            } else if channel.flush()? {
                self.outgoing.pop_front();
                self.taken -= usize::from(self.staged);
            } else {
                break;
            }
            moved = true;
        }
        Ok(moved)
    }

    /// Takes the peer's notes until `enough` holds, and returns whether it does. It looks no further,
    /// since the peer may rightly have left.
    fn listen_until(
        &mut self,
        lane: &mut Lane,
        enough: impl Fn(&Self) -> bool,
    ) -> transport::Result<bool> {
        while !self.staged
            && !enough(self)
            && let Some(port) = self.port
            && let Some(note) = lane.peek(port)?
        {
            match note.envelope {
                UNMAPPED => return Err(self.lost(lane)),
                CREDIT if self.taken > 0 => self.taken -= 1,
                envelope if self.announced.len() < SLOTS => self.announced.push_back(envelope),
                _ => {
                    let peer = lane.endpoint().name_of(self.peer);
                    let what = "it filled a slot out of turn";
                    return Err(transport::Error::Protocol { peer, what });
                }
            }
            lane.release(port)?;
        }
        Ok(enough(self))
    }
}
