//! Links between ranks that have joined.

use std::io::{self, ErrorKind, Read, Write};
use std::sync::{Arc, Barrier};
use std::task::{Poll, Waker};
use std::thread;
use std::time::Instant;

use rankwise_cluster::{Layout, Limits, Member, Topology};
use rankwise_platform::{Interest, PollWaker, Poller, Socket};

use crate::job::{TIMEOUT, at_each_root, join_all, local_root, tickets, wait_until};

/// Asks again only when woken, as the transport does.
fn block_on<T>(poll: impl Fn(&Waker) -> Poll<T>) -> T {
    let waker = Arc::new(PollWaker::new().unwrap());
    let start = Instant::now();
    loop {
        if let Poll::Ready(answer) = poll(&Waker::from(waker.clone())) {
            return answer;
        }
        Poller::default().watch(&*waker, Interest::Read).sleep(TIMEOUT).unwrap();
        assert!(start.elapsed() < TIMEOUT, "no one woke the caller");
        waker.clear();
    }
}

pub(crate) fn connect(member: &Member, peer: usize) -> io::Result<Socket> {
    block_on(|waker| member.poll_connect(peer, waker))
}

fn accept(member: &Member) -> usize {
    block_on(|waker| member.poll_accept(waker))
}

fn write(socket: &Socket, bytes: &[u8]) {
    assert_eq!(socket2::SockRef::from(socket).send(bytes).unwrap(), bytes.len());
}

/// All that comes until the other end closes.
fn read_all(socket: &Socket) -> Vec<u8> {
    let socket = socket2::SockRef::from(socket);
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    let mut bytes = Vec::new();
    (&*socket).read_to_end(&mut bytes).unwrap();
    bytes
}

/// Jobs of processes and of threads, on local sockets and on TCP.
fn jobs<const N: usize>() -> impl Iterator<Item = [Member; N]> {
    [false, true].into_iter().flat_map(|network_only| {
        let layout = Layout::of_threads(Topology::one_host(N));
        let threads = Member::in_process(&layout, network_only, Limits::default()).unwrap();
        let processes = tickets(local_root()).map(|mut ticket| {
            ticket.network_only = network_only;
            ticket
        });
        [threads.try_into().ok().unwrap(), join_all(processes)]
    })
}

/// Connects two ranks, checks that each has the other's socket, and tells whether it is local.
fn is_linked_locally(members: &[Member], low: usize, high: usize) -> bool {
    fn carries(mut from: impl Write, mut to: impl Read, note: [u8; 2]) {
        let mut heard = [0; 2];
        from.write_all(&note).and_then(|()| to.read_exact(&mut heard)).unwrap();
        assert_eq!(heard, note);
    }
    // Either end may ask first.
    if (low + high).is_multiple_of(2) {
        assert!(members[low].poll_connect(high, Waker::noop()).is_pending());
    }
    let sockets = (connect(&members[high], low).unwrap(), connect(&members[low], high).unwrap());
    let note = [low as u8, high as u8];
    match &sockets {
        (Socket::Local(a), Socket::Local(b)) => carries(a, b, note),
        (Socket::Network(a, _), Socket::Network(b, _)) => carries(a, b, note),
        _ => panic!("the ends differ: {sockets:?}"),
    }
    matches!(sockets.0, Socket::Local(_))
}

fn pairs(size: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..size).flat_map(|high| (0..high).map(move |low| (low, high)))
}

#[test]
fn ranks_on_one_host_get_a_local_socket_and_others_tcp() {
    for mut tickets in at_each_root::<5>() {
        for ticket in &mut tickets {
            ticket.host = (ticket.rank % 2).to_string();
        }
        let members = join_all(tickets);
        for (low, high) in pairs(5) {
            assert_eq!(is_linked_locally(&members, low, high), low % 2 == high % 2);
        }
    }
}

#[test]
fn tcp_can_be_asked_for_on_one_host_and_on_a_named_interface() {
    for mut tickets in at_each_root::<3>() {
        for ticket in &mut tickets {
            ticket.network_only = true;
        }
        tickets[1].network.interface = Some("lo".into());
        let members = join_all(tickets);
        assert!(pairs(3).all(|(low, high)| !is_linked_locally(&members, low, high)));
    }
}

#[test]
fn dialling_a_rank_that_has_left_is_refused() {
    for tickets in at_each_root() {
        let [low, gone, high] = join_all(tickets);
        drop(gone);
        for member in [low, high] {
            assert_eq!(connect(&member, 1).unwrap_err().kind(), ErrorKind::ConnectionRefused);
        }
    }
}

#[test]
fn there_is_no_link_to_oneself_or_beyond_the_job() {
    let [tickets, _] = at_each_root::<2>();
    let [_, member] = join_all(tickets);
    for peer in [1, 2] {
        let answer = member.poll_connect(peer, Waker::noop()).map_err(|cause| cause.kind());
        assert!(matches!(answer, Poll::Ready(Err(ErrorKind::InvalidInput))), "{answer:?}");
    }
}

#[test]
fn either_rank_alone_gets_a_socket_and_the_other_hears_of_it_once_in_that_epoch() {
    for [low, middle, high] in jobs() {
        let other_epoch = middle.for_start_up();
        for caller in [&low, &high] {
            thread::scope(|scope| {
                let accepted = scope.spawn(|| accept(&middle));
                write(&connect(caller, 1).unwrap(), b"hello");
                assert_eq!(accepted.join().unwrap(), caller.rank());
            });
            for member in [caller, &middle, &other_epoch] {
                assert!(member.poll_accept(Waker::noop()).is_pending());
            }
            assert_eq!(read_all(&connect(&middle, caller.rank()).unwrap()), b"hello");
        }
    }
}

#[test]
fn ranks_that_ask_at_once_get_one_connection() {
    const SIZE: usize = 12;
    for members in jobs::<SIZE>() {
        let start = Barrier::new(SIZE);
        let rank = |member: &Member| {
            let peers = (0..SIZE).filter(|&peer| peer != member.rank());
            start.wait();
            let first: Vec<_> =
                peers.map(|peer| (peer, member.poll_connect(peer, Waker::noop()))).collect();
            let finish = |(peer, answer)| {
                let socket = match answer {
                    Poll::Ready(socket) => socket,
                    Poll::Pending => connect(member, peer),
                };
                (peer, socket.unwrap())
            };
            first.into_iter().map(finish).collect::<Vec<_>>()
        };
        let sockets = thread::scope(|scope| {
            members.each_ref().map(|it| scope.spawn(|| rank(it))).map(|it| it.join().unwrap())
        });
        for (rank, own) in sockets.iter().enumerate() {
            for (_, socket) in own {
                write(socket, &[rank as u8]);
                socket2::SockRef::from(socket).shutdown(std::net::Shutdown::Write).unwrap();
            }
        }
        for (peer, socket) in sockets.iter().flatten() {
            assert_eq!(read_all(socket), [*peer as u8]);
        }
        assert!(members.iter().all(|it| it.poll_accept(Waker::noop()).is_pending()));
    }
}

#[test]
fn what_a_rank_wrote_before_it_left_can_be_read() {
    for (leaver, is_crossed) in [(0, false), (1, false), (0, true), (1, true)] {
        for mut members in jobs::<2>() {
            members.rotate_left(leaver);
            let [gone, stayer] = members;
            if is_crossed {
                assert!(stayer.poll_connect(leaver, Waker::noop()).is_pending());
            }
            write(&connect(&gone, 1 - leaver).unwrap(), b"last words");
            drop(gone);
            assert_eq!(read_all(&connect(&stayer, leaver).unwrap()), b"last words");
        }
    }
}

#[test]
fn after_a_break_the_higher_rank_dials_anew() {
    for [low, high] in jobs() {
        drop([connect(&low, 1).unwrap(), connect(&high, 0).unwrap()]);
        assert!(low.poll_connect(1, Waker::noop()).is_pending());
        write(&connect(&high, 0).unwrap(), b"again");
        assert_eq!(read_all(&connect(&low, 1).unwrap()), b"again");
    }
}

#[test]
fn an_epoch_takes_its_sockets_and_wakers_along_and_refuses_later_calls() {
    for members in jobs::<3>() {
        let [gone, early, late] = members.each_ref().map(Member::for_start_up);
        let uncollected = connect(&early, 0).unwrap();
        assert_eq!(accept(&gone), 1);
        let waker = Arc::new(PollWaker::new().unwrap());
        assert!(gone.poll_accept(&waker.clone().into()).is_pending());
        drop(gone);
        wait_until(|| Arc::strong_count(&waker) == 1);
        assert_eq!(read_all(&uncollected), b"");
        assert_eq!(connect(&late, 0).unwrap_err().kind(), ErrorKind::ConnectionRefused);
        connect(&members[2], 0).expect("the job's own epoch goes on");
    }
}
