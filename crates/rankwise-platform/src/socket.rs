//! Stream sockets: local ones that carry descriptors, and TCP with vectored I/O on raw spans.
//!
//! Nothing here blocks or raises SIGPIPE. `None` means "not now".

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg, setsockopt, sockopt,
};

use crate::Span;

/// A connection to a peer. Its kind decides the transport.
#[derive(Debug)]
pub enum Socket {
    /// To a rank on this host, with which memory can be shared.
    Local(UnixStream),
    /// To a rank anywhere.
    Network(TcpStream),
}

impl Socket {
    /// The two ends of a local connection.
    pub fn local_pair() -> io::Result<[Self; 2]> {
        Ok(<[_; 2]>::from(UnixStream::pair()?).map(Self::Local))
    }

    /// The two ends of a TCP connection over loopback.
    pub fn loopback_pair() -> io::Result<[Self; 2]> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let near = TcpStream::connect(listener.local_addr()?)?;
        loop {
            let (far, origin) = listener.accept()?;
            if origin == near.local_addr()? {
                return Ok([near, far].map(Self::Network));
            }
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Local(stream) => stream.as_fd(),
            Self::Network(stream) => stream.as_fd(),
        }
    }
}

impl From<Socket> for OwnedFd {
    fn from(socket: Socket) -> Self {
        match socket {
            Socket::Local(stream) => stream.into(),
            Socket::Network(stream) => stream.into(),
        }
    }
}

/// A copy of the local socket that the parent process left open as number `descriptor`. The
/// original stays open, since other code may know its number too.
pub fn inherited(descriptor: RawFd) -> io::Result<UnixStream> {
    // SAFETY: the call touches no memory, and fails if the number is not that of an open file.
    let copy = nix::Error::result(unsafe { libc::fcntl(descriptor, libc::F_DUPFD_CLOEXEC, 0) })?;
    // SAFETY: the kernel has just opened this descriptor for us.
    let socket = unsafe { UnixStream::from_raw_fd(copy) };
    // A process in between may have closed it, and the number gone to some other file.
    socket.peer_addr().map(|_| socket)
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
    let received = recvmsg::<()>(socket.as_raw_fd(), &mut buffers, Some(&mut control), flags);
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
    let (fd, flags) = (socket.as_raw_fd(), QUIETLY.bits());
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
pub unsafe fn read(socket: &TcpStream, spans: &[Span]) -> io::Result<Option<usize>> {
    let (fd, flags) = (socket.as_raw_fd(), libc::MSG_DONTWAIT);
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
    // SAFETY: all zeros is a valid `tcp_info`.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let (fd, mut len) = (socket.as_raw_fd(), size_of_val(&info) as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes.
    nix::Error::result(unsafe {
        libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut len)
    })?;
    // One probe may simply be under way.
    let is_overdue = info.tcpi_retransmits > 0 || info.tcpi_probes > 1;
    let millis = info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv);
    Ok(is_overdue.then(|| Duration::from_millis(millis.into())))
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
    use crate::{Bell, Interest, Sleeper};

    #[test]
    fn a_note_carries_a_working_descriptor() {
        let (here, there) = UnixStream::pair().unwrap();
        let mut note = [0; 2];
        assert!(receive_note::<1>(&there, &mut note).unwrap().is_none());

        let bell = Bell::new().unwrap();
        assert!(send_note(&here, b"hi", [bell.as_fd()]).unwrap());
        let fd = receive_note::<1>(&there, &mut note).unwrap().unwrap().remove(0);
        Bell::adopt(fd).ring();
        assert_eq!(&note, b"hi");
        assert!(Sleeper::is_ready(&bell, Interest::Read));

        drop(here);
        let closed = receive_note::<1>(&there, &mut note).unwrap_err();
        assert_eq!(closed.kind(), io::ErrorKind::UnexpectedEof);
    }
}
