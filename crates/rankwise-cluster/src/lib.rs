//! The control plane: how the ranks of a job find one another, prove that they belong, and connect.
//!
//! Each rank [joins](Member::join) through rank 0, and learns where all ranks sit and listen. Links
//! between ranks are then dialled in the background, on first use.
//!
//! ```
//! use rankwise_cluster::{Member, Ticket};
//!
//! let root = format!("@rankwise-example-{}", std::process::id());
//! let threads = [0, 1].map(|rank| {
//!     let ticket = Ticket::new(rank, 2, root.parse().unwrap());
//!     std::thread::spawn(move || Member::join(&ticket))
//! });
//! for thread in threads {
//!     let member = thread.join().unwrap()?;
//!     assert_eq!(member.layout().topology.hosts(), [vec![0, 1]]);
//! }
//! # Ok::<(), rankwise_cluster::Error>(())
//! ```
#![forbid(unsafe_code)]

mod address;
mod door;
mod error;
mod handshake;
mod layout;
mod member;
mod rendezvous;
mod ticket;
mod wire;

pub use address::{Address, AddressError};
pub use error::{Error, Result};
pub use handshake::Secret;
pub use layout::Layout;
pub use member::Member;
pub use ticket::Ticket;
