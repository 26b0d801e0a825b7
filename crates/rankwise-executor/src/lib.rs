//! Runs collective calls: selects a template, caches its plan, and walks the plan over a lane.
//! With the feature `cuda`, it also runs them on device memory in the order of a stream.
//! A [`Queue`] runs calls in the background, and a [`Mailroom`] carries tagged messages.
//!
//! It needs no control plane. Any [`Connector`](rankwise_transport::Connector) will do:
//!
//! ```
#![doc = include_str!("../examples/own_connector.rs")]
//! ```

mod background;
mod binding;
mod board;
mod cache;
mod call;
#[cfg(feature = "cuda")]
mod cuda;
mod engine;
mod error;
mod executor;
mod group;
mod job;
mod mail;
mod observer;
mod queue;
mod selector;
mod signature;
#[cfg(any(feature = "cuda", test))]
#[cfg_attr(not(feature = "cuda"), expect(dead_code, unreachable_pub))]
mod stream;

pub use board::Board;
pub use call::{Buffers, Call};
#[cfg(feature = "cuda")]
pub use cuda::{DeviceBuffers, DeviceLoan};
pub use error::{Error, Result};
pub use executor::Executor;
pub use mail::{Filter, Letter, Mailroom, Matched, Owner, Receipt, Status};
pub use observer::{Event, Lack, Observer};
pub use queue::{Errand, Queue};
pub use selector::{Candidate, Query, Selector};
pub use signature::Signature;
#[cfg(feature = "cuda")]
pub use stream::Pending;
