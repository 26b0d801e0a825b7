//! Buffered sends. The copies are on the heap, where the attached buffer's size bounds their sum.

use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rankwise::raw::Round;

use crate::abi::*;
use crate::count::Count;
use crate::error::{Error, Outcome};
use crate::pointer::Out;
use crate::work::Work;

/// How long a send waits for room. The program may know that an earlier message has been received
/// before this rank has been told.
const GRACE: Duration = Duration::from_secs(2);

pub(crate) static OF_PROCESS: SendBuffer = SendBuffer(Mutex::new(None));

#[derive(Default)]
pub(crate) struct SendBuffer(Mutex<Option<Attached>>);

struct Attached {
    address: usize,
    size: usize,
    /// Those that may be under way, each with its bytes, and the sum of those.
    sends: Vec<(Work, usize)>,
    used: usize,
    /// How many there are to be at the next look. It doubles, so that looks cost little a send.
    next_look: usize,
}

impl Attached {
    fn has_room(&self, len: usize) -> bool {
        self.address == BUFFER_AUTOMATIC || len <= self.size - self.used
    }

    fn forget_finished(&mut self) -> Outcome {
        let mut round = Round::default();
        for (mut work, len) in self.sends.extract_if(.., |it| it.0.test(&mut round)) {
            self.used -= len;
            work.finish().outcome?;
        }
        self.next_look = 2 * self.sends.len();
        Ok(())
    }

    fn make_room(&mut self, len: usize) -> Outcome {
        if self.sends.len() >= self.next_look {
            self.forget_finished()?;
        }
        let mut since = None;
        while !self.has_room(len) {
            let Self { size, used, .. } = *self;
            ensure!(
                len <= size && since.get_or_insert_with(Instant::now).elapsed() < GRACE,
                ERR_BUFFER,
                "the message has {len} bytes, but the attached buffer has {size}, with {used} in use"
            );
            thread::yield_now();
            self.forget_finished()?;
        }
        Ok(())
    }
}

impl SendBuffer {
    pub(crate) fn is_attached(&self) -> bool {
        self.0.lock().is_some()
    }

    /// Has `launch` start a send of `len` bytes, if there is room for it here.
    pub(crate) fn send(&self, len: usize, launch: impl FnOnce() -> Outcome<Work>) -> Outcome {
        let mut buffer = self.0.lock();
        let buffer =
            buffer.as_mut().ok_or_else(|| Error::new(ERR_BUFFER, "no buffer is attached"))?;
        buffer.make_room(len)?;
        buffer.sends.push((launch()?, len));
        buffer.used += len;
        Ok(())
    }

    pub(crate) fn attach(&self, address: usize, size: impl Count) -> Outcome {
        let size = if address == BUFFER_AUTOMATIC { 0 } else { size.count()? };
        let mut buffer = self.0.lock();
        ensure!(buffer.is_none(), ERR_BUFFER, "a buffer is attached already");
        *buffer = Some(Attached { address, size, sends: Vec::new(), used: 0, next_look: 0 });
        Ok(())
    }

    /// Without a buffer it gives a null one, on which programs rely to swap theirs in.
    pub(crate) fn detach<C: Count>(&self, address: Out<usize>, size: Out<C>) -> Outcome {
        self.flush()?;
        let (found, len) = self.0.lock().take().map_or((0, 0), |it| (it.address, it.size));
        address.set(found).and(size.set(C::or_undefined(len)))
    }

    pub(crate) fn flush(&self) -> Outcome {
        let mut sends = self.take_sends();
        sends.wait();
        sends.finish().outcome
    }

    pub(crate) fn take_sends(&self) -> Work {
        let mut buffer = self.0.lock();
        let Some(buffer) = buffer.as_mut() else { return Work::NONE };
        buffer.used = 0;
        Work::All(buffer.sends.drain(..).map(|it| it.0).collect())
    }
}
