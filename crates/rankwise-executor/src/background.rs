//! A thread that runs a chore whenever it is woken, and sleeps otherwise.

use std::process;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use parking_lot::{Condvar, Mutex};

use crate::Result;

/// The thread starts on the first wake. Dropping this waits for the chore that is due.
pub(crate) struct Background {
    name: &'static str,
    shared: Arc<Shared>,
    process: u32,
}

struct Shared {
    state: Mutex<State>,
    changed: Condvar,
    chore: Box<dyn Fn() + Send + Sync>,
}

#[derive(Default)]
struct State {
    thread: Option<JoinHandle<()>>,
    due: bool,
    ending: bool,
}

impl Background {
    pub(crate) fn new(name: &'static str, chore: impl Fn() + Send + Sync + 'static) -> Self {
        let shared =
            Shared { state: Mutex::default(), changed: Condvar::new(), chore: Box::new(chore) };
        Self { name, shared: Arc::new(shared), process: process::id() }
    }

    /// Has the chore run once more, from its start.
    pub(crate) fn wake(&self) -> Result<()> {
        let mut state = self.shared.state.lock();
        state.due = true;
        if state.thread.is_none() {
            let shared = self.shared.clone();
            state.thread = Some(spawn(self.name, move || shared.serve())?);
        }
        self.shared.changed.notify_one();
        Ok(())
    }

    /// Whether this process is a forked child, which lacks the thread.
    pub(crate) fn is_inherited(&self) -> bool {
        self.process != process::id()
    }
}

pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    thread::Builder::new().name(name.into()).spawn(work).map_err(|cause| {
        rankwise_transport::Error::System { action: "start a thread", cause: cause.into() }.into()
    })
}

impl Shared {
    fn serve(&self) {
        let mut state = self.state.lock();
        while state.due || !state.ending {
            if std::mem::take(&mut state.due) {
                // The chore has dealt with its own failure, and the panic has been printed.
                let chore = std::panic::AssertUnwindSafe(&self.chore);
                parking_lot::MutexGuard::unlocked(&mut state, || {
                    _ = std::panic::catch_unwind(chore)
                });
            } else {
                self.changed.wait(&mut state);
            }
        }
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        if self.is_inherited() {
            return std::mem::forget(self.shared.clone());
        }
        let mut state = self.shared.state.lock();
        state.ending = true;
        let thread = state.thread.take();
        drop(state);
        self.shared.changed.notify_one();
        // A chore may drop the last handle of what owns this.
        thread.filter(|it| it.thread().id() != thread::current().id()).map(JoinHandle::join);
    }
}
