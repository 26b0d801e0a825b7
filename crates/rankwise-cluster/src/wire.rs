//! Blocking reads and writes on the control plane's sockets.

use std::io::{self, Read, Write};
use std::net::IpAddr;
use std::time::{Duration, Instant};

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

/// The options that both kinds of socket have.
pub(crate) fn options(socket: &Socket) -> socket2::SockRef<'_> {
    socket.into()
}

/// Limits each later read and write.
pub(crate) fn set_limit(socket: &Socket, limit: Duration) -> io::Result<()> {
    let (options, limit) = (options(socket), Some(limit.max(Duration::from_millis(1))));
    options.set_read_timeout(limit).and(options.set_write_timeout(limit))
}

/// This end's address, if the socket is on a network.
pub(crate) fn own_ip(socket: &Socket) -> Option<IpAddr> {
    Some(options(socket).local_addr().ok()?.as_socket()?.ip().to_canonical())
}

/// The other end's address, if the socket is on a network.
pub(crate) fn far_ip(socket: &Socket) -> Option<IpAddr> {
    Some(options(socket).peer_addr().ok()?.as_socket()?.ip().to_canonical())
}

/// Reads `N` bytes. The limit is on all of them, however slowly they trickle.
pub(crate) fn read_within<const N: usize>(
    socket: &mut Socket,
    limit: Duration,
) -> io::Result<[u8; N]> {
    let (start, mut bytes, mut filled) = (Instant::now(), [0; N], 0);
    while filled < N {
        set_limit(socket, limit.saturating_sub(start.elapsed()))?;
        match stream(socket).read(&mut bytes[filled..]) {
            Ok(0) => return Err(closed()),
            Ok(count) => filled += count,
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            Err(cause) => return Err(plainly(cause)),
        }
    }
    Ok(bytes)
}

/// Bytes with their length in front.
pub(crate) fn counted(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_le_bytes()[..], bytes].concat()
}

/// Reads what [`counted`] wrote. Memory grows with the bytes that come, not with the length.
pub(crate) fn read_counted(socket: &mut Socket, longest: u64) -> io::Result<Vec<u8>> {
    let mut len = [0; 8];
    stream(socket).read_exact(&mut len).map_err(plainly)?;
    let (len, mut bytes) = (u64::from_le_bytes(len), Vec::new());
    if len > longest {
        return Err(garbled(format!("it announced {len} bytes, and at most {longest} may come")));
    }
    let came = stream(socket).take(len).read_to_end(&mut bytes).map_err(plainly)?;
    if came as u64 == len { Ok(bytes) } else { Err(closed()) }
}

pub(crate) fn encode(note: &impl Serialize) -> io::Result<Vec<u8>> {
    Ok(counted(&postcard::to_stdvec(note).map_err(io::Error::other)?))
}

pub(crate) fn send(socket: &mut Socket, note: &impl Serialize) -> io::Result<()> {
    stream(socket).write_all(&encode(note)?)
}

pub(crate) fn receive<T: DeserializeOwned>(socket: &mut Socket) -> io::Result<T> {
    let body = read_counted(socket, LONGEST_NOTE)?;
    postcard::from_bytes(&body).map_err(|cause| garbled(format!("its note is garbled: {cause}")))
}

/// Rewords the two errors whose standard text would puzzle a user.
pub(crate) fn plainly(cause: io::Error) -> io::Error {
    match cause.kind() {
        io::ErrorKind::WouldBlock => io::ErrorKind::TimedOut.into(),
        io::ErrorKind::UnexpectedEof => closed(),
        _ => cause,
    }
}

pub(crate) fn closed() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "it closed the connection")
}

pub(crate) fn garbled(how: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, how.into())
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::fuzzing::{hearing, seeded};

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_length_counts_only_if_its_bytes_come(
            len in prop_oneof![0..70u64, any::<u64>(), Just(LONGEST_NOTE), Just(LONGEST_NOTE + 1)],
            body in vec(any::<u8>(), 0..64),
        ) {
            let (mut socket, _peer) = hearing(&[&len.to_le_bytes()[..], &body].concat());
            let expected = match body.get(..len as usize) {
                Some(bytes) => Ok(bytes.to_vec()),
                None if len > LONGEST_NOTE => Err(io::ErrorKind::InvalidData),
                None => Err(io::ErrorKind::UnexpectedEof),
            };
            let read = read_counted(&mut socket, LONGEST_NOTE);
            prop_assert_eq!(read.map_err(|cause| cause.kind()), expected);
        }

        #[test]
        fn a_count_inside_a_note_is_not_believed(
            count in 65..=u64::MAX,
            rest in vec(any::<u8>(), 0..64),
        ) {
            let body = [postcard::to_stdvec(&count).unwrap(), rest].concat();
            let (mut socket, _peer) = hearing(&counted(&body));
            prop_assert!(receive::<Vec<Vec<u64>>>(&mut socket).is_err());
        }
    }
}
