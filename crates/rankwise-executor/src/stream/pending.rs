//! The handle of a call on a stream.

use std::fmt;
use std::ops::ControlFlow::Continue;
use std::sync::Arc;
use std::time::Duration;

use rankwise_transport::progress::{Completion, Drive, Handle, wait_until};

use super::proxy::Proxy;
use crate::error::Result;

/// A call that has been given to a stream. Dropping this doesn't affect the call.
#[derive(Clone)]
pub struct Pending {
    proxy: Handle<Proxy>,
    completion: Arc<Completion<Result<()>>>,
}

impl Pending {
    pub(super) fn new(proxy: Handle<Proxy>, completion: Arc<Completion<Result<()>>>) -> Self {
        Self { proxy, completion }
    }

    /// Its outcome, and the means to hear of that. Streams may be waiting for the thread that runs a
    /// callback, and it may be in a call of the executor. So a callback must call neither that nor CUDA.
    pub fn completion(&self) -> &Completion<Result<()>> {
        &self.completion
    }

    /// Whether it has succeeded, without advancing it.
    pub fn has_succeeded(&self) -> bool {
        matches!(self.completion.get(), Some(Ok(())))
    }

    fn is_over(&self) -> bool {
        self.completion.get().is_some()
    }

    /// Does what can be done now, and returns whether it has succeeded.
    pub fn test(&self) -> Result<bool> {
        if !self.is_over() {
            self.proxy.test(|| self.is_over());
        }
        Ok(self.completion.get().cloned().transpose()?.is_some())
    }

    /// Advances it on this thread until it has succeeded or failed.
    pub fn wait(&self) -> Result<()> {
        if !self.is_over() {
            _ = wait_until::<()>(&[self.proxy()], || self.is_over(), || Continue(Duration::MAX));
        }
        self.completion.get().expect("it is over").clone()
    }

    /// What a thread polls that [waits](wait_until) for several things.
    pub fn proxy(&self) -> &dyn Drive {
        self.proxy.as_drive()
    }
}

impl fmt::Debug for Pending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("outcome", &self.completion.get()).finish_non_exhaustive()
    }
}
