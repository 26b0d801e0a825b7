//! Message channels between ranks, over shared memory and TCP.
//!
//! A rank has one [`Endpoint`], which opens a *link* to a peer on first use, through a
//! [`Connector`]. A link carries any number of *lanes*. Each [`Lane`] has a [`Channel`] to each
//! peer, with credits of its own, so a stalled lane never blocks another.
//!
//! ```
//! use rankwise_transport::{Abort, Endpoint, Envelope, InProcess, Options, Route};
//!
//! let mut lanes = Vec::new();
//! for connector in InProcess::connectors(2, |_, _| Route::SharedMemory) {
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

mod abort;
mod channel;
mod connector;
mod endpoint;
mod error;
mod heap;
mod lane;
mod shm;
mod tcp;
mod wait;

pub use abort::Abort;
pub use channel::{Channel, Envelope, LEAST_LOAN, Message, Slot};
pub use connector::{Connector, InProcess, Route};
pub use endpoint::{Endpoint, Options};
pub use error::{Error, Result};
pub use heap::SharedBuffer;
pub use lane::{Lane, Port};
pub use rankwise_platform::{Socket, Span};
pub use wait::Progress;
