//! Stream sockets: local ones that carry descriptors, and TCP with vectored I/O on raw spans.
//!
//! Nothing here blocks or raises SIGPIPE. `None` means "not now".

use std::fmt;
use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg, setsockopt, sockopt,
};

use crate::fork::sealed::Owner;
use crate::{Cipher, Span, above_stdio};

/// A connection to a peer. Its kind decides the transport.
#[derive(Debug)]
pub enum Socket {
    /// To a rank on this host, with which memory can be shared.
    Local(UnixStream),
    /// To a rank anywhere. All that is sent on it goes through the cipher.
    Network(TcpStream, Cipher),
}

/// The addresses at the two ends of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    /// This host's.
    pub local: IpAddr,
    /// The peer's.
    pub remote: IpAddr,
}

impl Path {
    /// That of a connection which is up.
    pub fn of(stream: &TcpStream) -> io::Result<Self> {
        let local = stream.local_addr()?.ip().to_canonical();
        // A connection that has been reset has no peer any more.
        let remote = stream.peer_addr().map_or(local, |it| it.ip().to_canonical());
        Ok(Self { local, remote })
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "from {} to {}", self.local, self.remote)
    }
}

impl Socket {
    /// A TCP connection without encryption.
    pub fn plain(stream: TcpStream) -> Self {
        Self::Network(stream, Cipher::default())
    }

    /// Takes its cipher out, and leaves it one that encrypts nothing.
    pub fn take_cipher(&mut self) -> Cipher {
        if let Self::Network(_, cipher) = self { std::mem::take(cipher) } else { Cipher::default() }
    }

    /// Gives it a cipher, unless it is local.
    pub fn set_cipher(&mut self, new: Cipher) {
        if let Self::Network(_, cipher) = self {
            *cipher = new;
        }
    }

    /// The two ends of a local connection.
    pub fn local_pair() -> io::Result<[Self; 2]> {
        Ok(<[_; 2]>::from(above_stdio(UnixStream::pair)?).map(Self::Local))
    }

    /// The two ends of a TCP connection over loopback.
    pub fn loopback_pair() -> io::Result<[Self; 2]> {
        let listener = above_stdio(|| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)))?;
        let near = above_stdio(|| TcpStream::connect(listener.local_addr()?))?;
        loop {
            let (far, origin) = above_stdio(|| listener.accept())?;
            if origin == near.local_addr()? {
                return Ok([near, far].map(Self::plain));
            }
        }
    }
}

impl Owner for Socket {}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Local(stream) => stream.as_fd(),
            Self::Network(stream, _) => stream.as_fd(),
        }
    }
}

impl From<Socket> for OwnedFd {
    fn from(socket: Socket) -> Self {
        match socket {
            Socket::Local(stream) => stream.into(),
            Socket::Network(stream, _) => stream.into(),
        }
    }
}

/// A copy of the local socket that the parent process left open as number `descriptor`. The
/// original stays open, since other code may know its number too.
pub fn inherited(descriptor: RawFd) -> io::Result<UnixStream> {
    // SAFETY: the call touches no memory, and fails if the number is not that of an open file.
    let copy = nix::Error::result(unsafe { libc::fcntl(descriptor, libc::F_DUPFD_CLOEXEC, 3) })?;
    // SAFETY: the kernel has just opened this descriptor for us.
    let socket = unsafe { UnixStream::from_raw_fd(copy) };
    // A process in between may have closed it, and the number gone to some other file.
    socket.peer_addr().map(|_| socket)
}

/// Whether this answer to a `connect` that doesn't block says only to ask again: it has begun, or a
/// local listener's queue is full.
pub fn is_in_progress(answer: &io::Error) -> bool {
    matches!(answer.raw_os_error(), Some(libc::EINPROGRESS | libc::EALREADY | libc::EAGAIN))
}

const QUIETLY: MsgFlags = MsgFlags::MSG_DONTWAIT.union(MsgFlags::MSG_NOSIGNAL);

/// Sends a short note and some descriptors as one unit. Returns whether there was room.
pub fn send_note<const N: usize>(
    socket: &UnixStream,
    note: &[u8],
    descriptors: [BorrowedFd<'_>; N],
) -> io::Result<bool> {
    let raw = descriptors.map(|fd| fd.as_raw_fd());
    let rights = [ControlMessage::ScmRights(&raw)];
    let sent = sendmsg::<()>(socket.as_raw_fd(), &[IoSlice::new(note)], &rights, QUIETLY, None);
    match unless_busy(sent)? {
        Some(bytes) if bytes < note.len() => Err(io::ErrorKind::WriteZero.into()),
        sent => Ok(sent.is_some()),
    }
}

/// Whether [`send_note`] failed only because this user has too many descriptors on their way.
pub fn is_congested(answer: &io::Error) -> bool {
    answer.raw_os_error() == Some(libc::ETOOMANYREFS)
}

/// Receives what [`send_note`] sent, with up to `N` descriptors. A closed socket gives
/// `UnexpectedEof`.
pub fn receive_note<const N: usize>(
    socket: &UnixStream,
    note: &mut [u8],
) -> io::Result<Option<Vec<OwnedFd>>> {
    let expected = note.len();
    let mut control = nix::cmsg_space!([RawFd; N]);
    let mut buffers = [IoSliceMut::new(note)];
    let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_CMSG_CLOEXEC;
    let received =
        above_stdio(|| recvmsg::<()>(socket.as_raw_fd(), &mut buffers, Some(&mut control), flags));
    let Some(message) = unless_busy(received)? else { return Ok(None) };
    let mut descriptors = Vec::new();
    // The kernel cuts the list short when it can't give us another descriptor.
    for part in message.cmsgs().map_err(|_| nix::Error::EMFILE)? {
        if let ControlMessageOwned::ScmRights(raw) = part {
            // SAFETY: the kernel has just opened these descriptors for us.
            descriptors.extend(raw.into_iter().map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }));
        }
    }
    match message.bytes {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        bytes if bytes == expected => Ok(Some(descriptors)),
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}

/// Writes as much of `spans` as fits, and returns how many bytes did.
///
/// # Safety
/// The spans are readable.
pub unsafe fn write(socket: &TcpStream, spans: &[Span]) -> io::Result<Option<usize>> {
    let fd = socket.as_raw_fd();
    let flags = QUIETLY.bits();
    // SAFETY: the caller vouches for the spans.
    let sent = unsafe {
        match spans {
            [one] => libc::send(fd, one.ptr.cast(), one.len, flags),
            _ => libc::sendmsg(fd, &header(spans), flags),
        }
    };
    Ok(unless_busy(nix::Error::result(sent))?.map(|bytes| bytes as usize))
}

/// Writes as much of `bytes` as fits into any stream socket, and returns how much did.
pub fn write_bytes(socket: impl AsFd, bytes: &[u8]) -> io::Result<Option<usize>> {
    unless_busy(nix::sys::socket::send(socket.as_fd().as_raw_fd(), bytes, QUIETLY))
}

/// Reads what has arrived into `spans`, which must not all be empty, and returns how many bytes
/// that was. A closed socket gives `UnexpectedEof`.
///
/// # Safety
/// The spans are writable, and nothing else uses them meanwhile.
pub unsafe fn read(socket: impl AsFd, spans: &[Span]) -> io::Result<Option<usize>> {
    let fd = socket.as_fd().as_raw_fd();
    let flags = libc::MSG_DONTWAIT;
    // SAFETY: the caller vouches for the spans.
    let received = unsafe {
        match spans {
            [one] => libc::recv(fd, one.ptr.cast(), one.len, flags),
            _ => libc::recvmsg(fd, &mut header(spans), flags),
        }
    };
    match unless_busy(nix::Error::result(received))? {
        Some(0) => Err(io::ErrorKind::UnexpectedEof.into()),
        received => Ok(received.map(|bytes| bytes as usize)),
    }
}

/// The bytes that were written and that the other host has not yet acknowledged.
pub fn unacknowledged(socket: &TcpStream) -> io::Result<usize> {
    let mut bytes: libc::c_int = 0;
    // SAFETY: SIOCOUTQ, which is TIOCOUTQ's number, writes one int.
    nix::Error::result(unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut bytes) })?;
    Ok(bytes as usize)
}

/// Has the kernel probe an idle connection at this interval, brought to whole seconds. A probe
/// draws a reset if the other end is gone. Silence ends it only after 127, the most that Linux allows.
pub fn keep_alive(socket: &TcpStream, interval: Duration) -> io::Result<()> {
    let seconds = interval.as_secs().clamp(1, i16::MAX as u64) as u32;
    setsockopt(socket, sockopt::TcpKeepIdle, &seconds)?;
    setsockopt(socket, sockopt::TcpKeepInterval, &seconds)?;
    setsockopt(socket, sockopt::TcpKeepCount, &127)?;
    Ok(setsockopt(socket, sockopt::KeepAlive, &true)?)
}

/// How long the other host has sent nothing, if it owes an answer that the kernel has had to ask
/// for again. Unlike `TCP_USER_TIMEOUT`, this spares a host that answers but has no room.
pub fn silence(socket: &TcpStream) -> io::Result<Option<Duration>> {
    let info = tcp_info(socket)?;
    // One probe may simply be under way.
    let is_overdue = info.tcpi_retransmits > 0 || info.tcpi_probes > 1;
    let millis = info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv);
    Ok(is_overdue.then(|| Duration::from_millis(millis.into())))
}

/// What holds up a connection's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// The other end has no room for them.
    ShutWindow,
    /// The kernel has had to send them again.
    Loss {
        /// The size of the packets that it takes the path to carry.
        mtu: u32,
    },
}

/// What holds up the bytes of `socket` at this moment, if anything does.
pub fn obstacle(socket: &TcpStream) -> io::Result<Option<Obstacle>> {
    let info = tcp_info(socket)?;
    if info.tcpi_snd_wnd < info.tcpi_snd_mss {
        return Ok(Some(Obstacle::ShutWindow));
    }
    Ok((info.tcpi_retransmits > 0).then_some(Obstacle::Loss { mtu: info.tcpi_pmtu }))
}

/// What the kernel has measured of a connection.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Statistics {
    /// The round trip of late, with the time spent in queues.
    pub round_trip: Duration,
    /// The shortest one.
    pub least_round_trip: Duration,
    /// In bytes a second, when it last had enough to send.
    pub delivery_rate: u64,
    /// For how long it has had bytes under way.
    pub busy: Duration,
    /// For how much of that the buffer at either end has held it back.
    pub limited_by_buffers: Duration,
}

/// Those of `socket`.
pub fn statistics(socket: &TcpStream) -> io::Result<Statistics> {
    let info = tcp_info(socket)?;
    Ok(Statistics {
        round_trip: Duration::from_micros(info.tcpi_rtt.into()),
        // Before the first sample it is the largest number.
        least_round_trip: Duration::from_micros(info.tcpi_min_rtt.min(info.tcpi_rtt).into()),
        delivery_rate: info.tcpi_delivery_rate,
        busy: Duration::from_micros(info.tcpi_busy_time),
        limited_by_buffers: Duration::from_micros(
            info.tcpi_rwnd_limited + info.tcpi_sndbuf_limited,
        ),
    })
}

/// Has `socket` take no more while about so many `bytes` wait to be sent for the first time.
pub fn limit_unsent(socket: &TcpStream, bytes: u32) -> io::Result<()> {
    let fd = socket.as_raw_fd();
    let len = size_of_val(&bytes) as libc::socklen_t;
    // SAFETY: the kernel reads `len` bytes.
    nix::Error::result(unsafe {
        libc::setsockopt(
            fd,
            libc::IPPROTO_TCP,
            libc::TCP_NOTSENT_LOWAT,
            (&raw const bytes).cast(),
            len,
        )
    })?;
    Ok(())
}

fn tcp_info(socket: &TcpStream) -> io::Result<libc::tcp_info> {
    // SAFETY: all zeros is a valid `tcp_info`.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    // Linux leaves this alone before 5.4.
    info.tcpi_snd_wnd = u32::MAX;
    let fd = socket.as_raw_fd();
    let mut len = size_of_val(&info) as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes.
    nix::Error::result(unsafe {
        libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut len)
    })?;
    Ok(info)
}

/// Closes a connection with a reset, and discards what is unsent.
pub fn reset(socket: TcpStream) {
    // It fails only on what is no socket.
    let _ = setsockopt(&socket, sockopt::Linger, &libc::linger { l_onoff: 1, l_linger: 0 });
}

fn header(spans: &[Span]) -> libc::msghdr {
    // SAFETY: all zeros is a valid, empty `msghdr`.
    let mut header: libc::msghdr = unsafe { std::mem::zeroed() };
    header.msg_iov = spans.as_ptr().cast_mut().cast();
    header.msg_iovlen = spans.len().min(Span::MOST_PER_CALL) as _;
    header
}

fn unless_busy<T>(outcome: nix::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(nix::Error::EAGAIN | nix::Error::EINTR) => Ok(None),
        outcome => Ok(Some(outcome?)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Interest, PollWaker, Poller};

    #[test]
    fn a_note_carries_a_working_descriptor() {
        let (here, there) = UnixStream::pair().unwrap();
        let mut note = [0; 2];
        assert!(receive_note::<1>(&there, &mut note).unwrap().is_none());

        let bell = PollWaker::new().unwrap();
        assert!(send_note(&here, b"hi", [bell.as_fd()]).unwrap());
        let fd = receive_note::<1>(&there, &mut note).unwrap().unwrap().remove(0);
        nix::unistd::write(fd, &1u64.to_ne_bytes()).unwrap();
        assert_eq!(&note, b"hi");
        assert!(Poller::is_ready(&bell, Interest::Read));

        drop(here);
        let closed = receive_note::<1>(&there, &mut note).unwrap_err();
        assert_eq!(closed.kind(), io::ErrorKind::UnexpectedEof);
    }
}
