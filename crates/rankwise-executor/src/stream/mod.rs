//! Runs plans in the order of a stream, which is given all of a call's work at once.
//!
//! No kernel ever waits. Before each pass that has messages the stream waits for a counter in host
//! memory, `go`, and after it writes another, `done`. The *proxy* raises `go` when the pass's messages
//! are there and its sends have room, and passes the sends on when it sees `done`. On a failure it
//! tells the *watchdog*, which may end the process, and then raises `go` for good.
//!
//! The proxy is a machine of the [progress engine](rankwise_transport::progress). It makes no call of
//! the device's driver, so any thread may poll it, and nothing that the caller does can block it.
//!
//! Nothing here depends on CUDA, so the tests run it with a thread in place of the stream.

mod connection;
mod enqueue;
mod pending;
mod pipeline;
mod proxy;
mod step;
mod teardown;
#[cfg(test)]
mod tests;

#[cfg(feature = "cuda")]
pub(crate) use self::enqueue::needs_forms;
pub(crate) use self::enqueue::{Enqueuer, Slots, Stream, received_forms};
pub use self::pending::Pending;
pub use self::proxy::StreamFailure;
pub(crate) use self::proxy::Watchdog;
pub(crate) use self::step::{Counters, SLOTS};
pub(crate) use self::teardown::teardown;
