//! Both ends of a connection prove the job's secret before anything else is read.
//!
//! ```text
//! caller → host   greeting:  MAGIC, wire version, rank, size, errand, nonce
//! host → caller   challenge: MAGIC, wire version, nonce
//! caller → host   its proof
//! host → caller   its proof, or zeros for a refusal
//! caller → host   one byte: of the addresses that it tried, it keeps this one
//! host → caller   one byte, for a link over the network: it is admitted
//! ```
//!
//! A proof is an HMAC of the greeting, the challenge, the prover's side and the rank that was
//! called, so it can't be replayed, reflected or taken to another rank. The caller goes first, so a
//! stranger gets nothing to try guesses on. This exchange must never change: by it, builds with
//! different wire versions name each other.

use std::io;
use std::time::{Duration, Instant};

use hmac::{Hmac, Mac};
use rankwise_platform::{Process, Socket};
use sha2::Sha256;

use crate::secret::{self, Nonce};
use crate::{Secret, wire};

/// Rises whenever ranks of two builds could not work together.
pub(crate) const WIRE_VERSION: u64 = 3;

const MAGIC: &[u8; 8] = b"rankwise";
const GREETING: usize = 56;
const CHALLENGE: usize = 32;
const PROOF: usize = 32;
const PROVEN: usize = GREETING + PROOF;

const FOREIGN: &str = "it doesn't speak rankwise's protocol";
const OTHER_SECRET: &str = "it has another secret, so another job";

/// Who a process says it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Identity {
    pub(crate) version: u64,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    /// What it calls for, once the ranks have met.
    pub(crate) errand: u64,
}

impl Identity {
    /// Whether the host confirms this caller's admission. On other errands a caller keeps listening.
    pub(crate) fn is_welcomed(&self, socket: &Socket) -> bool {
        self.errand != 0 && matches!(socket, Socket::Network(_))
    }
}

/// An identity, and the means to prove it.
#[derive(Clone, Debug)]
pub(crate) struct Credentials {
    pub(crate) identity: Identity,
    pub(crate) secret: Secret,
}

impl Credentials {
    fn greeting(&self, nonce: Nonce) -> Vec<u8> {
        let Identity { version, rank, size, errand } = self.identity;
        let words = [version, rank as u64, size as u64, errand].map(u64::to_le_bytes);
        [MAGIC, words.as_flattened(), &nonce].concat()
    }

    fn mac(&self, side: &[u8; 4], host: usize, greeting: &[u8], challenge: &[u8]) -> Hmac<Sha256> {
        let mac = self.secret.mac(side).chain_update((host as u64).to_le_bytes());
        mac.chain_update(greeting).chain_update(challenge)
    }
}

/// Introduces us to the rank `host`, and gives its wire version. It admits us once we [`stay`].
pub(crate) fn call(
    socket: &mut Socket,
    ours: &Credentials,
    host: usize,
    limit: Duration,
) -> io::Result<u64> {
    check_user(socket)?;
    probe(socket)?;
    let start = Instant::now();
    let left = || limit.saturating_sub(start.elapsed());
    let greeting = ours.greeting(secret::nonce()?);
    wire::stream(socket).write_all(&greeting)?;
    let challenge: [u8; CHALLENGE] = wire::read_within(socket, left())?;
    if !challenge.starts_with(MAGIC) {
        return Err(refusal(FOREIGN));
    }
    let mac = |side| ours.mac(side, host, &greeting, &challenge);
    wire::stream(socket).write_all(&mac(b"call").finalize().into_bytes())?;
    let proof: [u8; PROOF] = wire::read_within(socket, left())?;
    mac(b"host").verify_slice(&proof).map_err(|_| refusal(OTHER_SECRET))?;
    Ok(word(&challenge, 1))
}

/// Ends a [`call`].
pub(crate) fn stay(socket: &mut Socket) -> io::Result<()> {
    wire::options(socket).set_keepalive(false)?;
    wire::stream(socket).write_all(&[1])
}

/// Waits until the host has admitted us, if it is to say so. Otherwise we might send, go on, and never
/// notice a reset, while the host waits for a call that it hasn't seen end.
pub(crate) fn await_welcome(
    socket: &mut Socket,
    ours: &Identity,
    limit: Duration,
) -> io::Result<()> {
    if !ours.is_welcomed(socket) {
        return Ok(());
    }
    probe(socket)?;
    wire::read_within::<1>(socket, limit).map(drop)
}

/// The host's end may be reset with nothing of ours under way, and only a probe would tell.
fn probe(socket: &Socket) -> io::Result<()> {
    let Socket::Network(stream) = socket else { return Ok(()) };
    rankwise_platform::socket::keep_alive(stream, Duration::from_secs(1))
}

/// The host's side. It does no I/O.
pub(crate) struct Answering {
    challenge: Vec<u8>,
    heard: Vec<u8>,
}

/// What the host is to do next.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Next {
    /// Send these bytes, if any, and go on listening.
    Say(Vec<u8>),
    Admit(Identity),
    /// Send these bytes and hang up: the caller, who claims this rank, lacks the secret.
    Refuse(Vec<u8>, usize),
    /// Hang up: it speaks some other protocol.
    Ignore,
}

impl Answering {
    /// The most that [`wanted`](Self::wanted) gives.
    pub(crate) const MOST_WANTED: usize = GREETING;

    pub(crate) fn new(ours: &Credentials, nonce: Nonce) -> Self {
        let challenge = [&MAGIC[..], &ours.identity.version.to_le_bytes(), &nonce].concat();
        Self { challenge, heard: Vec::new() }
    }

    /// How many bytes may be read now. Those beyond are not the handshake's.
    pub(crate) fn wanted(&self) -> usize {
        match self.heard.len() {
            heard @ ..GREETING => GREETING - heard,
            heard @ ..PROVEN => PROVEN - heard,
            _ => 1,
        }
    }

    pub(crate) fn has_greeted(&self) -> bool {
        self.heard.len() >= GREETING
    }

    pub(crate) fn is_proven(&self) -> bool {
        self.heard.len() >= PROVEN
    }

    /// Takes from one to [`wanted`](Self::wanted) bytes.
    pub(crate) fn hear(&mut self, bytes: &[u8], ours: &Credentials) -> Next {
        self.heard.extend(bytes);
        let heard = &self.heard[..];
        if heard.iter().zip(MAGIC).any(|(heard, expected)| heard != expected) {
            return Next::Ignore;
        }
        let mac = |side| ours.mac(side, ours.identity.rank, &heard[..GREETING], &self.challenge);
        match heard.len() {
            GREETING => Next::Say(self.challenge.clone()),
            ..PROVEN => Next::Say(Vec::new()),
            PROVEN => match mac(b"call").verify_slice(&heard[GREETING..]) {
                Ok(()) => Next::Say(mac(b"host").finalize().into_bytes().to_vec()),
                Err(_) => Next::Refuse(vec![0; PROOF], word(heard, 2) as usize),
            },
            _ => {
                let [version, rank, size, errand] = [1, 2, 3, 4].map(|index| word(heard, index));
                Next::Admit(Identity { version, rank: rank as usize, size: size as usize, errand })
            }
        }
    }
}

/// Only the same user may be at the other end of a local socket.
pub(crate) fn check_user(socket: &Socket) -> io::Result<()> {
    match socket {
        Socket::Local(local) if !Process::behind(local)?.is_same_user() => {
            Err(refusal("it belongs to another user"))
        }
        _ => Ok(()),
    }
}

fn word(bytes: &[u8], index: usize) -> u64 {
    u64::from_le_bytes(bytes.as_chunks().0[index])
}

fn refusal(why: &str) -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, why)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn credentials(rank: usize, secret: &str) -> Credentials {
        let identity = Identity { version: WIRE_VERSION, rank, size: 4, errand: 0 };
        Credentials { identity, secret: Secret::new(secret) }
    }

    /// All that `caller` sends to the rank `host`, which has drawn `nonce`.
    fn speech(caller: &Credentials, host: usize, nonce: Nonce) -> Vec<u8> {
        let (greeting, challenge) =
            (caller.greeting([9; 16]), Answering::new(caller, nonce).challenge);
        let proof = caller.mac(b"call", host, &greeting, &challenge).finalize().into_bytes();
        [&greeting[..], &proof, &[1]].concat()
    }

    /// Whom rank 0 admits on hearing `speech`, at most `piece` bytes at a time.
    fn admitted(mut speech: &[u8], piece: usize) -> Option<Identity> {
        let host = credentials(0, "sesame");
        let mut answering = Answering::new(&host, [7; 16]);
        while !speech.is_empty() {
            let bytes = speech.split_off(..answering.wanted().min(piece).min(speech.len()))?;
            match answering.hear(bytes, &host) {
                Next::Say(_) => {}
                Next::Admit(caller) => return Some(caller),
                Next::Refuse(..) | Next::Ignore => return None,
            }
        }
        None
    }

    #[test]
    fn a_proof_is_good_for_one_secret_one_host_and_one_challenge() {
        let caller = credentials(3, "sesame");
        for piece in 1..=GREETING {
            assert_eq!(admitted(&speech(&caller, 0, [7; 16]), piece), Some(caller.identity));
        }
        assert_eq!(admitted(&speech(&credentials(3, "barley"), 0, [7; 16]), 48), None);
        assert_eq!(admitted(&speech(&caller, 1, [7; 16]), 48), None);
        assert_eq!(admitted(&speech(&caller, 0, [8; 16]), 48), None);
    }

    #[test]
    fn every_bit_of_the_greeting_and_the_proof_counts() {
        for bit in 0..8 * PROVEN {
            let mut speech = speech(&credentials(3, "sesame"), 0, [7; 16]);
            speech[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(admitted(&speech, 48), None, "bit {bit}");
        }
    }

    proptest! {
        #![proptest_config(crate::fuzzing::seeded())]

        #[test]
        fn noise_admits_no_one(
            honest in 0..GREETING,
            noise in vec(any::<u8>(), 0..200),
            piece in 1..50usize,
        ) {
            let speech = speech(&credentials(3, "sesame"), 0, [7; 16]);
            prop_assert_eq!(admitted(&[&speech[..honest], &noise].concat(), piece), None);
        }

        #[test]
        fn noise_is_not_taken_for_a_host(
            magic in 0..=MAGIC.len(),
            noise in vec(any::<u8>(), 0..100),
        ) {
            let (mut socket, _host) = crate::fuzzing::hearing(&[&MAGIC[..magic], &noise].concat());
            prop_assert!(call(&mut socket, &credentials(3, ""), 0, Duration::MAX).is_err());
        }
    }
}
