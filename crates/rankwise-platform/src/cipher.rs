//! Encryption of a connection, by the Noise protocol as `snow` has it.

use std::{fmt, io};

use snow::resolvers::{DefaultResolver, FallbackResolver, RingResolver};
use snow::{Builder, HandshakeState, TransportState};

/// Both ends draw an X25519 key for this connection alone, and a key that they share authenticates
/// the exchange. So a secret that leaks later opens no recorded traffic.
const PROTOCOL: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
const TAG: usize = 16;
/// At most 256 GiB go under one key, which is within what TLS 1.3 allows AES-GCM.
const RECORDS_PER_KEY: u64 = 1 << 22;

/// The caller's side of a key exchange, between its offer and the answer.
pub struct KeyExchange(Box<HandshakeState>);

impl KeyExchange {
    /// The bytes of the offer, and of the answer.
    pub const LEN: usize = 32 + TAG;

    /// Both ends must have the same `key`, and have seen the same `transcript`.
    pub fn offer(key: &[u8; 32], transcript: &[u8]) -> io::Result<(Self, Vec<u8>)> {
        let mut state = builder(key, transcript)?.build_initiator().map_err(io::Error::other)?;
        let offer = speak(&mut state)?;
        Ok((Self(Box::new(state)), offer))
    }

    /// The other side. It gives its cipher and the answer.
    pub fn answer(
        key: &[u8; 32],
        transcript: &[u8],
        offer: &[u8],
    ) -> io::Result<(Cipher, Vec<u8>)> {
        let mut state = builder(key, transcript)?.build_responder().map_err(io::Error::other)?;
        state.read_message(offer, &mut [0; Self::LEN]).map_err(altered)?;
        let answer = speak(&mut state)?;
        Ok((Cipher::after(state)?, answer))
    }

    /// Takes the answer.
    pub fn finish(mut self, answer: &[u8]) -> io::Result<Cipher> {
        self.0.read_message(answer, &mut [0; Self::LEN]).map_err(altered)?;
        Cipher::after(*self.0)
    }
}

fn builder<'a>(key: &'a [u8; 32], transcript: &'a [u8]) -> io::Result<Builder<'a>> {
    // `ring` has all but X25519 in the form that `snow` needs, and its AES-GCM is four times as fast.
    let resolver =
        Box::new(FallbackResolver::new(Box::new(RingResolver), Box::new(DefaultResolver)));
    let build =
        || Builder::with_resolver(PROTOCOL.parse()?, resolver).psk(0, key)?.prologue(transcript);
    build().map_err(io::Error::other)
}

fn speak(state: &mut HandshakeState) -> io::Result<Vec<u8>> {
    let mut message = vec![0; KeyExchange::LEN];
    state.write_message(&[], &mut message).map_err(io::Error::other)?;
    Ok(message)
}

fn altered(_: snow::Error) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "its bytes were altered on the way")
}

/// Seals what one end of a connection sends, and opens what it receives, each in order.
///
/// The default encrypts nothing, and only copies.
#[derive(Default)]
pub struct Cipher(Option<Box<TransportState>>);

impl Cipher {
    /// The most bytes that are sealed at once.
    pub const LONGEST: usize = u16::MAX as usize - TAG;
    /// The most that sealing adds.
    pub const OVERHEAD: usize = TAG;

    fn after(handshake: HandshakeState) -> io::Result<Self> {
        Ok(Self(Some(Box::new(handshake.into_transport_mode().map_err(io::Error::other)?))))
    }

    /// The ciphers for the two ends of a connection within this process.
    pub fn pair() -> io::Result<[Self; 2]> {
        let (exchange, offer) = KeyExchange::offer(&[0; 32], &[])?;
        let (far, answer) = KeyExchange::answer(&[0; 32], &[], &offer)?;
        Ok([exchange.finish(&answer)?, far])
    }

    /// Whether it encrypts.
    pub fn is_on(&self) -> bool {
        self.0.is_some()
    }

    /// What `len` bytes come to once they are sealed.
    pub fn sealed_len(&self, len: usize) -> usize {
        if self.is_on() { len + TAG } else { len }
    }

    /// Seals `plain` into the start of `room`, and returns how much that has taken.
    ///
    /// # Panics
    /// If it is longer than [`LONGEST`](Self::LONGEST), or doesn't fit.
    pub fn seal(&mut self, plain: &[u8], room: &mut [u8]) -> usize {
        let Some(state) = &mut self.0 else {
            room[..plain.len()].copy_from_slice(plain);
            return plain.len();
        };
        let len = state.write_message(plain, room).expect("a record fits its room");
        if state.sending_nonce().is_multiple_of(RECORDS_PER_KEY) {
            state.rekey_outgoing();
        }
        len
    }

    /// Opens what the peer has sealed next into the start of `room`, and returns its length. It fails
    /// on anything else.
    ///
    /// # Panics
    /// It may if `room` is shorter than `sealed`.
    pub fn open(&mut self, sealed: &[u8], room: &mut [u8]) -> io::Result<usize> {
        let Some(state) = &mut self.0 else {
            room[..sealed.len()].copy_from_slice(sealed);
            return Ok(sealed.len());
        };
        let len = state.read_message(sealed, room).map_err(altered)?;
        if state.receiving_nonce().is_multiple_of(RECORDS_PER_KEY) {
            state.rekey_incoming();
        }
        Ok(len)
    }
}

impl fmt::Debug for Cipher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.is_on() { "encrypted" } else { "plain" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sealed(cipher: &mut Cipher, plain: &[u8]) -> Vec<u8> {
        let mut room = vec![0; cipher.sealed_len(plain.len())];
        assert_eq!(cipher.seal(plain, &mut room), room.len());
        room
    }

    fn opened(cipher: &mut Cipher, sealed: &[u8]) -> Option<Vec<u8>> {
        let mut room = vec![0; sealed.len()];
        let len = cipher.open(sealed, &mut room).ok()?;
        Some(room[..len].to_vec())
    }

    #[test]
    fn only_the_peers_next_record_opens() {
        let [mut near, mut far] = Cipher::pair().unwrap();
        let [first, second] = [b"the same", b"the same"].map(|it| sealed(&mut near, it));
        assert_ne!(first[..8], second[..8]);
        for bit in 0..8 * first.len() {
            let mut flipped = first.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(opened(&mut far, &flipped), None, "bit {bit}");
        }
        assert_eq!(opened(&mut far, &second), None, "one is missing");
        assert_eq!(opened(&mut near, &first), None, "it is reflected");
        assert_eq!(opened(&mut Cipher::pair().unwrap()[1], &first), None, "another connection's");
        assert_eq!(opened(&mut far, &first).unwrap(), b"the same");
        assert_eq!(opened(&mut far, &first), None, "it is repeated");
    }

    #[test]
    fn an_exchange_needs_the_same_key_and_transcript() {
        let (_, offer) = KeyExchange::offer(&[1; 32], b"said").unwrap();
        let is_answered = |key, transcript| KeyExchange::answer(key, transcript, &offer).is_ok();
        assert!(is_answered(&[1; 32], b"said"));
        assert!(!is_answered(&[2; 32], b"said") && !is_answered(&[1; 32], b"else"));
    }

    #[test]
    fn both_ends_change_their_key_at_the_same_record() {
        let [mut near, mut far] = Cipher::pair().unwrap();
        let mut sealed = [0; TAG];
        for _ in 0..RECORDS_PER_KEY - 1 {
            near.seal(&[], &mut sealed);
        }
        far.0.as_mut().unwrap().set_receiving_nonce(RECORDS_PER_KEY - 1);
        for _ in 0..2 {
            near.seal(&[], &mut sealed);
            assert_eq!(opened(&mut far, &sealed), Some(Vec::new()));
        }
    }
}
