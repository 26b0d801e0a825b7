//! Tagged messages between ranks, over a [lane](rankwise_transport::Lane).
//!
//! ```
//! use rankwise_messages::{Filter, Message, MessageEngine};
//! use rankwise_transport::{Abort, Endpoint, InProcess, Options, Route};
//!
//! let mut ranks = Vec::new();
//! for (rank, connector) in InProcess::connectors(2, |_, _| Route::Shm).into_iter().enumerate() {
//!     let lane = Endpoint::new(connector, Options::default())?.lane(0, Abort::new()?)?;
//!     ranks.push(MessageEngine::new(rank, 2, lane)?);
//! }
//!
//! ranks[0].transfer(Message::send(b"hello", 1, 7))?;
//! let mut buffer = [0; 16];
//! let status = ranks[1].transfer(Message::receive(&mut buffer, Filter::ANY))?;
//! assert_eq!((status.source(), status.tag()), (0, 7));
//! assert_eq!(&buffer[..status.count::<u8>()], b"hello");
//! # Ok::<(), rankwise_messages::Error>(())
//! ```
//!
//! A small message is *eager*: it goes at once, and waits at the receiver if it is unexpected. Any
//! other takes a *rendezvous*: the sender is ready to send, the receiver says that it is clear to
//! send once a receive has matched, and the bytes follow. So a rank can always take all that a
//! channel holds, and no message blocks one behind it.

mod credit;
mod deadline;
mod engine;
mod error;
mod matching;
mod message;
mod peer;
mod request;
mod state;
mod transfer;
mod wire;

pub use deadline::Deadline;
pub use engine::{Matched, MessageEngine, Started};
pub use error::{Error, Overflow, Result};
pub use message::{Excess, Filter, Message, Status};
pub use request::{Request, Withdrawal};
