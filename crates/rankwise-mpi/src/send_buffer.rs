//! Buffered sends. The copies are on the heap: an attached buffer only bounds the size of each.

use parking_lot::Mutex;

use crate::abi::*;
use crate::count::Count;
use crate::error::{Error, Outcome};
use crate::pointer::Out;
use crate::work::Work;

pub(crate) static OF_PROCESS: SendBuffer = SendBuffer(Mutex::new(None));

#[derive(Default)]
pub(crate) struct SendBuffer(Mutex<Option<Attached>>);

struct Attached {
    address: usize,
    size: usize,
    /// Those that may be under way.
    sends: Vec<Work>,
    /// How many there are to be at the next look. It doubles, so that looks cost little a send.
    next_look: usize,
}

fn none_attached() -> Error {
    Error::new(ERR_BUFFER, "no buffer is attached")
}

impl SendBuffer {
    /// Has `launch` start a send of `len` bytes, if there is room for it here. Without a buffer
    /// here, the process's serves.
    pub(crate) fn send(&self, len: usize, launch: impl FnOnce() -> Outcome<Work>) -> Outcome {
        let mut buffers = [self, &OF_PROCESS].into_iter().map(|it| it.0.lock());
        let mut buffer = buffers.find(|it| it.is_some());
        let Attached { address, size, sends, next_look } =
            buffer.as_mut().and_then(|it| it.as_mut()).ok_or_else(none_attached)?;
        if sends.len() >= *next_look {
            sends.extract_if(.., |it| it.is_over()).try_for_each(|mut it| it.finish().outcome)?;
            *next_look = 2 * sends.len();
        }
        // The others don't count: one may have been received, and not yet be known to be over.
        let fits = *address == BUFFER_AUTOMATIC || len <= *size;
        ensure!(
            fits,
            ERR_BUFFER,
            "the message has {len} bytes, but the attached buffer has {size}"
        );
        launch().map(|work| sends.push(work))
    }

    pub(crate) fn attach(&self, address: usize, size: impl Count) -> Outcome {
        let size = if address == BUFFER_AUTOMATIC { 0 } else { size.count()? };
        let mut buffer = self.0.lock();
        ensure!(buffer.is_none(), ERR_BUFFER, "a buffer is attached already");
        *buffer = Some(Attached { address, size, sends: Vec::new(), next_look: 0 });
        Ok(())
    }

    /// Without a buffer it gives a null one, on which programs rely to swap theirs in.
    pub(crate) fn detach<C: Count>(&self, address: Out<usize>, size: Out<C>) -> Outcome {
        finish(self.take_sends())?;
        let (found, len) = self.0.lock().take().map_or((0, 0), |it| (it.address, it.size));
        address.set(found).and(size.set(C::or_undefined(len)))
    }

    pub(crate) fn take_sends(&self) -> Work {
        Work::All(self.0.lock().iter_mut().flat_map(|it| it.sends.drain(..)).collect())
    }
}

pub(crate) fn finish(mut sends: Work) -> Outcome {
    sends.wait();
    sends.finish().outcome
}
