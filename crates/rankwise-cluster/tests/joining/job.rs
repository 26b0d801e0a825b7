//! Tickets for a job of its own, and ranks that join in the background.

use std::net::{Ipv4Addr, TcpListener};
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rankwise_cluster::{Address, Member, Result, Root, Secret, Ticket};

/// Far beyond any honest wait, and well within the time that a silent caller is given.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(30);

/// A number that no other running test has, in this process or another.
fn unique() -> u32 {
    static JOBS: AtomicU32 = AtomicU32::new(0);
    std::process::id() << 8 | JOBS.fetch_add(1, Ordering::Relaxed)
}

pub(crate) fn local_root() -> Root {
    Root::Address(format!("@rankwise-joining-{}", unique()).parse().unwrap())
}

/// A free port on a loopback address of the job's own, where no one else will take it meanwhile.
pub(crate) fn tcp_root() -> Root {
    let [_, high, middle, low] = unique().to_be_bytes();
    let free = TcpListener::bind((Ipv4Addr::new(127, high.clamp(1, 254), middle, low), 0)).unwrap();
    Root::Address(free.local_addr().unwrap().to_string().parse().unwrap())
}

pub(crate) fn address(ticket: &Ticket) -> &Address {
    let Root::Address(address) = &ticket.root else { panic!("it has none") };
    address
}

/// The tickets of a job at each kind of root.
pub(crate) fn at_each_root<const N: usize>() -> [[Ticket; N]; 2] {
    [local_root(), tcp_root()].map(tickets)
}

pub(crate) fn tickets<const N: usize>(root: Root) -> [Ticket; N] {
    std::array::from_fn(|rank| {
        let mut ticket = Ticket::new(rank, N, root.clone());
        ticket.secret = Secret::new("open sesame");
        ticket.limits.timeout = TIMEOUT;
        ticket
    })
}

/// A rank that is joining.
pub(crate) struct Joining(JoinHandle<Result<Member>>);

pub(crate) fn start(ticket: Ticket) -> Joining {
    Joining(thread::spawn(move || Member::join(&ticket)))
}

impl Joining {
    #[track_caller]
    pub(crate) fn member(self) -> Member {
        self.0.join().unwrap().unwrap()
    }

    #[track_caller]
    pub(crate) fn failure(self) -> String {
        self.0.join().unwrap().err().expect("it joined").to_string()
    }
}

pub(crate) fn join_all<const N: usize>(tickets: [Ticket; N]) -> [Member; N] {
    tickets.map(start).map(Joining::member)
}

pub(crate) fn fail_all<const N: usize>(tickets: [Ticket; N]) -> [String; N] {
    tickets.map(start).map(Joining::failure)
}

#[track_caller]
pub(crate) fn wait_until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < TIMEOUT, "it never came about");
        thread::sleep(Duration::from_millis(2));
    }
}
