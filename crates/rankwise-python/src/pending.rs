//! An operation that is under way.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;
use rankwise::raw;

use crate::memory::Bytes;
use crate::{error, waiting};

/// A message's source, tag and bytes.
type Receipt = (usize, u32, usize);

/// Any number of threads may wait for it. Dropping it ends only a receive.
#[pyclass(frozen, module = "rankwise._native")]
pub(crate) struct Pending {
    request: Arc<raw::Request>,
    /// Until the program has seen the end. Locked only with the GIL, and so never at a fork.
    buffers: Mutex<Option<Buffers>>,
}

pub(crate) enum Buffers {
    /// The operation goes on if the program loses interest.
    Kept(Vec<Bytes>),
    /// A receive that then leaves its message to the next.
    Withdrawn(Bytes),
}

impl Pending {
    /// # Safety
    /// `buffers` are those of the request, and are [`Buffers::Withdrawn`] only for a receive.
    pub(crate) unsafe fn new(request: raw::Request, buffers: Buffers) -> Self {
        Self { request: Arc::new(request), buffers: Mutex::new(Some(buffers)) }
    }

    pub(crate) fn request(&self) -> &raw::Request {
        &self.request
    }

    fn lend(&self, buffers: Buffers) -> Loan {
        Loan(self.request.clone(), buffers)
    }

    fn advance(&self, py: Python, limit: Duration) -> PyResult<bool> {
        let is_over = waiting::advance(py, &self.request, limit)?;
        if is_over {
            // Their owners' finalizers run after the lock is released.
            let buffers = self.buffers.lock().take();
            drop(buffers.map(|buffers| self.lend(buffers)));
        }
        Ok(is_over)
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        match self.buffers.get_mut().take() {
            // SAFETY: it is the receive's buffer, and keeps the bytes.
            Some(Buffers::Withdrawn(bytes)) => unsafe { self.request.abandon(bytes.span(), bytes) },
            Some(kept) => self.request.keep(self.lend(kept)),
            None => {}
        }
    }
}

/// Buffers that are dropped once their request is over.
struct Loan(Arc<raw::Request>, Buffers);

impl Drop for Loan {
    fn drop(&mut self) {
        // After a failure a stream may still use them.
        if let (true, Buffers::Kept(all)) = (self.0.has_failed(), &mut self.1) {
            all.extract_if(.., |it| it.memory().gpu.is_some()).for_each(std::mem::forget);
        }
    }
}

#[pymethods]
impl Pending {
    /// Returns whether it has ended, well or not, within so many seconds.
    fn ends_within(&self, py: Python, seconds: f64) -> PyResult<bool> {
        self.advance(py, Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX))
    }

    /// Waits for its end, and raises its error.
    pub(crate) fn result(&self, py: Python) -> PyResult<Option<Receipt>> {
        self.advance(py, Duration::MAX)?;
        let status = py.detach(|| self.request.outcome()).map_err(error::convert)?;
        Ok(status.map(|it| (it.source(), it.tag(), it.count::<u8>())))
    }
}
