//! Runs collective calls: selects a template, caches its plan, and walks the plan over a lane.
//!
//! It needs no control plane. Any [`Connector`](rankwise_transport::Connector) will do:
//!
//! ```
#![doc = include_str!("../examples/own_connector.rs")]
//! ```

mod binding;
mod cache;
mod call;
mod engine;
mod error;
mod executor;
mod job;
mod selector;
mod signature;

pub use call::{Buffers, Call};
pub use error::{Error, Result};
pub use executor::Executor;
pub use selector::{Candidate, Request, Selector};
pub use signature::{Board, Signature};
