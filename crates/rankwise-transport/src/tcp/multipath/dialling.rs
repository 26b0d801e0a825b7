//! When a link that is up dials further connections. No I/O happens here.

use std::time::Duration;

use rankwise_platform::host::clock::Instant;
use rankwise_platform::socket::Path;

/// The longest pause between two calls on a path that has never worked.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const MOST_ON_A_PATH: usize = 8;

pub(super) struct Dialling {
    paths: Vec<Known>,
    /// The pause between two calls on a path that has worked.
    pause: Duration,
    /// How long a path without a connection is left to the peer, so that not both ends dial it.
    deferral: Duration,
}

struct Known {
    path: Path,
    /// Whether it should have a connection, and not only have more if it has one.
    is_listed: bool,
    has_worked: bool,
    /// Set while it wants another connection.
    next_call: Option<Instant>,
    /// How many it had at the last look, and how often it has been called since that changed.
    connections: usize,
    calls: u32,
}

/// What a path has.
pub(super) struct Supply {
    pub(super) connections: usize,
    /// Whether none of them can fill it, for want of buffers.
    pub(super) lacks_buffers: bool,
}

impl Dialling {
    pub(super) fn new(paths: Vec<Path>, pause: Duration, goes_first: bool) -> Self {
        let paths = paths.into_iter().map(|path| Known::new(path, true)).collect();
        Self { paths, pause, deferral: if goes_first { Duration::ZERO } else { pause / 2 } }
    }

    /// The peer uses a connection on `path`.
    pub(super) fn note_working(&mut self, path: Path) {
        if self.paths.iter().all(|known| known.path != path) {
            self.paths.push(Known::new(path, false));
        }
        for known in &mut self.paths {
            known.has_worked |= known.path == path;
        }
    }

    /// Makes the calls that are due, and tells when the next is.
    pub(super) fn poll(
        &mut self,
        now: Instant,
        supply: impl Fn(Path) -> Supply,
        mut call: impl FnMut(Path),
    ) -> Option<Instant> {
        for known in &mut self.paths {
            let Supply { connections, lacks_buffers } = supply(known.path);
            let wants_another = match connections {
                0 => known.is_listed,
                _ => lacks_buffers && connections < MOST_ON_A_PATH,
            };
            if std::mem::replace(&mut known.connections, connections) != connections {
                known.next_call = None;
                known.calls = 0;
            }
            if !wants_another {
                known.next_call = None;
                continue;
            }
            let deferral = if connections == 0 { self.deferral } else { Duration::ZERO };
            if now >= *known.next_call.get_or_insert(now + deferral) {
                call(known.path);
                let doubled = (self.pause * (1 << known.calls.min(10))).min(LONGEST_PAUSE);
                let is_back_soon = known.has_worked && connections == 0;
                known.next_call = Some(now + if is_back_soon { self.pause } else { doubled });
                known.calls += 1;
            }
        }
        self.paths.iter().filter_map(|known| known.next_call).min()
    }
}

impl Known {
    fn new(path: Path, is_listed: bool) -> Self {
        Self { path, is_listed, has_worked: false, next_call: None, connections: 0, calls: 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAUSE: Duration = Duration::from_secs(2);

    fn path() -> Path {
        Path { local: [10, 0, 0, 1].into(), remote: [10, 0, 0, 2].into() }
    }

    /// The seconds, of the first hundred, at which it calls.
    fn calls(mut dialling: Dialling, connections: usize, lacks_buffers: bool) -> Vec<u64> {
        let start = Instant::now();
        let mut calls = Vec::new();
        for second in 0..100 {
            let now = start + Duration::from_secs(second);
            dialling.poll(now, |_| Supply { connections, lacks_buffers }, |_| calls.push(second));
        }
        calls
    }

    fn working(listed: Vec<Path>) -> Dialling {
        let mut dialling = Dialling::new(listed, PAUSE, true);
        dialling.note_working(path());
        dialling
    }

    #[test]
    fn a_path_that_never_worked_is_called_ever_more_rarely_and_one_that_did_steadily() {
        let new = |goes_first| Dialling::new(vec![path()], PAUSE, goes_first);
        assert_eq!(calls(new(true), 0, false), [0, 2, 6, 14, 30, 60, 90]);
        assert_eq!(calls(new(false), 0, false)[..2], [1, 3]);
        assert_eq!(calls(working(vec![path()]), 0, false).len(), 50);
        assert_eq!(calls(working(Vec::new()), 0, false), []);
    }

    #[test]
    fn a_path_gets_more_connections_only_while_buffers_limit_it() {
        assert_eq!(calls(working(Vec::new()), 1, false), []);
        assert_eq!(calls(working(Vec::new()), 1, true)[0], 0);
        assert_eq!(calls(working(Vec::new()), MOST_ON_A_PATH, true), []);
    }
}
