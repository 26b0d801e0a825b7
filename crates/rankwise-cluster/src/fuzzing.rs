//! What the decoders' property tests share.

use std::io::Write;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed};
use rankwise_platform::Socket;

/// The same cases on every run. `PROPTEST_CASES` asks for more.
pub(crate) fn seeded() -> Config {
    let usual = Config::default();
    let cases = usual.cases.max(2000);
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..usual }
}

/// A socket on which `bytes` come and no more, and its other end.
pub(crate) fn hearing(bytes: &[u8]) -> (Socket, UnixStream) {
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    theirs.write_all(bytes).and_then(|()| theirs.shutdown(Shutdown::Write)).unwrap();
    (Socket::Local(ours), theirs)
}

/// `sound` with a few bytes changed, added or lost, which gets further into a decoder than noise.
pub(crate) fn damaged(sound: Vec<u8>) -> impl Strategy<Value = Vec<u8>> {
    let byte = prop_oneof![any::<u8>(), 0..4u8, Just(0xff), b'0'..=b'9'];
    vec((any::<Index>(), 0..2usize, vec(byte, 0..3)), 1..4).prop_map(move |edits| {
        let mut bytes = sound.clone();
        for (place, lost, added) in edits {
            let at = place.index(bytes.len());
            bytes.splice(at..at + lost, added);
        }
        bytes
    })
}
