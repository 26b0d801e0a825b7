//! The progress engine.
//!
//! Every operation is part of a [`Machine`], whose `poll` never blocks. A thread that waits polls
//! the machine that it waits for, and the [`Worker`]'s thread polls those that no one waits for.
//! A [`Task`] holds the machine, and sees that one of the two always does:
//!
//! | When | What happens |
//! |---|---|
//! | A thread leaves a machine with [heavy](Backlog::Heavy) work | The worker is woken |
//! | It leaves light work | The worker takes that up within milliseconds, unless a thread keeps coming back. So a request that is soon waited for costs no system call |
//! | A machine is stuck for long | It *arms* its channels, whose next event wakes its [`Signal`] |
//! | A signal is woken | That wakes the threads that wait for its machine, or else the worker |
//!
//! Only the worker sleeps in `epoll`. Other threads park, so they need no descriptors.

mod backoff;
mod completion;
mod lock;
#[cfg(all(test, loom))]
mod loom_models;
mod signal;
mod task;
mod wait;
mod worker;

pub(crate) use backoff::{Backoff, EAGER_SPINS, SPINS_ON_SOCKETS, WaitPolicy, spin};
pub use completion::{Completion, Completions, contain, panic_text};
pub use signal::{Backlog, Signal};
pub(crate) use signal::{Next, Runnable};
pub use task::{Drive, Guard, Handle, Machine, Task};
pub use wait::wait_until;
pub(crate) use worker::Registration;
pub use worker::{Caller, Worker};
