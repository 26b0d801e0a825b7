//! Notices a connection that is up and carries no messages, as on a path that drops large packets.
//!
//! Heartbeats are small and take connections of their own, so they don't show it. The kernel would
//! go on retransmitting for a quarter of an hour.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use rankwise_platform::host::clock::Instant;
use rankwise_platform::socket::{self, Obstacle};

/// A warning comes after this part of the limit.
const WARNING_SHARE: u32 = 6;

#[derive(Default)]
pub(super) struct Delivery {
    stall: Option<Stall>,
}

struct Stall {
    /// How much of the stream the peer's host had acknowledged.
    arrived: u64,
    since: Instant,
    has_warned: bool,
}

impl Delivery {
    /// The link's stream has `arrived` at the peer's host as far as this. More is owed, and under way
    /// on `stream`.
    pub(super) fn check(
        &mut self,
        peer: usize,
        stream: &TcpStream,
        arrived: u64,
        limit: Duration,
    ) -> io::Result<()> {
        let mtu = match socket::obstacle(stream) {
            Ok(Some(Obstacle::Loss { mtu })) => mtu,
            // A receiver may compute for as long as it likes.
            Ok(Some(Obstacle::ShutWindow)) => {
                self.stall = None;
                return Ok(());
            }
            // A connection that has failed shows that to whoever uses it.
            Ok(None) | Err(_) => return Ok(()),
        };
        let Ok(unacknowledged) = socket::unacknowledged(stream) else { return Ok(()) };
        let Ok(address) = stream.peer_addr() else { return Ok(()) };
        self.stall.take_if(|stall| stall.arrived < arrived);
        let stall =
            self.stall.get_or_insert(Stall { arrived, since: Instant::now(), has_warned: false });
        let waited = stall.since.elapsed();
        if waited >= limit {
            let text = format!("timed out: {}", describe(address, waited, unacknowledged, mtu));
            return Err(io::Error::new(ErrorKind::TimedOut, text));
        }
        if waited >= limit / WARNING_SHARE && !std::mem::replace(&mut stall.has_warned, true) {
            let text = describe(address, waited, unacknowledged, mtu);
            tracing::warn!("the link to rank {peer} is stuck: {text}");
        }
        Ok(())
    }
}

fn describe(address: SocketAddr, waited: Duration, bytes: usize, mtu: u32) -> String {
    let address = SocketAddr::new(address.ip().to_canonical(), address.port());
    format!(
        "{bytes} bytes for {address} went unacknowledged for {waited:.0?}; if the path drops \
         packets of {mtu} bytes, lower the interface's MTU or set net.ipv4.tcp_mtu_probing=1, and \
         else look for a firewall or choose another network with RANKWISE_IFNAME"
    )
}
