use bytemuck::{Pod, Zeroable};
use rankwise_platform::{SharedFile, Sleeper, Span};

use crate::Result;

/// No channel [borrows](Channel::borrows) a message of fewer bytes: copying it is quicker than
/// waiting for its return.
pub const LEAST_LOAN: usize = 2048;

/// Three words that travel with a message, in its flag's cache line. The transport doesn't read
/// them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Envelope(pub [u64; 3]);

/// Room for one outgoing message, lent by the channel.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Slot {
    /// Where to write the message. Valid until it is posted, another length is reserved or the lane
    /// is dropped.
    pub ptr: *mut u8,
    /// Whether non-temporal stores would reach the peer sooner.
    pub streaming: bool,
    /// Whether the peer reads this memory itself, from another core.
    pub crosses_caches: bool,
}

/// The oldest message that has not been released.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Message {
    /// What the sender wrote on it.
    pub envelope: Envelope,
    /// Its length in bytes.
    pub len: usize,
    /// Its bytes, valid until the release, if they can be read in place. Otherwise use
    /// [`Channel::fetch`] or [`Channel::read_into`].
    pub payload: Option<*const u8>,
}

/// One lane's two-way, ordered stream of messages with one peer.
///
/// No method blocks: `None` and `false` mean "ask again". A message is at most
/// [`slot_size`](crate::Options::slot_size) bytes, and a channel has room for at least two. When its
/// lane is dropped, the peer gets what was flushed and then [`Lost`](crate::Error::Lost).
///
/// # Panics
/// Sending follows `reserve`, and reading and releasing follow `peek`. A message is released only once
/// its bytes are there: in its `payload`, from `fetch` or by `read_into`.
pub trait Channel: Send + sealed::Sealed {
    /// Finds room for a message of `len` bytes. Asking again for as many gives the same room.
    fn reserve(&mut self, len: usize) -> Result<Option<Slot>>;

    /// Sends what was written to the reserved slot.
    fn post(&mut self, envelope: Envelope) -> Result<()>;

    /// Whether sending `pieces` from where they lie beats copying them to a slot.
    fn borrows(&self, pieces: &[Span]) -> bool;

    /// Sends `pieces` as one message, instead of the reserved slot.
    ///
    /// # Safety
    /// [`reserve`](Self::reserve) gave room for their total length, and
    /// [`borrows`](Self::borrows) accepted them. They stay alive until [`flush`](Self::flush)
    /// gives `true` or [`cancel`](Self::cancel) is called, and unchanged until then or until the
    /// peer has read them.
    unsafe fn lend(&mut self, envelope: Envelope, pieces: &[Span]) -> Result<()>;

    /// Whether all that was sent needs nothing more of this rank, its memory included.
    fn flush(&mut self) -> Result<bool>;

    /// Looks at the next message.
    fn peek(&mut self) -> Result<Option<Message>>;

    /// Brings the message that was peeked at into the channel's own memory, until its release.
    fn fetch(&mut self) -> Result<Option<*const u8>>;

    /// Moves the message that was peeked at straight into `pieces`. Returns whether it is all there.
    ///
    /// # Safety
    /// `pieces` have the message's length, and are the same on each try. They are writable and
    /// unused until this gives `true` or [`cancel`](Self::cancel) is called.
    unsafe fn read_into(&mut self, pieces: &[Span]) -> Result<bool>;

    /// Ends the use of the message that was peeked at, and gives its room back to the sender.
    ///
    /// An error means that the sender withdrew it meanwhile, so what was read is worthless.
    fn release(&mut self) -> Result<()>;

    /// Takes back all memory that the channel was given, and tells the peer to expect no more.
    fn cancel(&mut self);
}

pub(crate) mod sealed {
    pub trait Sealed {}
}

pub(crate) const MOST_WATCHED: usize = 5;

/// What this crate needs of a channel besides, mostly in order to sleep on it.
pub(crate) trait Watched: Channel {
    /// Whether [`push`](Self::push) can have work.
    fn queues(&self) -> bool;

    /// Moves queued bytes along.
    fn push(&mut self);

    /// Asks to be woken by whatever happens from here on, and forgets what was awaited.
    fn arm(&mut self);

    /// Whether an operation has said "ask again" since [`arm`](Self::arm).
    fn is_awaited(&self) -> bool;

    /// Adds the descriptors, at most [`MOST_WATCHED`], that can end a sleep.
    fn watch(&self, sleeper: &mut Sleeper);

    /// Undoes [`arm`](Self::arm).
    fn disarm(&mut self);

    fn reach(&mut self) -> Reach<'_>;
}

/// How a channel can get at the peer's memory.
pub(crate) enum Reach<'a> {
    /// By mapping its shared heap.
    Heap(&'a SharedFile),
    #[cfg_attr(not(feature = "rdma"), expect(dead_code))]
    Direct(&'a mut dyn Direct),
    /// Only by asking it.
    Messages,
}

/// Reads and writes the peer's registered memory, in order with the channel's messages.
pub(crate) trait Direct {
    /// Takes as much of an access to `region` as there is room for, and returns how many bytes.
    ///
    /// # Safety
    /// The local bytes are readable, and for a get writable and unused, until
    /// [`settle`](Self::settle) gives `true` or the channel is cancelled or dropped.
    unsafe fn start(&mut self, access: Access, region: Target) -> Result<usize>;

    /// Whether all gets are complete, and all puts need nothing more of this rank.
    fn settle(&mut self) -> Result<bool>;
}

/// A put or a get of some bytes of a region.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Access {
    pub(crate) direction: Direction,
    pub(crate) local: Span,
    pub(crate) offset: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Put,
    Get,
}

/// A place in a peer's registered memory.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "rdma"), expect(dead_code))]
pub(crate) struct Target {
    pub(crate) address: u64,
    pub(crate) key: u32,
}

#[cfg(feature = "rdma")]
impl Target {
    pub(crate) fn skip(self, bytes: usize) -> Self {
        Self { address: self.address.wrapping_add(bytes as u64), ..self }
    }
}
