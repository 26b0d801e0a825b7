//! The notes that a link's ends send each other over TCP.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use rankwise_platform::Span;

use super::offer::Offer;
use crate::error::{Error, Result};
use crate::frame::{Body, Frame};
use crate::message::Envelope;
use crate::pipe::LaneSet;
use crate::wire::{Input, Wire};

/// Sets notes apart from the messages of a peer that has no NIC.
const ENVELOPE: Envelope = Envelope([u64::from_le_bytes(*b"rdma    "), 0, 0]);
const BODY: Body = Body::Message(ENVELOPE, size_of::<Note>());
/// Such a peer has no use for this lane.
const LANE: u32 = u32::MAX;

/// The kinds of note. Only an offer uses all fields.
pub(super) const OFFER: u32 = 0;
/// The sender has connected in this attempt.
pub(super) const READY: u32 = 1;
pub(super) const RECEIPT: u32 = 2;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Note {
    pub(super) kind: u32,
    pub(super) attempt: u32,
    /// How many frames the sender has, and the units that it holds of them.
    pub(super) received: u64,
    pub(super) holds: [u32; 3],
    pub(super) unused: u32,
    pub(super) offer: Offer,
}

pub(super) struct Control {
    peer: usize,
    wire: Box<dyn Wire>,
    /// Why a note could not be sent. It shows after the peer's last notes.
    failure: Option<Error>,
}

impl Control {
    pub(super) fn new(peer: usize, wire: Box<dyn Wire>) -> Self {
        Self { peer, wire, failure: None }
    }

    pub(super) fn send(&mut self, note: Note) {
        let sent = self.wire.reserve(size_of::<Note>()).and_then(|(buffer, payload)| {
            let frame = Frame { to: LANE, from: LANE, credit: 0, body: BODY };
            // SAFETY: the buffer has room for the note, and nothing is lent.
            unsafe {
                payload.cast::<Note>().write_unaligned(note);
                self.wire.send(frame, buffer, &[])
            }
        });
        self.failure = self.failure.take().or(sent.err());
        self.write();
    }

    fn write(&mut self) {
        if self.failure.is_none() {
            self.failure = self.wire.write().err();
        }
    }

    /// The next note. If there is none, the link is woken when there may be.
    pub(super) fn receive(&mut self) -> Result<Option<Note>> {
        while let Some(input) = self.wire.read()? {
            match input {
                Input::Header(Frame { body: BODY, .. }) => {}
                Input::Message(message) => {
                    let mut note = [Note::zeroed()];
                    // SAFETY: the note has the message's length.
                    unsafe { self.wire.read_into(&message, &[Span::of_mut(&mut note)])? };
                    self.wire.recycle(message.buffer);
                    return Ok(Some(note[0]));
                }
                _ => {
                    let what = "it uses TCP where this rank uses RDMA";
                    return Err(Error::Protocol { peer: self.peer, what });
                }
            }
        }
        self.write();
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        self.wire.arm(LaneSet::WORKER).map(|()| None)
    }

    pub(super) fn service(&mut self) -> Result<Option<Duration>> {
        self.wire.service()
    }

    pub(super) fn reconnections(&self) -> u64 {
        self.wire.reconnections()
    }

    pub(super) fn close(&mut self) {
        // Closing with bytes unread would reset the connection.
        while let Ok(Some(_)) = self.wire.read() {}
        self.wire.close();
    }
}
