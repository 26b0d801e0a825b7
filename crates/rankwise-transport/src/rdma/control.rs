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

/// The kinds of note. None uses all fields.
pub(super) const OFFER: u32 = 0;
/// The sender has connected in this attempt.
pub(super) const READY: u32 = 1;
pub(super) const RECEIPT: u32 = 2;
/// These are about [stripes](super::stripes). The end that reads sends the first two.
pub(super) const CALL: u32 = 3;
pub(super) const HANG_UP: u32 = 4;
pub(super) const ANSWER: u32 = 5;
pub(super) const DECLINE: u32 = 6;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Note {
    pub(super) kind: u32,
    pub(super) attempt: u32,
    /// How many frames the sender has, and the units that it holds of them. In an answer, how many
    /// it has written.
    pub(super) received: u64,
    pub(super) holds: [u32; 3],
    /// How many tries have failed, which tells what rail is next.
    pub(super) turn: u32,
    /// The number of a stripe's call, and its way.
    pub(super) call: u32,
    pub(super) way: u16,
    /// How many rails the sender has, and whether it offers its own port.
    pub(super) rails: u8,
    pub(super) is_home: u8,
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
