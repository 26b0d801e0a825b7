//! A rank that has joined, and its connections to peers.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use rankwise_platform::{Socket, host};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::door::{self, Door, HANDSHAKE_LIMIT, Visit};
use crate::handshake::{Credentials, Identity};
use crate::layout::{Card, Seating};
use crate::network::{Contact, Reach};
use crate::rendezvous::Meeting;
use crate::{Error, Layout, Result, Ticket, descriptors, dial, secret};

/// How often a peer is called if it hangs up, as it does when strangers crowd its door.
const MOST_CALLS: usize = 8;

/// One rank's place in a running job.
pub struct Member {
    ours: Credentials,
    layout: Layout,
    contacts: Vec<Contact>,
    one_loopback: bool,
    dial_limit: Duration,
    links: Arc<Links>,
    _door: Door,
}

/// Connections that are asked for or made, and not yet handed over.
#[derive(Default)]
struct Links(Mutex<HashMap<usize, Pending>>);

#[derive(Default)]
struct Pending {
    dialled: bool,
    socket: Option<io::Result<Socket>>,
    wakers: Vec<Waker>,
}

impl Links {
    fn deliver(&self, peer: usize, socket: io::Result<Socket>) {
        let mut links = self.0.lock();
        let pending = links.entry(peer).or_default();
        pending.socket.get_or_insert(socket);
        pending.wakers.drain(..).for_each(Waker::wake);
    }
}

impl Member {
    /// Meets the job's other ranks. It returns once all have come, in whatever order they start.
    pub fn join(ticket: &Ticket) -> Result<Self> {
        Self::join_and_agree(ticket, |_| (), |_| ()).map(|(member, ())| member)
    }

    /// As [`join`](Self::join), with a question settled on the way. Once the layout is known each
    /// rank makes a `report`. Rank 0 gets them in rank order, and all get what it `decide`s.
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
        let (seating, attempt) = meeting.decide(Ok(card), |cards| {
            Ok((Seating::of(&cards)?, secret::nonce().map_err(Error::system("draw a nonce"))?))
        })?;
        let other_size = || Error::Conflict("rank 0 described a job of another size".into());
        let layout = seating.layout(size).ok_or_else(other_size)?;

        // A rank of an earlier attempt has the job's secret, but not this one.
        let ours = ticket.credentials(secret.and(&attempt));
        let links = Arc::<Links>::default();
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
            let links = links.clone();
            let door = Door::open(listeners, ours.clone(), move |visit| match visit {
                Visit::Proven(peer, socket) if rank < peer.rank && peer.rank < size => {
                    links.deliver(peer.rank, Ok(socket));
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
        let dial_limit = (ticket.timeout / 2).clamp(Duration::from_secs(2), HANDSHAKE_LIMIT);
        let (one_loopback, (_, _door)) = (seating.one_loopback, opened?);
        Ok((Self { ours, layout, contacts, one_loopback, dial_limit, links, _door }, decision))
    }

    /// Where the job's ranks are.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Starts or continues connecting to `peer`, without blocking. Both ends call this; the higher
    /// rank dials. After `Pending`, `waker` is woken when the socket is there.
    pub fn poll_connect(&self, peer: usize, waker: &Waker) -> Poll<io::Result<Socket>> {
        let Identity { rank, size, .. } = self.ours.identity;
        if peer == rank || peer >= size {
            let cause = format!("rank {peer} is no peer of rank {rank}");
            return Poll::Ready(Err(io::Error::new(io::ErrorKind::InvalidInput, cause)));
        }
        let mut links = self.links.0.lock();
        let pending = links.entry(peer).or_default();
        if let Some(socket) = pending.socket.take() {
            return Poll::Ready(socket);
        }
        if !pending.wakers.iter().any(|known| known.will_wake(waker)) {
            pending.wakers.push(waker.clone());
        }
        if peer < rank && !std::mem::replace(&mut pending.dialled, true) {
            self.dial(peer)?;
        }
        Poll::Pending
    }

    fn dial(&self, peer: usize) -> io::Result<()> {
        let (contact, topology) = (&self.contacts[peer], &self.layout.topology);
        let is_near = topology.host_of(peer) == topology.host_of(self.ours.identity.rank);
        let addresses = match contact.local().filter(|_| is_near) {
            Some(local) => vec![local],
            None => contact.network(),
        };
        // Between hosts, a refusal may as well come from a firewall or from a wrong address.
        let refusal_means_gone = is_near || self.one_loopback;
        let (ours, limit, links) = (self.ours.clone(), self.dial_limit, self.links.clone());
        door::spawn(move || {
            let call = || dial::call(&addresses, &ours, peer, limit);
            let outcome = (1..MOST_CALLS).fold(call(), |outcome, _| match outcome {
                Err(failures) if failures.was_cut_off() => call(),
                outcome => outcome,
            });
            let socket = outcome.map(|(socket, _)| socket).map_err(|failures| {
                let refused = io::ErrorKind::ConnectionRefused;
                let is_gone = refusal_means_gone && failures.include(refused);
                let kind = if is_gone { refused } else { io::ErrorKind::Other };
                io::Error::new(kind, format!("could not reach it {failures}"))
            });
            links.deliver(peer, socket);
        })
        .map(drop)
    }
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
