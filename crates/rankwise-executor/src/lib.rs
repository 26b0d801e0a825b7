//! Runs collective calls: selects a template, caches its plan, and walks the plan over a lane.
//! With the feature `cuda`, it also runs them on device memory in the order of a stream.
//! A [`Queue`] runs calls in the background.
//!
//! It needs no control plane. Any [`Connector`](rankwise_transport::Connector) will do:
//!
//! ```
#![doc = include_str!("../examples/own_connector.rs")]
//! ```

mod binding;
mod cache;
mod call;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "cuda")]
mod device;
mod engine;
mod error;
mod executor;
mod flight_recorder;
mod foreign;
mod group;
mod observer;
mod prepared;
mod queue;
mod scratch;
mod selector;
mod signature;
#[cfg(any(feature = "cuda", test))]
#[cfg_attr(not(feature = "cuda"), expect(dead_code, unreachable_pub))]
mod stream;

#[cfg(feature = "cuda")]
pub use call::DeviceLoan;
pub use call::{Buffers, Call};
#[cfg(feature = "cuda")]
pub use cuda::DeviceBuffers;
#[cfg(feature = "cuda")]
pub use device::DeviceSettings;
pub use error::{Error, Result};
pub use executor::Executor;
pub use flight_recorder::FlightRecorder;
pub use foreign::check_outside_operator;
pub use observer::{Event, Lack, Observer, StepObserver, StreamStep};
pub use queue::{Queue, Request, Turn};
pub use scratch::ScratchPool;
pub use selector::{Candidate, Query, Selector};
pub use signature::Signature;
#[cfg(feature = "cuda")]
pub use stream::{Pending, StreamFailure, StreamHold, Transfer};
