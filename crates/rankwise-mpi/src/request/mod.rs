//! Requests. A [`Task`] describes a call, and starting it gives [`Work`], which goes on by itself.

mod general;
mod wait;
mod work;

use std::ffi::c_int;
use std::sync::Arc;
use std::task::{Wake, Waker};

use parking_lot::RwLock;

pub(crate) use self::general::aside;
pub(crate) use self::work::{All, Completion, Watch, Work, underway};
use crate::abi::*;
use crate::comm::Comm;
use crate::error::{Error, Outcome};
use crate::export::Count;
use crate::handle::{Handle, Table, object};
use crate::pointer::Out;

/// A call whose arguments have been checked. It may be made any number of times.
pub(crate) trait Task: Send + Sync + 'static {
    fn comm(&self) -> &Arc<Comm>;
    fn run(&self) -> Outcome;
    fn start(self: Arc<Self>) -> Outcome<Box<dyn Work>>;

    /// Keeps a persistent collective from meeting others, since each rank may start them in its own
    /// order.
    fn isolate(&mut self) -> Outcome {
        Ok(())
    }
}

pub(crate) struct Request {
    comm: Option<Arc<Comm>>,
    /// A persistent request has one.
    task: Option<Arc<dyn Task>>,
    /// An active request has some. A waiter only reads it, so that another thread can cancel.
    work: RwLock<Option<Box<dyn Work>>>,
}

pub(crate) type RequestOut = Out<Handle<Request>>;

object!(Request, "request", REQUEST_NULL, ERR_REQUEST, "MPI_Request");

/// Those that were freed while active.
static ORPHANS: Table<Request> = Table::new();

pub(crate) fn forget_orphans() {
    ORPHANS.drain();
}

impl Request {
    pub(crate) fn of(comm: Option<Arc<Comm>>, work: Box<dyn Work>) -> Self {
        Self { comm, task: None, work: Some(work).into() }
    }

    pub(crate) fn started(task: impl Task, out: RequestOut) -> Outcome {
        out.checked()?.create(Self::of(Some(task.comm().clone()), Arc::new(task).start()?))
    }

    pub(crate) fn persistent(mut task: impl Task, out: RequestOut) -> Outcome {
        let (comm, out) = (Some(task.comm().clone()), out.checked()?);
        task.isolate()?;
        out.create(Self { comm, task: Some(Arc::new(task)), work: None.into() })
    }

    fn is_active(&self) -> bool {
        self.work.read().is_some()
    }

    fn is_over(&self) -> bool {
        self.work.read().as_ref().is_none_or(|work| work.is_over())
    }

    fn settle(&self) {
        self.work.read().iter().for_each(|work| work.settle());
    }

    /// How it has ended, once it is over. It stays active.
    fn completion(&self) -> Completion {
        self.blamed(self.work.write().as_mut().map_or(Completion::EMPTY, |work| work.completion()))
    }

    /// As [`completion`](Self::completion), but it becomes inactive.
    fn conclude(&self) -> Completion {
        let work = self.work.write().take();
        self.blamed(work.map_or(Completion::EMPTY, |work| work.release()))
    }

    fn blamed(&self, completion: Completion) -> Completion {
        Completion { outcome: completion.outcome.map_err(|it| self.own(it)), ..completion }
    }

    fn own(&self, error: Error) -> Error {
        error.on(self.comm.as_ref())
    }

    fn restart(&self) -> Outcome {
        let task = self.task.clone().filter(|_| !self.is_active());
        let task = task
            .ok_or_else(|| Error::new(ERR_REQUEST, "the request is active, or isn't persistent"))?;
        task.start().map(|work| *self.work.write() = Some(work))
    }
}

/// Concludes an orphan as soon as it is over, since its data may have to be unpacked.
struct Undertaker(usize);

impl Wake for Undertaker {
    fn wake(self: Arc<Self>) {
        let (number, waker) = (self.0, Waker::from(self));
        let is_over = |it: Arc<Request>| {
            it.work.read_recursive().iter().all(|it| it.watch()(&waker).is_break())
        };
        if ORPHANS.get(number).is_some_and(is_over) {
            ORPHANS.remove(number).map(|request| request.conclude());
        }
    }
}

export!(
    fn MPI_Start(request: RequestOut) -> Outcome {
        let request = request.get()?.get()?;
        request.restart().map_err(|error| request.own(error))
    }

    fn MPI_Startall(count: c_int, requests: RequestOut) -> Outcome {
        (0..count.count()?).try_for_each(|index| MPI_Start(requests.at(index)))
    }

    fn MPI_Cancel(request: RequestOut) -> Outcome {
        let request = request.get()?.get()?;
        let outcome = request.work.read_recursive().iter().try_for_each(|work| work.cancel());
        outcome.map_err(|error| request.own(error))
    }

    fn MPI_Request_free(out: RequestOut) -> Outcome {
        let request = out.freeable()?.into_owned();
        if !request.is_over() {
            Arc::new(Undertaker(ORPHANS.insert(|_| request))).wake();
        } else {
            request.conclude();
        }
        out.free()
    }
);
