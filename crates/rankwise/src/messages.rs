//! Messages between two ranks.

use bytemuck::{cast_slice, cast_slice_mut};
use rankwise_executor::{self as executor, Filter, Letter, Mailroom};

use crate::{CallError, Communicator, Pod, Result, Status};

/// A send or a receive, for a [batch](Communicator::batch) or to [post](Communicator::post).
#[derive(Debug)]
pub struct Message<'a>(Letter<'a>);

impl<'a> Message<'a> {
    /// As [`Communicator::send`].
    pub fn send<T: Pod>(buffer: &'a [T], destination: usize, tag: u32) -> Self {
        Self(Letter::send(cast_slice(buffer), destination, tag.into()))
    }

    /// As [`Communicator::receive`].
    pub fn receive<T: Pod>(
        buffer: &'a mut [T],
        source: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
    ) -> Self {
        Self(Letter::receive(cast_slice_mut(buffer), filter(source, tag)))
    }

    /// Has a send wait until a receive has matched it, however small it is.
    #[inline]
    pub fn synchronous(mut self) -> Self {
        self.0.make_synchronous();
        self
    }

    /// Has a receive drop a message that is too long for it. That is still an error.
    #[inline]
    pub fn dropping_excess(mut self) -> Self {
        self.0.drop_excess();
        self
    }
}

/// A message that a [matched probe](Communicator::matched_probe) has set aside, so that no other
/// thread can receive it. Dropping this puts it back.
#[derive(Debug)]
pub struct Matched<'a> {
    comm: &'a Communicator,
    claimed: executor::Matched<'a>,
}

impl Matched<'_> {
    /// Whose it is, and how long.
    pub fn status(&self) -> Status {
        self.claimed.status()
    }

    /// Receives it into the start of `buffer`. If it is too long, it is put back.
    pub fn receive<T: Pod>(self, buffer: &mut [T]) -> Result<Status> {
        let (comm, filter) = (self.comm, filter(self.status().source(), None));
        let receive = || self.claimed.receive(cast_slice_mut(buffer));
        comm.by_mail(|_| comm.timed(Some("receive"), filter, receive, |&status| Some(status)))
    }
}

impl Communicator {
    /// Sends `buffer` to a rank, which may be this one. Messages from one rank with one tag are
    /// received in the order sent.
    ///
    /// A small message is copied, and the call returns at once. A large one waits for its receive,
    /// and so does any once the receiver holds its fill of unexpected ones.
    pub fn send<T: Pod>(&self, buffer: &[T], destination: usize, tag: u32) -> Result<()> {
        self.post(Message::send(buffer, destination, tag)).map(drop)
    }

    /// Receives a message into the start of `buffer`. `None` stands for any source or any tag.
    ///
    /// A message that is too long is an error, and stays to be received.
    pub fn receive<T: Pod>(
        &self,
        buffer: &mut [T],
        source: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
    ) -> Result<Status> {
        self.post(Message::receive(buffer, source, tag))
    }

    /// Sends or receives as `message` says, and waits as [`send`](Self::send) and
    /// [`receive`](Self::receive) do.
    #[inline]
    pub fn post(&self, message: Message) -> Result<Status> {
        self.post_letter(message.0)
    }

    /// Sends and receives at once, with one tag, so that neither can block the other. It is a
    /// [`batch`](Self::batch) of the two.
    pub fn send_recv<T: Pod>(
        &self,
        input: &[T],
        destination: usize,
        output: &mut [T],
        source: impl Into<Option<usize>>,
        tag: u32,
    ) -> Result<Status> {
        let both = [Message::receive(output, source, tag), Message::send(input, destination, tag)];
        Ok(self.batch(both)?[0])
    }

    /// Starts all `messages`, in order, and waits for all. None can block another, whatever their
    /// order and size. Gives the status of each, or the first error.
    ///
    /// A message that is too long for its receive is an error, and is dropped so that its send ends.
    /// To do the same without blocking, [`start`](Self::start) each message and
    /// [wait for all](crate::Request::wait_all).
    pub fn batch<'a>(
        &self,
        messages: impl IntoIterator<Item = Message<'a>>,
    ) -> Result<Vec<Status>> {
        let mut letters: Vec<_> = messages.into_iter().map(|message| message.0).collect();
        self.by_mail(|mailroom| match &self.trace {
            None => mailroom.batch(&mut letters)?.into_iter().collect(),
            Some(trace) => trace.batch(mailroom, &mut letters)?.into_iter().collect(),
        })
    }

    /// Waits for a message, and leaves it to be received.
    pub fn probe(
        &self,
        source: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
    ) -> Result<Status> {
        Ok(self.look(filter(source, tag), true)?.expect("it has waited"))
    }

    /// As [`probe`](Self::probe), but it doesn't wait.
    pub fn try_probe(
        &self,
        source: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
    ) -> Result<Option<Status>> {
        self.look(filter(source, tag), false)
    }

    /// Waits for a message, and sets it aside for this thread.
    pub fn matched_probe(
        &self,
        source: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
    ) -> Result<Matched<'_>> {
        Ok(self.claim(filter(source, tag), true)?.expect("it has waited"))
    }

    /// As [`matched_probe`](Self::matched_probe), but it doesn't wait.
    pub fn try_matched_probe(
        &self,
        source: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
    ) -> Result<Option<Matched<'_>>> {
        self.claim(filter(source, tag), false)
    }

    fn look(&self, filter: Filter, wait: bool) -> Result<Option<Status>> {
        let name = wait.then_some("probe");
        self.by_mail(|mailroom| self.timed(name, filter, || mailroom.probe(filter, wait), |&it| it))
    }

    fn claim(&self, filter: Filter, wait: bool) -> Result<Option<Matched<'_>>> {
        let status =
            |claimed: &Option<executor::Matched>| claimed.as_ref().map(executor::Matched::status);
        let claimed = self.by_mail(|mailroom| {
            self.timed(wait.then_some("probe"), filter, || mailroom.claim(filter, wait), status)
        })?;
        Ok(claimed.map(|claimed| Matched { comm: self, claimed }))
    }

    #[inline]
    pub(crate) fn post_letter(&self, letter: Letter) -> Result<Status> {
        self.by_mail(|mailroom| match &self.trace {
            None => mailroom.transfer(letter),
            Some(trace) => trace.transfer(mailroom, letter),
        })
    }

    #[inline]
    fn by_mail<'a, T>(
        &'a self,
        act: impl FnOnce(&'a Mailroom) -> std::result::Result<T, CallError>,
    ) -> Result<T> {
        self.health().check_process()?;
        act(self.mailroom()).map_err(|cause| self.health().message_failed(cause))
    }
}

pub(crate) fn filter(source: impl Into<Option<usize>>, tag: impl Into<Option<u32>>) -> Filter {
    Filter { source: source.into(), tag: tag.into().map(u64::from) }
}
