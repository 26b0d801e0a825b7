//! Calls in the order of a stream, which is given all of a call's work at once.
//!
//! The *proxy* follows them from the host, and ends them. It is a machine of the
//! [progress engine](rankwise_transport::progress) that makes no call of the device's driver, so any
//! thread may poll it, and nothing that the caller does can block it. On a failure it tells a
//! handler, which may end the process, and only then lets the stream go on.
//!
//! Where kernels can't wait for one another, the [`Enqueuer`] lays a call out in steps. Before each
//! that has messages the stream waits for a counter in host memory, `go`, and after it writes another,
//! `done`. The proxy raises `go` when the step's messages are there and its sends have room, and
//! passes the sends on when it sees `done`.
//!
//! Nothing here depends on CUDA, so the tests run it with a thread in place of the stream.

mod connection;
mod enqueue;
mod layout;
mod pending;
mod pipeline;
mod proxy;
mod step;
mod submitter;
#[cfg(test)]
mod tests;

pub(crate) use self::enqueue::{Enqueuer, Mode, Stream};
pub use self::layout::Transfer;
pub(crate) use self::layout::{Slots, received_forms};
#[cfg(feature = "cuda")]
pub(crate) use self::layout::{form_of_message, needs_forms, written_output};
pub use self::pending::Pending;
pub(crate) use self::proxy::FailureHandler;
#[cfg(feature = "cuda")]
pub(crate) use self::proxy::{Gate, NAP, Tracker};
pub use self::proxy::{StreamFailure, StreamHold};
#[cfg(feature = "cuda")]
pub(crate) use self::step::Step;
pub(crate) use self::step::{Counters, SLOTS};
#[cfg(feature = "cuda")]
pub(crate) use self::submitter::Submitter;
