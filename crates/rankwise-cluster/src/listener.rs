//! Listening sockets.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixListener};

use rankwise_platform::{Socket, Unshared, above_stdio};
use socket2::{Domain, Type};

/// A new socket that doesn't block.
pub(crate) fn stream_socket(domain: Domain) -> io::Result<socket2::Socket> {
    above_stdio(|| socket2::Socket::new(domain, Type::STREAM.nonblocking(), None))
}

/// Accepting from one never blocks.
#[derive(Debug)]
pub(crate) enum Listener {
    Local(Unshared<UnixListener>),
    Network(Unshared<TcpListener>),
}

impl Listener {
    /// At an abstract name, which leaves no file behind.
    pub(crate) fn local(name: &str) -> io::Result<Self> {
        let address = net::SocketAddr::from_abstract_name(name)?;
        let listener = above_stdio(|| UnixListener::bind_addr(&address))?;
        listener.set_nonblocking(true).map(|()| Self::Local(Unshared::new(listener)))
    }

    /// On `ip`. Without one, or if it is not this host's, as behind NAT, on all addresses.
    pub(crate) fn network(ip: Option<IpAddr>, port: u16) -> io::Result<Self> {
        match ip.map(|ip| Self::bind(ip, port)) {
            Some(Err(cause)) if cause.kind() == io::ErrorKind::AddrNotAvailable => {}
            Some(outcome) => return outcome,
            None => {}
        }
        Self::bind(Ipv6Addr::UNSPECIFIED.into(), port).or_else(|cause| match cause.kind() {
            io::ErrorKind::AddrInUse => Err(cause),
            // The kernel may lack IPv6.
            _ => Self::bind(Ipv4Addr::UNSPECIFIED.into(), port),
        })
    }

    fn bind(ip: IpAddr, port: u16) -> io::Result<Self> {
        let address = SocketAddr::new(ip, port);
        let socket = stream_socket(Domain::for_address(address))?;
        if ip.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.set_reuse_address(true)?;
        socket.bind(&address.into())?;
        // The longest queue allowed: all ranks call at once, and a dropped call costs a second.
        socket.listen(i32::MAX)?;
        Ok(Self::Network(Unshared::new(socket.into())))
    }

    pub(crate) fn port(&self) -> Option<u16> {
        if let Self::Network(it) = self { Some(it.local_addr().ok()?.port()) } else { None }
    }

    pub(crate) fn accept(&self) -> io::Result<Socket> {
        Ok(match self {
            Self::Local(listener) => Socket::Local(above_stdio(|| listener.accept())?.0),
            Self::Network(listener) => {
                let (stream, _) = above_stdio(|| listener.accept())?;
                // It fails only if the caller has gone, which the first read shows.
                let _ = stream.set_nodelay(true);
                Socket::plain(stream)
            }
        })
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Local(listener) => listener.as_fd(),
            Self::Network(listener) => listener.as_fd(),
        }
    }
}
