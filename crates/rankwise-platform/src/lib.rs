//! Safe wrappers of the Linux interfaces that rankwise stands on: nameless shared memory, reads of
//! another process, sockets that carry descriptors, and sleeping on any of them. The feature `rdma`
//! adds wrappers of verbs for `rankwise-transport`, which are no part of the API.
//!
//! ```
//! use rankwise_platform::{Access, SharedFile};
//!
//! // The memory has no name in any file system, so it ends with its last user.
//! let file = SharedFile::create(c"example", 4096)?;
//! let (writer, reader) = (file.map(4096, Access::Write)?, file.map(4096, Access::Read)?);
//! // SAFETY: both mappings are alive, and no other thread uses them.
//! unsafe {
//!     writer.base().write(42);
//!     assert_eq!(reader.base().read(), 42);
//! }
//! # Ok::<(), std::io::Error>(())
//! ```

mod bell;
mod fork;
pub mod host;
mod memory;
mod process;
pub mod socket;
mod span;
#[cfg(feature = "rdma")]
#[doc(hidden)]
pub mod verbs;

pub use bell::{Bell, Interest, Sleeper};
pub use fork::{Birthplace, Unshared};
pub use memory::{Access, Mapping, SharedFile};
pub use process::Process;
pub use socket::Socket;
pub use span::Span;
