//! A rank that has joined, and its connections to peers.

use std::io;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use rankwise_platform::{Birthplace, Socket, host};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::directory::{Directory, Entries};
use crate::door::{Door, HANDSHAKE_LIMIT, Visit};
use crate::health::{GroupId, Monitor};
use crate::layout::{Card, Seating};
use crate::network::Reach;
use crate::rendezvous::Meeting;
use crate::switchboard::{Inbox, Switchboard};
use crate::{Error, Layout, Limits, Result, Ticket, descriptors, secret};

/// The group of all ranks.
const JOB: GroupId = 1;

/// One rank's place in a running job, or among its survivors.
///
/// It answers its peers' heartbeats until the last clone is dropped. A forked child may drop it, and
/// must not use it.
#[derive(Clone)]
pub struct Member {
    core: Arc<Core>,
    pub(crate) group: GroupId,
    pub(crate) ranks: Arc<[usize]>,
    pub(crate) limits: Limits,
}

struct Core {
    layout: Layout,
    /// Taken by `drop`. The monitor takes its leave while the door is still open.
    threads: Option<(Monitor, Option<Door>)>,
    birthplace: Birthplace,
}

impl Drop for Core {
    fn drop(&mut self) {
        if self.birthplace.is_inherited() {
            std::mem::forget(self.threads.take());
        }
    }
}

impl Member {
    /// Meets the job's other ranks. It returns once all have come, in whatever order they start.
    pub fn join(ticket: &Ticket) -> Result<Self> {
        Self::join_and_agree(ticket, |_| (), |_| ()).map(|(member, ())| member)
    }

    /// As [`join`](Self::join), with a question settled on the way. Once the layout is known each
    /// rank makes a `report`. Rank 0 gets them in rank order, and all get what it `decide`s.
    ///
    /// Both travel without field names, so serde's `untagged`, `flatten` and skipping won't do.
    pub fn join_and_agree<R, D>(
        ticket: &Ticket,
        report: impl FnOnce(&Layout) -> R,
        decide: impl FnOnce(Vec<R>) -> D,
    ) -> Result<(Self, D)>
    where
        R: Serialize + DeserializeOwned,
        D: Serialize + DeserializeOwned,
    {
        let &Ticket { rank, size, .. } = ticket;
        if rank >= size || size > rankwise_topology::MAX_RANKS {
            return Err(Error::Conflict(format!("there can be no rank {rank} of {size}")));
        }
        let allowance = descriptors::Allowance::for_meeting(size)?;
        let card = card(ticket).map_err(Error::system("learn where this rank is"))?;
        let (mut meeting, secret) = Meeting::convene(ticket)?;
        let (seating, attempt, job) =
            meeting.decide(Ok(card), |cards| Ok((Seating::of(&cards)?, nonce()?, job_name()?)))?;
        let other_size = || Error::Conflict("rank 0 described a job of another size".into());
        let layout = seating.layout(size).ok_or_else(other_size)?;

        // A rank of an earlier attempt has the job's secret, but not this one.
        let ours = ticket.credentials(secret.and(&attempt));
        let inbox = Inbox::new().map_err(Error::system("make an event descriptor"))?;
        let open_door = || {
            let topology = &layout.topology;
            let neighbours = topology.hosts()[topology.host_of(rank)].len() - 1;
            allowance.check_links(if ticket.network_only { 0 } else { neighbours })?;
            let reach = match ticket.network_only || topology.hosts().len() > 1 {
                false => Reach::Nowhere,
                true if seating.one_loopback => Reach::Loopback,
                true => Reach::Hosts { proven: meeting.own_ip() },
            };
            let (contact, listeners) =
                ticket.network.listen(!ticket.network_only, reach, ticket.root.port())?;
            let inbox = inbox.clone();
            let door = Door::open(listeners, ours.clone(), move |visit| match visit {
                Visit::Proven(peer, socket) if peer.rank != rank && peer.rank < size => {
                    inbox.admit(peer.rank, peer.errand, socket);
                }
                _ => {}
            });
            Ok((contact, door.map_err(Error::system("start accepting peers"))?))
        };
        let opened: Result<_> = open_door();
        let contact = opened.as_ref().map(|(contact, _)| contact.clone()).map_err(Error::clone);
        let (contacts, decision) =
            meeting.decide(contact.map(|it| (it, report(&layout))), |reports| {
                let (contacts, reports): (Vec<_>, _) = reports.into_iter().unzip();
                Ok((contacts, decide(reports)))
            })?;
        if contacts.len() != size {
            return Err(other_size());
        }
        // Short of the caller's timeout, so that the caller hears which addresses failed.
        let Limits { timeout, silence, outage, .. } = ticket.limits;
        // An outage must leave time for several calls.
        let limits = [if outage.is_zero() { timeout / 2 } else { outage / 4 }, silence / 4]
            .map(|limit| limit.clamp(Duration::from_secs(2), HANDSHAKE_LIMIT));
        let (one_loopback, (_, door)) = (seating.one_loopback, opened?);
        let entries = Entries::Processes { ours, contacts, one_loopback, limits };
        let member = Self::start((job, rank), layout, inbox, entries, Some(door), ticket.limits)?;
        member.monitor().await_neighbours();
        Ok((member, decision))
    }

    /// The members of a job whose ranks are threads of this process, in rank order. Their pretend
    /// hosts, and with `network_only` all ranks, connect over loopback.
    pub fn in_process(layout: &Layout, network_only: bool, limits: Limits) -> Result<Vec<Self>> {
        let inboxes: io::Result<Vec<_>> =
            (0..layout.topology.size()).map(|_| Inbox::new()).collect();
        let inboxes = inboxes.map_err(Error::system("make an event descriptor"))?;
        let (job, weak): (_, Arc<[_]>) =
            (job_name()?, inboxes.iter().map(Arc::downgrade).collect());
        let start = |(rank, inbox)| {
            let entries = Entries::Threads { inboxes: weak.clone(), network_only };
            Self::start((job, rank), layout.clone(), inbox, entries, None, limits)
        };
        inboxes.into_iter().enumerate().map(start).collect()
    }

    fn start(
        (job, rank): (u64, usize),
        layout: Layout,
        inbox: Arc<Inbox>,
        entries: Entries,
        door: Option<Door>,
        limits: Limits,
    ) -> Result<Self> {
        let topology = &layout.topology;
        let directory = Directory { topology: topology.clone(), entries };
        let monitor =
            Monitor::start(Switchboard::new(rank, inbox, directory), topology, limits, (job, JOB));
        let threads = Some((monitor.map_err(Error::system("start the health thread"))?, door));
        let ranks = (0..topology.size()).collect();
        let core = Arc::new(Core { layout, threads, birthplace: Birthplace::here() });
        Ok(Self { core, group: JOB, ranks, limits })
    }

    /// This rank, as the whole job numbers it.
    pub fn rank(&self) -> usize {
        self.monitor().switchboard().rank()
    }

    /// The ranks that this one can connect to: all of the job's, or the survivors.
    pub fn ranks(&self) -> &[usize] {
        &self.ranks
    }

    /// Where the whole job's ranks are.
    pub fn layout(&self) -> &Layout {
        &self.core.layout
    }

    /// Starts or continues connecting to `peer`, without blocking. Both ends call this; the higher
    /// rank dials. After `Pending`, `waker` is woken when the socket is there.
    ///
    /// Asking again after an answer makes a new connection. `ConnectionRefused` means that the peer
    /// has gone. Survivors have connections of their own, apart from those that they had before.
    pub fn poll_connect(&self, peer: usize, waker: &Waker) -> Poll<io::Result<Socket>> {
        let rank = self.rank();
        if peer == rank || peer >= self.layout().topology.size() {
            let cause = format!("rank {peer} is no peer of rank {rank}");
            return Poll::Ready(Err(io::Error::new(io::ErrorKind::InvalidInput, cause)));
        }
        self.monitor().switchboard().poll_link(self.group, peer, waker)
    }

    pub(crate) fn among(&self, group: GroupId, ranks: Arc<[usize]>) -> Self {
        Self { group, ranks, ..self.clone() }
    }

    pub(crate) fn monitor(&self) -> &Monitor {
        &self.core.threads.as_ref().expect("it isn't dropped").0
    }

    pub(crate) fn is_inherited(&self) -> bool {
        self.core.birthplace.is_inherited()
    }
}

fn nonce() -> Result<secret::Nonce> {
    secret::nonce().map_err(Error::system("draw a nonce"))
}

/// Tells the job from others on a host. It is no secret.
fn job_name() -> Result<u64> {
    Ok(u128::from_le_bytes(nonce()?) as u64)
}

fn card(ticket: &Ticket) -> io::Result<Card> {
    Ok(Card {
        kernel: host::kernel_id()?,
        sharing_domain: host::sharing_domain()?,
        cores: host::allowed_cores()?,
        numa_node: host::numa_node(),
        host: ticket.host.clone(),
        pod: ticket.pod.clone(),
        terms: ticket.terms.clone(),
    })
}
