//! Operations that are under way.

mod callback;
pub(crate) mod raw;
pub(crate) mod wait;

use std::fmt;
use std::ops::ControlFlow::Continue;
use std::pin::Pin;
use std::ptr::NonNull;
use std::task::{Context, Poll};
use std::time::Duration;

use rankwise_transport::Span;
use rankwise_transport::progress::contain;

use crate::operation::Bound;
use crate::{Communicator, Error, Operation, TransportError};

/// An [`Operation`] that is under way. It advances in the background until it is over.
///
/// [`wait`](Self::wait) for it, or `.await` it on any runtime. Requests may be waited for in any
/// order. Dropping or forgetting one is safe: the operation goes on, and then drops its buffers.
/// Only a receive ends when it is dropped, and leaves any message that it had matched to the next.
///
/// A message has a time limit only while a thread waits for it. A task that awaits one needs a
/// timer of its runtime's.
#[must_use = "its buffers and any error come back through it"]
pub struct Request<B> {
    raw: raw::Request,
    /// Until it is given back. It is no `Box`, whose moves would void the pointers into it.
    operation: Option<NonNull<Operation<B>>>,
    /// The buffer of a receive that is to end when this is dropped.
    receiving: Option<Span>,
    /// [`discard`] for `B`, whose bounds a destructor can't ask for.
    discard: unsafe fn(&raw::Request, NonNull<Operation<B>>, Option<Span>),
}

// SAFETY: it owns the operation, and shared references don't reach that.
unsafe impl<B: Send> Send for Request<B> {}
// SAFETY: as above.
unsafe impl<B: Send> Sync for Request<B> {}

impl<B> Unpin for Request<B> {}

/// A failed operation, which keeps its buffers. `?` turns it into its error.
#[non_exhaustive]
pub struct Failed<B> {
    /// Why it failed.
    pub error: Error,
    /// The operation. One that is still under way doesn't come back: to a forked child, or to an
    /// operator that waits for it.
    pub operation: Option<Operation<B>>,
}

type Outcome<B> = std::result::Result<Operation<B>, Box<Failed<B>>>;

impl Communicator {
    /// Starts `operation`, and returns at once.
    ///
    /// Collectives run in the order in which they were started or called, whether or not they block.
    #[inline]
    pub fn start<B: Send + 'static>(&self, mut operation: Operation<B>) -> Request<B> {
        operation.status = None;
        let collective = operation.first_collective();
        let mut operation = NonNull::from(Box::leak(Box::new(operation)));
        let mut receiving = None;
        let raw = raw::Request::start(self, collective, || {
            let mut is_bound = false;
            // SAFETY: nothing else touches the operation until the request is over. If the request
            // is dropped, `discard` waits for that, and if it is forgotten, so is the operation.
            let started = contain(|| unsafe {
                operation.as_mut().bind(
                    #[inline(always)]
                    |bound| {
                        is_bound = true;
                        match bound {
                            Bound::Collective(call) => raw::Request::of_call(self, call),
                            Bound::Group(calls) => raw::Request::of_group(
                                self,
                                collective.expect("a group has one"),
                                calls,
                            ),
                            Bound::Message(message) => {
                                receiving = message.is_receive().then(|| message.buffer());
                                raw::Request::of_message(self, message)
                            }
                        }
                    },
                )
            });
            started.unwrap_or_else(|text| {
                // Unless the buffers' own code has panicked, they may be in use, and must leak.
                assert!(!is_bound, "{text}");
                Err(TransportError::Aborted(format!("a call panicked: {text}").into()).into())
            })
        });
        Request { raw, operation: Some(operation), receiving, discard: discard::<B> }
    }
}

/// Drops an operation when its request is over, on whichever thread. A withdrawn receive's message
/// first gets its bytes.
///
/// # Safety
/// The operation came from a box, and only the request uses it.
unsafe fn discard<B: Send + 'static>(
    request: &raw::Request,
    operation: NonNull<Operation<B>>,
    receiving: Option<Span>,
) {
    struct Owned<B>(NonNull<Operation<B>>);
    // SAFETY: it owns the operation.
    unsafe impl<B: Send> Send for Owned<B> {}
    impl<B> Drop for Owned<B> {
        fn drop(&mut self) {
            // SAFETY: the request is over.
            drop(unsafe { Box::from_raw(self.0.as_ptr()) });
        }
    }

    match receiving {
        // SAFETY: the operation has the buffer.
        Some(buffer) => unsafe { request.abandon(buffer, Owned(operation)) },
        None => request.keep(Owned(operation)),
    }
}

impl<B> Drop for Request<B> {
    #[inline]
    fn drop(&mut self) {
        if let Some(operation) = self.operation.take() {
            // SAFETY: it came from a box, and is ours.
            unsafe { (self.discard)(&self.raw, operation, self.receiving) };
        }
    }
}

impl<B> Request<B> {
    /// The outcome. The operation stays if it is still in use.
    #[inline]
    fn take(&mut self) -> Outcome<B> {
        assert!(self.operation.is_some(), "a request was polled after it had ended");
        let is_free = self.raw.is_over() && !self.raw.is_inherited();
        let outcome = self.raw.outcome();
        // SAFETY: it came from a box, and nothing else uses it once the request is over.
        let unbox = |it: NonNull<Operation<B>>| unsafe { *Box::from_raw(it.as_ptr()) };
        match (self.operation.take_if(|_| is_free || outcome.is_ok()).map(unbox), outcome) {
            (Some(mut operation), Ok(status)) => {
                operation.status = status;
                Ok(operation)
            }
            (operation, outcome) => {
                Err(Box::new(Failed { error: outcome.expect_err("it is not over"), operation }))
            }
        }
    }

    /// Does what can be done now, and returns whether it is over, so that [`wait`](Self::wait) would
    /// return at once.
    #[inline]
    pub fn test(&self) -> bool {
        self.raw.test()
    }

    /// Waits until it is over, and gives the operation back.
    #[inline]
    pub fn wait(mut self) -> std::result::Result<Operation<B>, Box<Failed<B>>> {
        self.settle();
        self.take()
    }

    /// Waits until it is over, and keeps the outcome. Another thread may [cancel](Self::cancel) it
    /// meanwhile.
    #[inline]
    pub fn settle(&self) {
        self.raw.wait();
    }

    /// Ends a receive with [`CallError::Cancelled`](crate::CallError::Cancelled), unless a message
    /// has matched it. Any other operation goes on.
    pub fn cancel(&self) {
        self.raw.cancel();
    }

    /// Has a receive go on and take its message even if this is dropped. That is of use where the
    /// program can reach the buffer by other means, or wants to discard a message.
    pub fn detached(mut self) -> Self {
        self.receiving = None;
        self
    }

    /// For callbacks, and for [waiting](crate::raw::wait_until) together with requests of other types.
    pub fn as_raw(&self) -> &raw::Request {
        &self.raw
    }

    /// Waits until one of `requests` is over, and gives its index. `None` if there are none.
    pub fn wait_any(requests: &[Self]) -> Option<usize> {
        let first_over = || requests.iter().position(|request| request.raw.is_over());
        if let found @ Some(_) = first_over() {
            return found;
        }
        let raw: Vec<_> = requests.iter().map(Self::as_raw).collect();
        let is_done = || raw.is_empty() || first_over().is_some();
        _ = wait::wait_until::<()>(&raw, is_done, || Continue(Duration::MAX));
        // From an operator none may be, and the wait for any then says why.
        first_over().or((!requests.is_empty()).then_some(0))
    }

    /// Waits until all are over, and gives their outcomes in order.
    pub fn wait_all(
        requests: impl IntoIterator<Item = Self>,
    ) -> Vec<std::result::Result<Operation<B>, Box<Failed<B>>>> {
        // An iterator may be what starts them.
        let started: Vec<_> = requests.into_iter().collect();
        started.into_iter().map(Self::wait).collect()
    }
}

impl<B> Future for Request<B> {
    type Output = std::result::Result<Operation<B>, Box<Failed<B>>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if self.raw.poll(context.waker()) { Poll::Ready(self.take()) } else { Poll::Pending }
    }
}

impl<B> From<Box<Failed<B>>> for Error {
    fn from(failed: Box<Failed<B>>) -> Self {
        failed.error
    }
}

impl<B> fmt::Debug for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<B> fmt::Display for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<B> std::error::Error for Failed<B> {}

impl<B> fmt::Debug for Request<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.raw.fmt(f)
    }
}
