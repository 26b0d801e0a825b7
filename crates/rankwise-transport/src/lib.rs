//! Message channels between ranks, over shared memory, TCP and RDMA.
//!
//! A rank has one [`Endpoint`], which opens a *link* to a peer on first use, through a
//! [`Connector`]. A link carries any number of *lanes*. Each [`Lane`] has a [`Channel`] to each
//! peer, with credits of its own, so a stalled lane never blocks another.
//!
//! ```
//! use rankwise_transport::{Abort, Endpoint, Envelope, InProcess, Options, Route};
//!
//! let mut lanes = Vec::new();
//! for connector in InProcess::connectors(2, |_, _| Route::Shm) {
//!     lanes.push(Endpoint::new(connector, Options::default())?.lane(0, Abort::new()?)?);
//! }
//! let (mut second, mut first) = (lanes.remove(1), lanes.remove(0));
//!
//! let sender = std::thread::spawn(move || first.send(1, Envelope::default(), b"hello"));
//! let (_, bytes) = second.receive(0)?;
//! assert_eq!(bytes, b"hello");
//! # sender.join().unwrap()?;
//! # Ok::<(), rankwise_transport::Error>(())
//! ```
//!
//! Network links are TCP, unless the endpoints' [`Options`] have a [`Nic`], which needs the feature
//! `rdma`. On each transport, [`OneSided`] puts into and gets from a peer's [`Region`].

mod abort;
mod channel;
mod connector;
mod context;
mod counters;
mod endpoint;
mod error;
mod keeper;
mod lane;
mod link;
mod memory;
mod metered;
mod nic;
mod one_sided;
#[cfg(feature = "rdma")]
mod rdma;
mod shm;
mod tcp;
mod wait;

pub use abort::Abort;
pub use bytemuck::Pod;
pub use channel::{Channel, Envelope, LEAST_LOAN, Message, Slot};
pub use connector::{Connector, InProcess, Route};
pub use context::Context;
pub use counters::{LinkCounters, Medium, Traffic};
pub use endpoint::{Endpoint, Options};
pub use error::{Error, Result};
pub use lane::{Lane, Port};
pub use memory::{Descriptor, Region, Rights, SharedBuffer};
pub use nic::{Nic, RdmaCounters, RdmaOptions};
pub use one_sided::{OneSided, Remote, Transfer};
pub use rankwise_platform::{Socket, Span};
pub use wait::Progress;
