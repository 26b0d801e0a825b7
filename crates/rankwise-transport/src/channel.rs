use bytemuck::{Pod, Zeroable};
use rankwise_platform::{Sleeper, Span};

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
pub struct Slot {
    /// Where to write the message. Valid until it is posted.
    pub ptr: *mut u8,
    /// Whether non-temporal stores would reach the peer sooner.
    pub streaming: bool,
}

/// The oldest message that has not been released.
#[derive(Clone, Copy, Debug)]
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
/// [`slot_size`](crate::Options::slot_size) bytes, and a channel has room for at least two.
pub trait Channel: Send {
    /// Finds room for a message of `len` bytes. Asking again before sending gives the same room.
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

/// What a lane needs of a channel in order to sleep on it.
pub(crate) trait Watched: Channel {
    /// Whether [`push`](Self::push) can have work.
    fn queues(&self) -> bool;

    /// Moves queued bytes along.
    fn push(&mut self);

    /// Asks to be woken by whatever happens from here on, and forgets what was awaited.
    fn arm(&mut self);

    /// Whether an operation has said "ask again" since [`arm`](Self::arm).
    fn is_awaited(&self) -> bool;

    /// Adds the descriptors, at most two, that can end a sleep.
    fn watch(&self, sleeper: &mut Sleeper);

    /// Undoes [`arm`](Self::arm).
    fn disarm(&mut self);
}
