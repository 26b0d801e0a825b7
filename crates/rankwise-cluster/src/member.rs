//! A rank that has joined, and its connections to peers.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::task::{Poll, Waker};

use parking_lot::Mutex;
use rankwise_platform::{Socket, host};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::door::{self, Door, HANDSHAKE_LIMIT, Listener};
use crate::layout::{Card, Seating};
use crate::rendezvous::Meeting;
use crate::{Address, Error, Layout, Result, Ticket, handshake, wire};

/// Where a rank listens for its peers. It opens no network port unless some peer needs one.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Contact {
    local: Option<Address>,
    network: Option<Address>,
}

/// One rank's place in a running job.
pub struct Member {
    ticket: Ticket,
    layout: Layout,
    contacts: Vec<Contact>,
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
        let card = card(ticket).map_err(Error::system("learn where this rank is"))?;
        let mut meeting = Meeting::convene(ticket)?;
        let layout = meeting.decide(card, |cards| Seating::of(&cards))?.layout();
        let other_size = || Error::Conflict("rank 0 described a job of another size".into());
        if layout.topology.size() != size || layout.turns.len() != size {
            return Err(other_size());
        }

        let (contact, listeners) = listen(ticket, &layout, meeting.own_ip())?;
        let links = Arc::<Links>::default();
        let admitted = links.clone();
        let admit = move |peer, socket| {
            if rank < peer && peer < size {
                admitted.deliver(peer, Ok(socket));
            }
        };
        let door = Door::open(listeners, rank, ticket.secret.clone(), admit);
        let door = door.map_err(Error::system("start accepting peers"))?;
        let (contacts, decision) = meeting.decide((contact, report(&layout)), |reports| {
            let (contacts, reports): (Vec<_>, _) = reports.into_iter().unzip();
            Ok((contacts, decide(reports)))
        })?;
        if contacts.len() != size {
            return Err(other_size());
        }
        Ok((Self { ticket: ticket.clone(), layout, contacts, links, _door: door }, decision))
    }

    /// Where the job's ranks are.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Starts or continues connecting to `peer`, without blocking. Both ends call this; the higher
    /// rank dials. After `Pending`, `waker` is woken when the socket is there.
    pub fn poll_connect(&self, peer: usize, waker: &Waker) -> Poll<io::Result<Socket>> {
        if peer == self.ticket.rank || peer >= self.ticket.size {
            let cause = format!("rank {peer} is no peer of rank {}", self.ticket.rank);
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
        if peer < self.ticket.rank && !std::mem::replace(&mut pending.dialled, true) {
            self.dial(peer)?;
        }
        Poll::Pending
    }

    fn dial(&self, peer: usize) -> io::Result<()> {
        let (rank, topology) = (self.ticket.rank, &self.layout.topology);
        let Contact { local, network } = &self.contacts[peer];
        let near = local.as_ref().filter(|_| topology.host_of(peer) == topology.host_of(rank));
        let address = near.or(network.as_ref()).ok_or(io::ErrorKind::AddrNotAvailable)?.clone();
        let (secret, links) = (self.ticket.secret.clone(), self.links.clone());
        let connect = move || {
            let mut socket = address.connect(HANDSHAKE_LIMIT)?;
            wire::set_limit(&socket, HANDSHAKE_LIMIT)?;
            handshake::call(&mut socket, &secret, rank, peer).map(|()| socket)
        };
        door::spawn(move || links.deliver(peer, connect())).map(drop)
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

fn listen(
    ticket: &Ticket,
    layout: &Layout,
    own_ip: Option<IpAddr>,
) -> Result<(Contact, Vec<Listener>)> {
    let (mut contact, mut listeners) = (Contact::default(), Vec::new());
    if !ticket.network_only {
        let name = handshake::nonce().map_err(Error::system("name a local socket"))?;
        let address = Address::local(format!("rankwise-{:032x}", u128::from_le_bytes(name)));
        listeners.push(address.listen().map_err(Error::system(format!("listen at {address}")))?);
        contact.local = Some(address);
    }
    if ticket.network_only || layout.topology.hosts().len() > 1 {
        let ip = match &ticket.interface {
            Some(name) => {
                address_of(name).map_err(Error::system(format!("use the interface {name:?}")))?
            }
            None => ticket.address.or(own_ip).unwrap_or(Ipv4Addr::LOCALHOST.into()),
        };
        let listener =
            Address::network(ip, 0).listen().map_err(Error::system(format!("listen on {ip}")))?;
        contact.network =
            listener.network_address().map(|bound| Address::network(ip, bound.port()));
        listeners.push(listener);
    }
    if ticket.rank == 0 && ticket.secret.is_empty() && !ticket.root.is_local() {
        tracing::warn!("the job has no secret, so it is open to its network");
    }
    Ok((contact, listeners))
}

/// An address of the interface `name`, IPv4 if it has one.
fn address_of(name: &str) -> io::Result<IpAddr> {
    let all = host::addresses()?;
    let own = all.iter().filter(|(interface, _)| interface == name).map(|&(_, ip)| ip);
    let routable = own.filter(|ip| !matches!(ip, IpAddr::V6(v6) if v6.is_unicast_link_local()));
    routable.min_by_key(IpAddr::is_ipv6).ok_or_else(|| {
        let known: Vec<_> =
            all.iter().map(|(interface, ip)| format!("{interface} ({ip})")).collect();
        io::Error::other(format!("it has no address; this host has {}", known.join(", ")))
    })
}
