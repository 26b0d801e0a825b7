//! The further connections of one link. Either end may dial one, and all are kept.

use std::collections::VecDeque;
use std::task::Waker;

use rankwise_platform::Socket;
use rankwise_platform::socket::{self, Path};

/// So many may wait to be collected. Only a link that has failed lets them.
const MOST_WAITING: usize = 32;

#[derive(Default)]
pub(super) struct Stripes {
    dialling: Vec<Path>,
    waiting: VecDeque<Socket>,
    waker: Option<Waker>,
}

impl Stripes {
    /// Returns `false` if that path is being dialled already.
    pub(super) fn begin_dial(&mut self, path: Path) -> bool {
        let is_new = !self.dialling.contains(&path);
        self.dialling.extend(is_new.then_some(path));
        is_new
    }

    pub(super) fn end_dial(&mut self, path: Path) {
        self.dialling.retain(|&known| known != path);
    }

    /// Gives the waker that is to be woken.
    pub(super) fn add(&mut self, socket: Socket) -> Option<Waker> {
        if self.waiting.len() == MOST_WAITING
            && let Some(Socket::Network(oldest, _)) = self.waiting.pop_front()
        {
            socket::reset(oldest);
        }
        self.waiting.push_back(socket);
        self.waker.take()
    }

    /// Also gives the waker that `waker` replaces, which is the program's code and must be dropped
    /// under no lock.
    pub(super) fn poll(&mut self, waker: &Waker) -> (Option<Socket>, Option<Waker>) {
        let is_known = self.waker.as_ref().is_some_and(|known| known.will_wake(waker));
        let replaced = if is_known { None } else { self.waker.replace(waker.clone()) };
        (self.waiting.pop_front(), replaced)
    }
}
