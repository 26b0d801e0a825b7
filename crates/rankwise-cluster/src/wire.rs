//! Blocking reads and writes on the control plane's sockets.

use std::io::{self, Read, Write};
use std::net::IpAddr;
use std::time::Duration;

use rankwise_platform::Socket;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A note's length is believed only up to this.
const LONGEST_NOTE: u64 = 256 << 20;

pub(crate) trait Stream: Read + Write {}

impl<T: Read + Write> Stream for T {}

pub(crate) fn stream(socket: &mut Socket) -> &mut dyn Stream {
    match socket {
        Socket::Local(stream) => stream,
        Socket::Network(stream) => stream,
    }
}

/// Limits each later read and write.
pub(crate) fn set_limit(socket: &Socket, limit: Duration) -> io::Result<()> {
    let limit = Some(limit.max(Duration::from_millis(1)));
    match socket {
        Socket::Local(it) => it.set_read_timeout(limit).and(it.set_write_timeout(limit)),
        Socket::Network(it) => it.set_read_timeout(limit).and(it.set_write_timeout(limit)),
    }
}

/// This end's address, if the socket is on a network.
pub(crate) fn own_ip(socket: &Socket) -> Option<IpAddr> {
    match socket {
        Socket::Local(_) => None,
        Socket::Network(stream) => Some(stream.local_addr().ok()?.ip().to_canonical()),
    }
}

/// A value with its length in front.
pub(crate) fn encode(note: &impl Serialize) -> io::Result<Vec<u8>> {
    let body = postcard::to_stdvec(note).map_err(io::Error::other)?;
    Ok([&(body.len() as u64).to_le_bytes()[..], &body].concat())
}

pub(crate) fn send(socket: &mut Socket, note: &impl Serialize) -> io::Result<()> {
    stream(socket).write_all(&encode(note)?)
}

pub(crate) fn receive<T: DeserializeOwned>(socket: &mut Socket) -> io::Result<T> {
    let mut len = [0; 8];
    stream(socket).read_exact(&mut len).map_err(plainly)?;
    let mut body = Vec::new();
    let len = u64::from_le_bytes(len).min(LONGEST_NOTE);
    stream(socket).take(len).read_to_end(&mut body).map_err(plainly)?;
    postcard::from_bytes(&body).map_err(io::Error::other)
}

/// Rewords the two errors whose standard text would puzzle a user.
pub(crate) fn plainly(cause: io::Error) -> io::Error {
    match cause.kind() {
        io::ErrorKind::WouldBlock => io::ErrorKind::TimedOut.into(),
        kind @ io::ErrorKind::UnexpectedEof => io::Error::new(kind, "it closed the connection"),
        _ => cause,
    }
}
