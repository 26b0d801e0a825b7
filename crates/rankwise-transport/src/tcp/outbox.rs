//! Frames that the socket has not yet taken.

use std::collections::VecDeque;
use std::io;
use std::net::TcpStream;

use rankwise_platform::{Span, socket};

use super::frame::WINDOW;
use super::pool::{Buffer, Pool};

/// A frame, or what is left of it.
struct Queued {
    /// The lane that waits for it to leave. No one waits for a frame of credit.
    lane: Option<u32>,
    /// Holds the header, and the payload unless that is lent.
    buffer: Buffer,
    /// How many entries of [`Outbox::spans`] are its.
    spans: usize,
}

pub(super) struct Outbox {
    frames: VecDeque<Queued>,
    /// The unsent bytes of all frames, in order. No span is empty.
    spans: Vec<Span>,
}

impl Outbox {
    pub(super) fn new() -> Self {
        let room = WINDOW as usize;
        Self { frames: VecDeque::with_capacity(room), spans: Vec::with_capacity(room) }
    }

    pub(super) fn len(&self) -> usize {
        self.frames.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    pub(super) fn holds(&self, lane: u32) -> bool {
        self.frames.iter().any(|frame| frame.lane == Some(lane))
    }

    /// Queues the first `len` bytes of `buffer`, and then `lent`.
    ///
    /// # Safety
    /// `lent` stays readable while the outbox [`holds`](Self::holds) the lane.
    pub(super) unsafe fn add(
        &mut self,
        lane: Option<u32>,
        buffer: Buffer,
        len: usize,
        lent: &[Span],
    ) {
        let before = self.spans.len();
        self.frames.push_back(Queued { lane, buffer, spans: 0 });
        let frame = self.frames.back_mut().expect("just added");
        self.spans.push(Span::of(&frame.buffer[..len]));
        self.spans.extend(lent.iter().filter(|span| span.len > 0));
        frame.spans = self.spans.len() - before;
    }

    /// Writes until the outbox is empty or the socket is full.
    pub(super) fn write(&mut self, stream: &TcpStream, pool: &mut Pool) -> io::Result<()> {
        while !self.is_empty() {
            // SAFETY: each span lies in a queued buffer, or was lent to `add`.
            let Some(bytes) = (unsafe { socket::write(stream, &self.spans)? }) else { break };
            let mut spent = self.spans.len() - Span::advance(&mut self.spans, bytes).len();
            self.spans.drain(..spent);
            while let Some(frame) = self.frames.pop_front_if(|frame| frame.spans <= spent) {
                spent -= frame.spans;
                pool.give(frame.buffer);
            }
            self.frames.front_mut().into_iter().for_each(|frame| frame.spans -= spent);
        }
        Ok(())
    }

    /// Ends `lane`'s loans by copying them. Dropping half a frame would ruin the other lanes.
    pub(super) fn disown(&mut self, lane: u32, pool: &mut Pool) {
        let mut first = 0;
        for frame in &mut self.frames {
            if frame.lane == Some(lane) {
                let spans = first..first + frame.spans;
                let len = Span::total(&self.spans[spans.clone()]);
                let old = std::mem::replace(&mut frame.buffer, pool.take(len));
                let mut room = Span::of_mut(&mut frame.buffer[..len]);
                for span in self.spans.splice(spans, [room]) {
                    // SAFETY: the span is still lent or lies in `old`, and the room is ours.
                    room = room.skip(unsafe { span.scatter(&[room]) });
                }
                pool.give(old);
                (frame.lane, frame.spans) = (None, 1);
            }
            first += frame.spans;
        }
    }

    /// Forgets everything, when the socket will take no more.
    pub(super) fn clear(&mut self) {
        self.spans.clear();
        self.frames.clear();
    }
}
