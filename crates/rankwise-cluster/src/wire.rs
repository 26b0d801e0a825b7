//! Reads and writes on the control plane's sockets.

use std::io::{self, Read, Write};
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::time::Duration;

use rankwise_platform::host::clock::Instant;
use rankwise_platform::{Cipher, Interest, Poller, Socket, socket};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A message's length is believed only up to this.
const LONGEST_MESSAGE: u64 = 256 << 20;
/// The room that is made for a message before any of it has come.
const FIRST_READ: u64 = 64 << 10;

pub(crate) trait Stream: Read + Write {}

impl<T: Read + Write> Stream for T {}

pub(crate) fn stream(socket: &mut Socket) -> &mut dyn Stream {
    match socket {
        Socket::Local(stream) => stream,
        Socket::Network(stream, _) => stream,
    }
}

/// The options that both kinds of socket have.
pub(crate) fn options(socket: &Socket) -> socket2::SockRef<'_> {
    socket.into()
}

/// Limits each later read and write.
pub(crate) fn set_limit(socket: &Socket, limit: Duration) -> io::Result<()> {
    let options = options(socket);
    let limit = Some(limit.max(Duration::from_millis(1)));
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

/// Waits until `socket` is ready. A socket's own time limits would count a suspension.
pub(crate) fn await_ready(socket: impl AsFd, interest: Interest, end: Instant) -> io::Result<()> {
    let mut ready = Vec::new();
    loop {
        Poller::default()
            .watch(&socket, interest)
            .sleep_and_list(end - Instant::now(), &mut ready)?;
        if !ready.is_empty() {
            return Ok(());
        }
        if Instant::now() >= end {
            return Err(io::ErrorKind::TimedOut.into());
        }
    }
}

pub(crate) fn set_nonblocking(socket: &Socket, is_on: bool) -> io::Result<()> {
    match socket {
        Socket::Local(stream) => stream.set_nonblocking(is_on),
        Socket::Network(stream, _) => stream.set_nonblocking(is_on),
    }
}

/// Reads what has come on a socket that doesn't block. Its end is an error.
pub(crate) fn try_read<'a>(
    socket: &mut Socket,
    room: &'a mut [u8],
) -> io::Result<Option<&'a [u8]>> {
    match stream(socket).read(room) {
        Ok(0) => Err(closed()),
        Ok(count) => Ok(Some(&room[..count])),
        Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => Ok(None),
        Err(cause) => Err(cause),
    }
}

/// Writes the few bytes of a handshake, for which a new socket has room.
pub(crate) fn write_few(socket: &Socket, bytes: &[u8]) -> io::Result<()> {
    if bytes.is_empty() || socket::write_bytes(socket, bytes)? == Some(bytes.len()) {
        Ok(())
    } else {
        Err(io::ErrorKind::WriteZero.into())
    }
}

/// Bytes with their length in front.
pub(crate) fn counted(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_le_bytes()[..], bytes].concat()
}

/// Reads what [`counted`] wrote. Memory grows with the bytes that come, not with the length.
pub(crate) fn read_counted(socket: &mut Socket, longest: u64) -> io::Result<Vec<u8>> {
    let mut len = [0; 8];
    stream(socket).read_exact(&mut len).map_err(plainly)?;
    let len = u64::from_le_bytes(len);
    let mut bytes = Vec::with_capacity(len.min(FIRST_READ) as usize);
    believed(len, longest)?;
    let came = stream(socket).take(len).read_to_end(&mut bytes).map_err(plainly)?;
    if came as u64 == len { Ok(bytes) } else { Err(closed()) }
}

/// Runs `work` with the socket's cipher.
fn with_cipher<T>(socket: &mut Socket, work: impl FnOnce(&mut Socket, &mut Cipher) -> T) -> T {
    let mut cipher = socket.take_cipher();
    let outcome = work(socket, &mut cipher);
    socket.set_cipher(cipher);
    outcome
}

pub(crate) fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    postcard::to_stdvec(message).map_err(io::Error::other)
}

/// A message's length and then its `body`, each sealed. The length is so proven before it is waited for.
pub(crate) fn frame(body: &[u8], cipher: &mut Cipher) -> Vec<u8> {
    let mut frame = Vec::new();
    for piece in
        [&(body.len() as u64).to_le_bytes()[..]].into_iter().chain(body.chunks(Cipher::LONGEST))
    {
        let start = frame.len();
        frame.resize(start + cipher.sealed_len(piece.len()), 0);
        cipher.seal(piece, &mut frame[start..]);
    }
    frame
}

/// Undoes [`frame`], piece by piece. Memory grows with the bytes that come, not with the length.
pub(crate) struct Unframer {
    longest: u64,
    len: Option<usize>,
    body: Vec<u8>,
}

impl Unframer {
    pub(crate) fn new(longest: u64) -> Self {
        Self { longest, len: None, body: Vec::new() }
    }

    /// The bytes of the next piece.
    pub(crate) fn wanted(&self, cipher: &Cipher) -> usize {
        cipher.sealed_len(self.len.map_or(8, |len| (len - self.body.len()).min(Cipher::LONGEST)))
    }

    /// Takes the next piece, and gives the message if that was its last.
    pub(crate) fn take<T: DeserializeOwned>(
        &mut self,
        piece: &[u8],
        cipher: &mut Cipher,
    ) -> io::Result<Option<T>> {
        let start = self.body.len();
        self.body.resize(start + piece.len(), 0);
        let opened = cipher.open(piece, &mut self.body[start..])?;
        self.body.truncate(start + opened);
        if self.len.is_none() {
            let len = u64::from_le_bytes(*self.body.first_chunk().expect("it was wanted"));
            self.len = Some(believed(len, self.longest)?);
            self.body.clear();
        }
        if self.len.take_if(|len| *len == self.body.len()).is_none() {
            return Ok(None);
        }
        let message = postcard::from_bytes(&std::mem::take(&mut self.body));
        message.map(Some).map_err(|cause| garbled(format!("its message is garbled: {cause}")))
    }
}

fn believed(len: u64, longest: u64) -> io::Result<usize> {
    if len > longest {
        return Err(garbled(format!("it announced {len} bytes, and at most {longest} may come")));
    }
    Ok(len as usize)
}

/// Sends what [`encode`] gave.
pub(crate) fn send_encoded(socket: &mut Socket, body: &[u8]) -> io::Result<()> {
    with_cipher(socket, |socket, cipher| stream(socket).write_all(&frame(body, cipher)))
}

pub(crate) fn send(socket: &mut Socket, message: &impl Serialize) -> io::Result<()> {
    send_encoded(socket, &encode(message)?)
}

pub(crate) fn receive<T: DeserializeOwned>(socket: &mut Socket) -> io::Result<T> {
    let mut unframer = Unframer::new(LONGEST_MESSAGE);
    with_cipher(socket, |socket, cipher| {
        loop {
            let mut piece = vec![0; unframer.wanted(cipher)];
            stream(socket).read_exact(&mut piece).map_err(plainly)?;
            if let Some(message) = unframer.take(&piece, cipher)? {
                return Ok(message);
            }
        }
    })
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

    #[test]
    fn a_message_of_several_pieces_is_hidden_and_any_change_shows() {
        let message = "legible ".repeat(20_000);
        let unframed = |change: fn(&mut Vec<u8>)| {
            let [mut near, mut far] = Cipher::pair().unwrap();
            let mut frame = frame(&encode(&message).unwrap(), &mut near);
            assert!(!frame.windows(7).any(|it| it == b"legible"));
            change(&mut frame);
            let (mut rest, mut unframer) = (&frame[..], Unframer::new(LONGEST_MESSAGE));
            loop {
                let piece = rest.split_off(..unframer.wanted(&far)).unwrap();
                if let Some(text) = unframer.take::<String>(piece, &mut far).ok()? {
                    return Some(text);
                }
            }
        };
        assert!(unframed(|_| {}).unwrap() == message);
        assert!(unframed(|frame| frame[1] ^= 1).is_none());
        assert!(unframed(|frame| frame[100_000] ^= 1).is_none());
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_length_counts_only_if_its_bytes_come(
            len in prop_oneof![0..70u64, any::<u64>(), Just(LONGEST_MESSAGE), Just(LONGEST_MESSAGE + 1)],
            body in vec(any::<u8>(), 0..64),
        ) {
            let (mut socket, _peer) = hearing(&[&len.to_le_bytes()[..], &body].concat());
            let expected = match body.get(..len as usize) {
                Some(bytes) => Ok(bytes.to_vec()),
                None if len > LONGEST_MESSAGE => Err(io::ErrorKind::InvalidData),
                None => Err(io::ErrorKind::UnexpectedEof),
            };
            let read = read_counted(&mut socket, LONGEST_MESSAGE);
            prop_assert_eq!(read.map_err(|cause| cause.kind()), expected);
        }

        #[test]
        fn a_count_inside_a_message_is_not_believed(
            count in 65..=u64::MAX,
            rest in vec(any::<u8>(), 0..64),
        ) {
            let body = [postcard::to_stdvec(&count).unwrap(), rest].concat();
            let (mut socket, _peer) = hearing(&counted(&body));
            prop_assert!(receive::<Vec<Vec<u64>>>(&mut socket).is_err());
        }
    }
}
