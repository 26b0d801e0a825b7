//! Requests whose work is the program's own, or another thread's.

use std::ffi::c_int;
use std::ops::ControlFlow::{Break, Continue};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::Waker;
use std::thread;

use parking_lot::Mutex;

use super::{Completion, Request, RequestOut, Watch, Work};
use crate::abi::*;
use crate::error::{Error, Outcome};
use crate::handle::{Handle, Table};
use crate::status::Status;

type Query = unsafe extern "C" fn(usize, *mut Status) -> c_int;
type Free = unsafe extern "C" fn(usize) -> c_int;
type Cancel = unsafe extern "C" fn(usize, c_int) -> c_int;

/// By the handles of their requests, which may have been freed.
static UNFINISHED: Table<Signal> = Table::new();

/// The outcome, or who waits for it.
#[derive(Default)]
struct Signal(Mutex<(Option<Outcome>, Option<Waker>)>);

impl Signal {
    fn raise(&self, outcome: Outcome) {
        let (_, waker) = std::mem::replace(&mut *self.0.lock(), (Some(outcome), None));
        waker.into_iter().for_each(Waker::wake);
    }
}

#[derive(Default)]
struct General {
    signal: Arc<Signal>,
    query: Option<Query>,
    free: Option<Free>,
    cancel: Option<Cancel>,
    state: usize,
}

/// Does a chore on a thread of its own.
pub(crate) fn aside(chore: impl FnOnce() -> Outcome + Send + 'static) -> Outcome<Box<dyn Work>> {
    let work = General::default();
    let (signal, panicked) = (work.signal.clone(), |_| Err(Error::new(ERR_INTERN, "it panicked")));
    let run = move || signal.raise(catch_unwind(AssertUnwindSafe(chore)).unwrap_or_else(panicked));
    let started = thread::Builder::new().name("rankwise mpi".into()).spawn(run);
    started.map_err(|why| Error::new(ERR_OTHER, format!("no thread could be started: {why}")))?;
    Ok(Box::new(work))
}

impl Work for General {
    fn is_over(&self) -> bool {
        self.signal.0.lock().0.is_some()
    }

    fn watch(&self) -> Watch<'_> {
        Box::new(|waker| {
            let (None, waiter) = &mut *self.signal.0.lock() else { return Break(()) };
            *waiter = Some(waker.clone());
            Continue(None)
        })
    }

    fn completion(&mut self) -> Completion {
        let (mut status, own) = (Status::EMPTY, self.signal.0.lock().0.clone().unwrap_or(Ok(())));
        // SAFETY: the program has given it for this.
        let code = self.query.map_or(SUCCESS, |query| unsafe { query(self.state, &mut status) });
        Completion { status, ..own.and(Error::of_callback(code)).into() }
    }

    fn cancel(&self) -> Outcome {
        let is_over = self.is_over().into();
        // SAFETY: the program has given it for this.
        Error::of_callback(self.cancel.map_or(SUCCESS, |it| unsafe { it(self.state, is_over) }))
    }

    fn release(mut self: Box<Self>) -> Completion {
        let completion = self.completion();
        // SAFETY: the program has given it for this.
        let code = self.free.map_or(SUCCESS, |free| unsafe { free(self.state) });
        Completion { outcome: completion.outcome.and(Error::of_callback(code)), ..completion }
    }
}

export!(
    fn MPI_Grequest_start(
        query: Option<Query>,
        free: Option<Free>,
        cancel: Option<Cancel>,
        state: usize,
        out: RequestOut,
    ) -> Outcome {
        let signal = Arc::<Signal>::default();
        out.create(Request::of(
            None,
            Box::new(General { signal: signal.clone(), query, free, cancel, state }),
        ))?;
        out.get().map(|handle| UNFINISHED.put(handle.0, signal))
    }

    fn MPI_Grequest_complete(request: Handle<Request>) -> Outcome {
        let refusal = || Error::new(ERR_REQUEST, "it is no unfinished generalized request");
        UNFINISHED.remove(request.0).map(|signal| signal.raise(Ok(()))).ok_or_else(refusal)
    }
);
