//! The star through which ranks meet: each connects to rank 0, which hears all and answers all.

use std::net::IpAddr;
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{io, thread};

use rankwise_platform::Socket;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::door::{Door, HANDSHAKE_LIMIT};
use crate::{Error, Result, Ticket, handshake, wire};

/// The most absent ranks that an error lists.
const MOST_LISTED: usize = 32;

pub(crate) enum Meeting {
    /// The other ranks' connections, in rank order.
    Chair(Vec<Socket>),
    Guest(Socket),
}

impl Meeting {
    pub(crate) fn convene(ticket: &Ticket) -> Result<Self> {
        if ticket.rank == 0 {
            chair(ticket).map(Self::Chair)
        } else {
            attend(ticket).map(Self::Guest)
        }
    }

    /// This rank's address on the network that the meeting is on, if it is on one.
    pub(crate) fn own_ip(&self) -> Option<IpAddr> {
        match self {
            // A guest from this host may have come over loopback.
            Self::Chair(guests) => {
                guests.iter().filter_map(wire::own_ip).min_by_key(IpAddr::is_loopback)
            }
            Self::Guest(chair) => wire::own_ip(chair),
        }
    }

    /// Rank 0 hears each rank's `report`, and all get its decision or its error.
    pub(crate) fn decide<R, D>(
        &mut self,
        report: R,
        decide: impl FnOnce(Vec<R>) -> Result<D>,
    ) -> Result<D>
    where
        R: Serialize + DeserializeOwned,
        D: Serialize + DeserializeOwned,
    {
        match self {
            Self::Guest(chair) => {
                // If rank 0 has given up, sending fails, and its reason is still there to read.
                let _ = wire::send(chair, &report);
                let answer: std::result::Result<D, String> =
                    wire::receive(chair).map_err(Error::system("hear from rank 0 at start-up"))?;
                answer.map_err(Error::Refused)
            }
            Self::Chair(guests) => {
                let heard = guests.iter_mut().zip(1..).map(|(guest, rank)| {
                    wire::receive(guest)
                        .map_err(Error::system(format!("hear from rank {rank} at start-up")))
                });
                let reports = [Ok(report)].into_iter().chain(heard).collect::<Result<_>>();
                let decision = reports.and_then(decide);
                announce(guests, &decision);
                decision
            }
        }
    }
}

fn announce<'a, D: Serialize>(
    guests: impl IntoIterator<Item = &'a mut Socket>,
    decision: &Result<D>,
) {
    if let Ok(note) = wire::encode(&decision.as_ref().map_err(Error::to_string)) {
        // A guest that has gone shows when it is next needed.
        guests.into_iter().for_each(|guest| _ = wire::stream(guest).write_all(&note));
    }
}

fn chair(ticket: &Ticket) -> Result<Vec<Socket>> {
    let listening = || Error::system(format!("listen at {}", ticket.root));
    let (arrive, arrivals) = mpsc::channel();
    let admit = move |rank, mut socket| {
        if let Ok(size) = wire::receive::<usize>(&mut socket) {
            let _ = arrive.send((rank, size, socket));
        }
    };
    let listener = ticket.root.listen().map_err(listening())?;
    let _door = Door::open(vec![listener], 0, ticket.secret.clone(), admit).map_err(listening())?;

    let start = Instant::now();
    let mut seats: Vec<Option<Socket>> = (0..ticket.size).map(|_| None).collect();
    let mut intruder = None;
    let seated = (1..ticket.size).try_for_each(|_| {
        let left = ticket.timeout.saturating_sub(start.elapsed());
        let Ok((rank, size, socket)) = arrivals.recv_timeout(left) else {
            let absent = (1..ticket.size).filter(|&rank| seats[rank].is_none());
            return Err(Error::Absent {
                ranks: absent.take(MOST_LISTED).collect(),
                after: ticket.timeout,
            });
        };
        let conflict = match seats.get_mut(rank) {
            _ if size != ticket.size => {
                format!("rank 0 has size {} but rank {rank} has size {size}", ticket.size)
            }
            Some(seat @ None) if rank > 0 => {
                let limited = wire::set_limit(seat.insert(socket), ticket.timeout);
                return limited.map_err(listening());
            }
            _ => format!("two processes say that they are rank {rank}"),
        };
        intruder = Some(socket);
        Err(Error::Conflict(conflict))
    });
    if seated.is_err() {
        announce(seats.iter_mut().flatten().chain(&mut intruder), &seated);
    }
    seated.map(|()| seats.into_iter().flatten().collect())
}

fn attend(ticket: &Ticket) -> Result<Socket> {
    let start = Instant::now();
    let mut pause = Duration::from_micros(500);
    let reaching = || Error::system(format!("reach rank 0 at {}", ticket.root));
    let mut socket = loop {
        // Rank 0 may not have started, nor even its host's name exist.
        match ticket.root.connect(HANDSHAKE_LIMIT.min(ticket.timeout)) {
            Ok(socket) => break socket,
            Err(cause) if start.elapsed() >= ticket.timeout => return Err(reaching()(cause)),
            Err(_) => thread::sleep(pause),
        }
        pause = (pause + pause / 4).min(Duration::from_millis(250));
    };
    let mut introduce = || -> io::Result<()> {
        // Longer than rank 0 waits, so that its list of the absent gets here first.
        wire::set_limit(&socket, ticket.timeout.saturating_add(Duration::from_secs(5)))?;
        handshake::call(&mut socket, &ticket.secret, ticket.rank, 0)?;
        wire::send(&mut socket, &ticket.size)
    };
    introduce().map_err(reaching())?;
    Ok(socket)
}
