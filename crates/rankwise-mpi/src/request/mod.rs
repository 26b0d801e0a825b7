//! Requests. A [`Task`] describes a call, and starting it gives [`Work`], which goes on by itself.

mod slots;

use std::sync::{Arc, LazyLock};

use rankwise::raw::Round;

pub(crate) use self::slots::Slot;
use self::slots::Slots;
use crate::abi::*;
use crate::comm::Comm;
use crate::error::{Error, Outcome};
use crate::handle::{Held, NUMBERS, Number, Table, unknown};
use crate::pointer::Out;
use crate::status::Status;
use crate::work::Work;
use crate::work::general::{General, Listener, Signal};

/// A call whose arguments have been checked. It may be made any number of times.
pub(crate) trait Task: Send + Sync + 'static {
    fn comm(&self) -> &Held<Comm>;
    fn run(&self) -> Outcome;
    fn start(&self) -> Outcome<Work>;

    /// Keeps a persistent collective from meeting others, since each rank may start them in its own
    /// order.
    fn isolate(&mut self) -> Outcome {
        Ok(())
    }
}

#[derive(Default)]
pub(crate) struct Request {
    /// An active request has some.
    pub(crate) work: Option<Work>,
    /// A persistent request has one.
    task: Option<Box<dyn Task>>,
    comm: Option<Held<Comm>>,
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct RequestHandle(Word);

pub(crate) type RequestOut = Out<RequestHandle>;

/// A waiter only reads its request, so that another thread can cancel.
static REQUESTS: Slots<Request> = Slots::new();
/// What [`RequestHandle::SUCCEEDED`] names. Nothing empties it.
static SUCCESS_SLOT: LazyLock<Slot<Request>> =
    LazyLock::new(|| Slot::apart(Request { work: Some(Work::NONE), task: None, comm: None }));
/// Those that were freed while active.
static ORPHANS: Table<Orphan> = Table::new();
/// By the handles of generalized requests, which may have been freed.
static UNFINISHED: Table<Signal> = Table::new();

impl RequestHandle {
    pub(crate) const NULL: Self = Self(REQUEST_NULL as Word);
    /// Stands for each call that has succeeded by the time that it is started, and has no status to
    /// give. A slot would cost as much as a small call.
    pub(crate) const SUCCEEDED: Self = Self(NUMBERS.start as Word - 1);

    #[inline(always)]
    fn of(request: Request) -> Outcome<Self> {
        REQUESTS.insert(request).map(|number| Self(Word::of(number)))
    }

    #[inline(always)]
    pub(crate) fn has_succeeded(self) -> bool {
        self.0 == Self::SUCCEEDED.0
    }

    #[inline(always)]
    fn get(self) -> Outcome<&'static Slot<Request>> {
        if self.has_succeeded() {
            return Ok(&SUCCESS_SLOT);
        }
        let number = self.0.widen();
        REQUESTS.get(number).ok_or_else(|| unknown("request", ERR_REQUEST, number, REQUEST_NULL))
    }

    #[inline(always)]
    pub(crate) fn optional(self) -> Outcome<Option<&'static Slot<Request>>> {
        if self.0 == Self::NULL.0 { Ok(None) } else { self.get().map(Some) }
    }

    #[inline]
    pub(crate) fn start(self) -> Outcome {
        let request = &mut *self.get()?.value.write();
        request.restart().map_err(|error| error.on(request.comm.as_deref()))
    }

    pub(crate) fn cancel(self) -> Outcome {
        let request = self.get()?.value.read_recursive();
        let outcome = request.work.as_ref().map_or(Ok(()), Work::cancel);
        outcome.map_err(|error| error.on(request.comm.as_deref()))
    }

    /// Ends the handle. Any work goes on.
    pub(crate) fn free(self) -> Outcome {
        if self.has_succeeded() {
            return Ok(());
        }
        let request = REQUESTS.remove_if(self.get()?, |it| (std::mem::take(it), true));
        if let Some(work) = request.work {
            Orphan { work, _comm: request.comm }.adopt();
        }
        Ok(())
    }

    /// Says that a generalized request is over.
    pub(crate) fn complete(self) -> Outcome {
        let refusal = || Error::new(ERR_REQUEST, "it is no unfinished generalized request");
        UNFINISHED.remove(self.0.widen()).map(|signal| signal.raise()).ok_or_else(refusal)
    }
}

/// Gives the freed receives what has come for them, and ends all requests.
pub(crate) fn end_all() {
    for orphan in ORPHANS.drain() {
        orphan.work.test(&mut Round::default());
    }
    REQUESTS.drain();
}

impl Request {
    /// Hands the program a request for `work`. Check `out` before starting that.
    #[inline(always)]
    pub(crate) fn give(comm: Option<Held<Comm>>, work: Work, out: RequestOut) -> Outcome {
        if work.is_plain_success() {
            return out.set(RequestHandle::SUCCEEDED);
        }
        out.set(RequestHandle::of(Self { work: Some(work), task: None, comm })?)
    }

    #[inline(always)]
    pub(crate) fn started(task: impl Task, out: RequestOut) -> Outcome {
        let out = out.checked()?;
        let work = task.start()?;
        Self::give(Some(task.comm().clone()), work, out)
    }

    pub(crate) fn persistent(mut task: impl Task, out: RequestOut) -> Outcome {
        let out = out.checked()?;
        let comm = Some(task.comm().clone());
        task.isolate()?;
        let request = Self { work: None, task: Some(Box::new(task)), comm };
        out.set(RequestHandle::of(request)?)
    }

    pub(crate) fn generalized(general: General, out: RequestOut) -> Outcome {
        let signal = general.signal.clone();
        Self::give(None, Work::General(general.into()), out.checked()?)?;
        out.get().map(|handle| UNFINISHED.put(handle.0.widen(), signal))
    }

    fn restart(&mut self) -> Outcome {
        let task = self.task.as_ref().filter(|_| self.work.is_none());
        let task = task
            .ok_or_else(|| Error::new(ERR_REQUEST, "the request is active, or isn't persistent"))?;
        self.work = Some(task.start()?);
        Ok(())
    }
}

impl Slot<Request> {
    /// Reports how it has ended, if it is active and once it is over. It stays active.
    pub(crate) fn peek(&self, status: Out<Status>) -> Option<Outcome> {
        let request = &mut *self.value.write();
        Some(request.work.as_mut()?.completion().on(request.comm.as_deref()).report(status))
    }

    /// The same, but it becomes inactive, and loses its handle unless it is persistent.
    #[inline(always)]
    pub(crate) fn conclude(&self, handle: RequestOut, status: Out<Status>) -> Option<Outcome> {
        // All is done in place, since moving a request costs as much as the rest.
        REQUESTS.remove_if(self, |request| {
            let completion = request.work.as_mut().map(Work::finish);
            let outcome = completion.map(|it| it.on(request.comm.as_deref()).report(status));
            request.work = None;
            let is_ended = request.task.is_none();
            if is_ended {
                request.comm = None;
                _ = handle.set(RequestHandle::NULL);
            }
            (outcome, is_ended)
        })
    }
}

/// It is dropped as soon as it is over, since its data may have to be unpacked.
struct Orphan {
    work: Work,
    _comm: Option<Held<Comm>>,
}

impl Orphan {
    fn adopt(self) {
        if self.work.is_over() {
            return;
        }
        let orphan = Arc::new(self);
        let number = ORPHANS.insert(|_| orphan.clone());
        let listener: Listener = Arc::new(move || {
            if ORPHANS.get(number).is_some_and(|orphan| orphan.work.is_over()) {
                ORPHANS.remove(number);
            }
        });
        orphan.work.on_completion(&listener);
    }
}

impl Drop for Orphan {
    fn drop(&mut self) {
        // No one would hear of an error, and finding its cause would hold up the progress thread.
        if self.work.is_over() && !self.work.has_failed() {
            self.work.finish();
        }
    }
}
