//! Proves which ranks share a network namespace.
//!
//! Machines that were cloned from one snapshot have the same boot id and the same numbers for their
//! namespaces. But an abstract socket can be found only from the namespace that it is in.

use std::io::{self, ErrorKind};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use rankwise_platform::above_stdio;

use crate::layout::ProbeTarget;
use crate::secret::{self, Nonce};

/// A socket that is only there to be found. A datagram socket has no queue of callers to fill.
pub(super) struct NamespaceProbe {
    _socket: UnixDatagram,
    rank: usize,
    pub(super) nonce: Nonce,
}

impl NamespaceProbe {
    pub(super) fn open(rank: usize) -> io::Result<Self> {
        let nonce = secret::nonce()?;
        let address = address(rank, nonce)?;
        Ok(Self { _socket: above_stdio(|| UnixDatagram::bind_addr(&address))?, rank, nonce })
    }

    /// The first rank of this network namespace, which may be this one.
    pub(super) fn find_first(&self, all: &[ProbeTarget]) -> io::Result<usize> {
        let own = all.get(self.rank).ok_or(ErrorKind::InvalidData)?;
        let probe = above_stdio(UnixDatagram::unbound)?;
        for (rank, other) in all[..self.rank].iter().enumerate().filter(|it| it.1.set == own.set) {
            match probe.connect_addr(&address(rank, other.nonce)?) {
                Err(cause) if cause.kind() == ErrorKind::ConnectionRefused => {}
                outcome => return outcome.map(|()| rank),
            }
        }
        Ok(self.rank)
    }
}

/// With the rank in it, since clones may also draw the same nonce.
fn address(rank: usize, nonce: Nonce) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("rankwise-probe-{}-{rank}", hex::encode(nonce)))
}
