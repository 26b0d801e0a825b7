//! Frames that the pipe has not yet taken.

use std::collections::VecDeque;
use std::io;

use rankwise_platform::Span;

use crate::frame::MOST_UNDER_WAY;
use crate::pipe::Pipe;
use crate::pool::Pool;

/// A frame, or what is left of it.
struct Queued {
    /// The lane that waits for it to leave.
    lane: Option<u32>,
    /// Holds the header, and the payload unless that is lent.
    buffer: Vec<u8>,
    /// How many entries of [`Outbox::spans`] are its.
    spans: usize,
}

pub(super) struct Outbox {
    frames: VecDeque<Queued>,
    /// The unsent bytes of all frames, in order. No span is empty.
    spans: Vec<Span>,
    /// Places in the stream: the end of the last frame, and of what is written.
    end: u64,
    written: u64,
}

impl Outbox {
    pub(super) fn new() -> Self {
        let frames = VecDeque::with_capacity(MOST_UNDER_WAY);
        let spans = Vec::with_capacity(MOST_UNDER_WAY);
        Self { frames, spans, end: 0, written: 0 }
    }

    /// The place in the stream at which the latest frame ends.
    pub(super) fn end(&self) -> u64 {
        self.end
    }

    /// The place in the stream up to which the pipe has taken it.
    pub(super) fn position(&self) -> u64 {
        self.written
    }

    pub(super) fn len(&self) -> usize {
        self.frames.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    pub(super) fn holders(&self) -> impl Iterator<Item = u32> {
        self.frames.iter().filter_map(|frame| frame.lane)
    }

    /// Queues the first `len` bytes of `buffer`, and then `lent`.
    ///
    /// # Safety
    /// `lent` stays readable while the outbox has the lane among its [`holders`](Self::holders).
    pub(super) unsafe fn add(
        &mut self,
        lane: Option<u32>,
        buffer: Vec<u8>,
        len: usize,
        lent: &[Span],
    ) {
        let before = self.spans.len();
        self.frames.push_back(Queued { lane, buffer, spans: 0 });
        let frame = self.frames.back_mut().expect("just added");
        self.spans.push(Span::of(&frame.buffer[..len]));
        self.spans.extend(lent.iter().filter(|span| span.len > 0));
        frame.spans = self.spans.len() - before;
        self.end += (len + Span::total(lent)) as u64;
    }

    /// Writes until the outbox is empty or the pipe is full.
    pub(super) fn write(&mut self, pipe: &mut dyn Pipe, pool: &mut Pool) -> io::Result<()> {
        while !self.is_empty() {
            // SAFETY: each span lies in a queued buffer, or was lent to `add`.
            let Some(bytes) = (unsafe { pipe.write(&self.spans)? }) else { break };
            self.written += bytes as u64;
            let mut spent = self.spans.len() - Span::advance(&mut self.spans, bytes).len();
            self.spans.drain(..spent);
            while let Some(frame) = self.frames.pop_front_if(|frame| frame.spans <= spent) {
                spent -= frame.spans;
                pool.give(frame.buffer);
            }
            if let Some(frame) = self.frames.front_mut() {
                frame.spans -= spent;
            }
        }
        Ok(())
    }

    /// Ends `lane`'s loans by copying them. Dropping half a frame would ruin the other lanes.
    /// After an error, loans are left.
    pub(super) fn disown(&mut self, lane: u32, pool: &mut Pool) -> io::Result<()> {
        let mut first = 0;
        for frame in &mut self.frames {
            if frame.lane.take_if(|it| *it == lane).is_some() {
                let spans = first..first + frame.spans;
                let len = Span::total(&self.spans[spans.clone()]);
                let old = std::mem::replace(&mut frame.buffer, pool.take(len)?);
                let mut room = Span::of_mut(&mut frame.buffer[..len]);
                for span in self.spans.splice(spans, [room]) {
                    // SAFETY: the span is still lent or lies in `old`, and the room is ours.
                    room = room.skip(unsafe { span.scatter(&[room]) });
                }
                pool.give(old);
                frame.spans = 1;
            }
            first += frame.spans;
        }
        Ok(())
    }

    /// Forgets everything, when the pipe will take no more.
    pub(super) fn clear(&mut self) {
        self.spans.clear();
        self.frames.clear();
    }
}
