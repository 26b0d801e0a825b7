//! Tagged messages between two ranks.
//!
//! A small message goes at once, against credit, and waits at the receiver if it is unexpected. Any
//! other is only offered, and its bytes follow when a receive accepts it. So a rank can always take
//! all that a channel holds, and no message blocks one behind it.

mod credit;
mod deadline;
mod desk;
mod driver;
mod peer;
mod rack;
mod transfer;
mod tray;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::MutexGuard;
use rankwise_transport::{self as transport, Lane, Span};

use self::desk::Desk;
use self::driver::{Driver, Post, release};
use self::rack::Wish;
pub use self::transfer::{Filter, Letter, Owner, Status};
use self::transfer::{Ticket, Transfer};
use crate::background::Background;
use crate::{Error, Result};

/// A caller that drives looks at its deadline after this many moves, which may all be for others.
const MOVES_PER_LOOK: u64 = 4;

/// One rank's sends and receives, from any number of threads.
///
/// Messages from one rank with one tag are received in the order sent. Dropping it
/// [closes](Self::close) it.
///
/// The lane's time limit applies to each call that waits, and ending one fails all transfers. A
/// transfer that no thread waits for has no limit.
pub struct Mailroom {
    /// First, so that it has ended when the desk is dropped.
    background: Background,
    driver: Arc<Driver>,
    size: usize,
}

/// A message that a [claim](Mailroom::claim) has set aside. Dropping it puts the message back.
pub struct Matched<'a> {
    mailroom: &'a Mailroom,
    number: u64,
    status: Status,
}

/// Names a transfer that was [started](Mailroom::start).
#[derive(Debug)]
pub struct Receipt(Option<Arc<Ticket>>);

impl Mailroom {
    /// For `rank` of `size`, on a lane that carries nothing else.
    pub fn new(rank: usize, size: usize, lane: Lane) -> Result<Self> {
        if rank >= size {
            return Err(Error::argument("rank", format!("is {rank}, but there are {size} ranks")));
        }
        let desk = Desk::new(rank, size, &lane);
        let driver = Arc::new(Driver::new(lane, desk));
        let served = driver.clone();
        Ok(Self {
            background: Background::new("rankwise mail", move || served.serve()),
            driver,
            size,
        })
    }

    /// Has `witness` told when a link fails with small messages still to leave. Their sends have
    /// returned, so no one else would learn of it.
    pub fn reporting_losses(self, witness: impl Fn(Error) + Send + Sync + 'static) -> Self {
        self.driver.take_over().1.witness = Some(Arc::new(witness));
        self
    }

    /// Sends or receives, and waits until the buffer is the caller's again. A small send returns
    /// once its bytes are copied.
    #[inline]
    pub fn transfer(&self, mut letter: Letter) -> Result<Status> {
        self.check(&letter)?;
        let mut post = self.driver.take_over();
        let (lane, desk) = &mut *post;
        let at_once = match &mut letter {
            Letter::Send { is_synchronous: true, .. } => Ok(None),
            Letter::Send { to, tag, bytes, .. } => desk.send_at_once(lane, *to, *tag, bytes),
            Letter::Receive { filter, bytes, .. } => {
                desk.receive_at_once(lane, *filter, bytes, || self.driver.is_wanted())
            }
        };
        match at_once.transpose() {
            Some(outcome) => {
                self.leave(post);
                outcome
            }
            None => self.transfer_in_turn(post, letter),
        }
    }

    #[inline(never)]
    fn transfer_in_turn<'a>(&'a self, mut post: Post<'a>, mut letter: Letter) -> Result<Status> {
        let (ticket, (lane, desk)) = (Ticket::new(), &mut *post);
        // SAFETY: the letter is borrowed until the ticket is done.
        unsafe { desk.admit(lane, &mut letter, ticket.clone().into()) };
        self.finish_one(post, ticket)
    }

    /// Starts all of `letters` and waits for all, so that none can block another. Gives the outcome
    /// of each, unless one names a rank that doesn't exist: then nothing is started.
    ///
    /// A message that is too long for its receive is dropped. Its sender may be in a batch too, and
    /// then neither could go on to receive again.
    pub fn batch(&self, letters: &mut [Letter]) -> Result<Vec<Result<Status>>> {
        letters.iter().try_for_each(|letter| self.check(letter))?;
        let tickets: Vec<_> = letters.iter().map(|_| Ticket::new()).collect();
        let mut post = self.driver.take_over();
        let (lane, desk) = &mut *post;
        for (letter, ticket) in letters.iter_mut().zip(&tickets) {
            letter.drop_excess();
            // SAFETY: the letters are borrowed until all tickets are done.
            unsafe { desk.admit(lane, letter, ticket.clone().into()) };
        }
        self.finish(post, &tickets);
        Ok(tickets.iter().map(|ticket| ticket.outcome()).collect())
    }

    /// Starts the transfer of `owner`'s letter, which goes on in the background.
    pub fn start(&self, mut owner: Box<dyn Owner>) -> Receipt {
        if let Err(refusal) = self.check(&owner.letter()) {
            owner.finish(Err(refusal));
            return Receipt(None);
        }
        let mut post = self.driver.take_over();
        let (lane, desk) = &mut *post;
        if let Letter::Send { to, tag, bytes, is_synchronous: false } = owner.letter()
            && let Some(outcome) = desk.send_at_once(lane, to, tag, bytes).transpose()
        {
            self.leave(post);
            owner.finish(outcome);
            return Receipt(None);
        }
        let ticket = desk.admit_owned(lane, owner);
        self.driver.drive(&mut post, |_, _| true);
        self.leave(post);
        Receipt(Some(ticket))
    }

    /// Waits until a transfer is over, and drives meanwhile, which saves a hand-over between
    /// threads. Another thread may still be about to tell its owner.
    pub fn wait(&self, receipt: &Receipt) {
        self.finish(self.driver.take_over(), receipt.0.as_slice());
    }

    /// Ends a receive with [`Error::Cancelled`], unless a message has matched it. A send goes on.
    pub fn cancel(&self, receipt: &Receipt) {
        let mut post = self.driver.take_over();
        receipt.0.iter().for_each(|ticket| post.1.cancel(ticket));
        self.leave(post);
    }

    /// Applies the time limit to a transfer for a thread that waits by other means. That thread
    /// calls the result, which says how soon to call it again.
    pub fn watch(self: Arc<Self>, receipt: &Receipt) -> impl FnMut() -> Duration + use<> {
        let (ticket, mut deadline) = (receipt.0.clone(), self.driver.deadline());
        move || {
            if let Some(ticket) = ticket.as_ref().filter(|it| deadline.is_past(|| it.steps())) {
                let mut post = self.driver.take_over();
                if !ticket.is_done() {
                    time_out(&mut post);
                }
                self.leave(post);
            }
            self.driver.tick()
        }
    }

    /// Finds the first message that `filter` passes, and leaves it for any receive. Without `wait`,
    /// it gives `None` if there is none yet.
    pub fn probe(&self, filter: Filter, wait: bool) -> Result<Option<Status>> {
        Ok(self.find(filter, wait, false)?.map(|(_, status)| status))
    }

    /// As [`probe`](Self::probe), but it sets the message aside, so that no other receive or probe
    /// gets it.
    pub fn claim(&self, filter: Filter, wait: bool) -> Result<Option<Matched<'_>>> {
        let found = self.find(filter, wait, true)?;
        Ok(found.map(|(number, status)| Matched { mailroom: self, number, status }))
    }

    /// Gives the probe's number with what it has found.
    fn find(&self, filter: Filter, wait: bool, claims: bool) -> Result<Option<(u64, Status)>> {
        self.check_rank("source", filter.source)?;
        let (ticket, mut post) = (Ticket::new(), self.driver.take_over());
        let (lane, desk) = &mut *post;
        let number = desk.probe(lane, filter, claims, ticket.clone());
        if !wait {
            self.driver.drive(&mut post, |_, _| true);
            if post.1.withdraw_probe(number) {
                self.leave(post);
                return Ok(None);
            }
        }
        Ok(Some((number, self.finish_one(post, ticket)?)))
    }

    /// Fails the receives that nothing has matched, and waits until the sends are over. Nothing is
    /// received afterwards. A forked child must not call it.
    pub fn close(&self) {
        let (mut deadline, mut moves) = (self.driver.deadline(), 0);
        loop {
            let mut post = self.driver.take_over();
            let (lane, desk) = &mut *post;
            if std::thread::panicking() {
                desk.fail(lane, transport::Error::Aborted("this rank panicked".into()).into());
            }
            desk.close();
            let is_stuck = self.driver.drive(&mut post, |desk, moved| {
                moves += u64::from(moved);
                desk.is_idle()
            });
            if post.1.is_idle() {
                return release(post);
            } else if deadline.is_past(|| moves) {
                time_out(&mut post);
            } else if is_stuck {
                post.1.hear_all();
            }
            if self.driver.is_wanted() { MutexGuard::unlock_fair(post) } else { release(post) }
        }
    }

    #[inline]
    fn check(&self, letter: &Letter) -> Result<()> {
        match *letter {
            Letter::Send { to, .. } => self.check_rank("destination", Some(to)),
            Letter::Receive { filter, .. } => self.check_rank("source", filter.source),
        }
    }

    #[inline]
    fn check_rank(&self, name: &'static str, rank: Option<usize>) -> Result<()> {
        let last = self.size - 1;
        match rank.filter(|&rank| rank > last) {
            Some(rank) => {
                Err(Error::argument(name, format!("is {rank}, but the ranks are 0 to {last}")))
            }
            None => Ok(()),
        }
    }

    /// Lets go of the desk, and sees that what is under way goes on.
    #[inline]
    fn leave(&self, mut post: Post) {
        if !post.1.is_idle()
            && let Err(refusal) = self.background.wake()
        {
            let (lane, desk) = &mut *post;
            desk.fail(lane, refusal);
        }
        release(post);
    }

    fn finish_one<'a>(&'a self, post: Post<'a>, ticket: Arc<Ticket>) -> Result<Status> {
        self.finish(post, std::slice::from_ref(&ticket));
        ticket.outcome()
    }

    /// Returns only when all `tickets` are done, since their buffers are borrowed.
    fn finish<'a>(&'a self, mut post: Post<'a>, tickets: &[Arc<Ticket>]) {
        let (mut open, mut deadline, mut moves) = (tickets, self.driver.deadline(), 0);
        let mut first_open = || {
            open = &open[open.iter().take_while(|ticket| ticket.is_done()).count()..];
            open.first()
        };
        let mut is_late = || deadline.is_past(|| tickets.iter().map(|it| it.steps()).sum());
        loop {
            self.driver.drive(&mut post, |_, moved| {
                moves += u64::from(moved);
                first_open().is_none() || moved && moves % MOVES_PER_LOOK == 0 && is_late()
            });
            if first_open().is_none() {
                break;
            }
            let is_wanted = self.driver.is_wanted();
            if is_wanted || post.1.tray.holds_any() {
                self.leave(post);
                while let Some(ticket) = first_open().filter(|_| is_wanted && !is_late()) {
                    ticket.wait(self.driver.tick());
                }
                if first_open().is_none() {
                    return;
                }
                post = self.driver.take_over();
            }
            if first_open().is_some() && is_late() {
                time_out(&mut post);
            }
        }
        self.leave(post);
    }
}

fn time_out((lane, desk): &mut (Lane, Desk)) {
    let mut peers: Vec<_> = desk.awaited().iter().map(|&it| lane.endpoint().name_of(it)).collect();
    peers.sort_unstable();
    let after = lane.endpoint().options().timeout;
    desk.fail(lane, transport::Error::Timeout { peers, after }.into());
}

impl Drop for Mailroom {
    fn drop(&mut self) {
        if self.background.is_inherited() {
            // Its lock may be held by a thread of the parent's.
            return std::mem::forget(self.driver.clone());
        }
        self.close();
    }
}

impl Matched<'_> {
    /// Whose it is, and how long.
    pub fn status(&self) -> Status {
        self.status
    }

    /// Receives it. If it is too long for `bytes`, it is put back.
    pub fn receive(self, bytes: &mut [u8]) -> Result<Status> {
        let (ticket, mut post) = (Ticket::new(), self.mailroom.driver.take_over());
        // SAFETY: the bytes are borrowed until the ticket is done.
        let transfer = unsafe { Transfer::new(Span::of_mut(bytes), ticket.clone().into()) };
        post.1.receive(Wish::Claimed(self.number), transfer);
        self.mailroom.finish_one(post, ticket)
    }
}

impl Drop for Matched<'_> {
    fn drop(&mut self) {
        let mut post = self.mailroom.driver.take_over();
        post.1.unclaim(self.number);
        self.mailroom.leave(post);
    }
}

impl std::fmt::Debug for Matched<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Matched").field(&self.status).finish()
    }
}
