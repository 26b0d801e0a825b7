//! Both ends of a connection prove the job's secret before anything else is read.
//!
//! The caller sends a greeting with its rank and a nonce. The host answers with a nonce and its
//! proof, and the caller ends with its own. A proof is an HMAC of all that, of the prover's side,
//! and of the rank that was called, so it can't be replayed, reflected or taken to another rank.

use std::{fmt, io};

use hmac::{Hmac, Mac};
use rankwise_platform::{Process, Socket};
use sha2::Sha256;

use crate::wire;

/// Changes whenever ranks of two builds could not work together.
const PROTOCOL: [u8; 12] = *b"rankwise/1\r\n";

type Nonce = [u8; 16];
type Proof = [u8; 32];

/// What a job's ranks know and strangers don't. It never shows in `Debug` output.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Secret(Vec<u8>);

impl Secret {
    /// Any text or bytes will do. An empty secret keeps no one out.
    pub fn new(secret: impl Into<Vec<u8>>) -> Self {
        Self(secret.into())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn mac(&self, side: &[u8], ranks: [u64; 2], nonces: [Nonce; 2]) -> Hmac<Sha256> {
        let mac = Hmac::<Sha256>::new_from_slice(&self.0).expect("HMAC takes a key of any length");
        let ranks = ranks.map(u64::to_le_bytes);
        mac.chain_update(side)
            .chain_update(ranks.as_flattened())
            .chain_update(nonces.as_flattened())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

pub(crate) fn nonce() -> io::Result<Nonce> {
    let mut nonce = Nonce::default();
    getrandom::fill(&mut nonce).map_err(|cause| io::Error::other(cause.to_string()))?;
    Ok(nonce)
}

/// Introduces `rank` to `host`, whom it has dialled.
pub(crate) fn call(
    socket: &mut Socket,
    secret: &Secret,
    rank: usize,
    host: usize,
) -> io::Result<()> {
    check_user(socket)?;
    let (ranks, ours) = ([rank as u64, host as u64], nonce()?);
    wire::stream(socket).write_all(&[&PROTOCOL[..], &ranks[0].to_le_bytes(), &ours].concat())?;
    let nonces = [ours, read(socket)?];
    verify(secret.mac(b"host", ranks, nonces), read(socket)?)?;
    wire::stream(socket).write_all(&secret.mac(b"call", ranks, nonces).finalize().into_bytes())
}

/// Answers a caller as `rank`, and gives the caller's rank.
pub(crate) fn answer(socket: &mut Socket, secret: &Secret, rank: usize) -> io::Result<usize> {
    check_user(socket)?;
    if read(socket)? != PROTOCOL {
        return Err(refusal("it doesn't speak this version of the protocol"));
    }
    let ranks = [u64::from_le_bytes(read(socket)?), rank as u64];
    let nonces = [read(socket)?, nonce()?];
    let proof = secret.mac(b"host", ranks, nonces).finalize().into_bytes();
    wire::stream(socket).write_all(&[&nonces[1][..], &proof].concat())?;
    verify(secret.mac(b"call", ranks, nonces), read(socket)?)?;
    Ok(ranks[0] as usize)
}

fn check_user(socket: &Socket) -> io::Result<()> {
    match socket {
        Socket::Local(local) if !Process::behind(local)?.is_same_user() => {
            Err(refusal("it belongs to another user"))
        }
        _ => Ok(()),
    }
}

fn verify(expected: Hmac<Sha256>, proof: Proof) -> io::Result<()> {
    expected.verify_slice(&proof).map_err(|_| refusal("it has another secret, so another job"))
}

fn read<const N: usize>(socket: &mut Socket) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    wire::stream(socket).read_exact(&mut bytes).map_err(wire::plainly)?;
    Ok(bytes)
}

fn refusal(why: &str) -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, why)
}
