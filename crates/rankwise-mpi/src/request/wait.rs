//! The wait, test and get-status families. Each looks at one, any, some or all of its requests.

use std::ffi::c_int;
use std::ops::ControlFlow::Continue;
use std::sync::Arc;
use std::thread;

use super::{Request, RequestOut};
use crate::abi::*;
use crate::error::Outcome;
use crate::export::Count;
use crate::handle::Handle;
use crate::pointer::Out;
use crate::status::Status;

#[derive(Clone, Copy, PartialEq)]
enum Manner {
    Wait,
    Test,
    /// As a test, but the requests stay as they are.
    Peek,
}

/// An active request, and its place in the program's array.
struct Entry {
    index: usize,
    request: Arc<Request>,
}

fn active(count: c_int, handles: RequestOut) -> Outcome<Vec<Entry>> {
    let mut entries = Vec::new();
    for index in 0..count.count()? {
        let request = handles.at(index).get()?.optional()?.filter(|it| it.is_active());
        entries.extend(request.map(|it| Entry { index, request: it.into_owned() }));
    }
    Ok(entries)
}

impl Request {
    fn report(&self, manner: Manner, handle: RequestOut, status: Out<Status>) -> Outcome {
        let outcome =
            if manner == Manner::Peek { self.completion() } else { self.conclude() }.report(status);
        if manner != Manner::Peek && self.task.is_none() {
            outcome.and(handle.free())
        } else {
            outcome
        }
    }
}

fn report_empty(status: Out<Status>) {
    status.report(Status::EMPTY);
    _ = status.error().set(SUCCESS);
}

/// A program that tests in a loop must leave the core to the thread that does the work.
fn not_yet(flag: Out<c_int>) -> Outcome {
    thread::yield_now();
    flag.set(0)
}

/// Up to `most` that are complete. A wait gives at least one.
fn complete(entries: &[Entry], manner: Manner, most: usize) -> Vec<&Entry> {
    loop {
        let found = Vec::from_iter(entries.iter().filter(|it| it.request.is_over()).take(most));
        match entries {
            _ if !found.is_empty() || manner != Manner::Wait => return found,
            [only] => only.request.settle(),
            several => wait_for_any(several),
        }
    }
}

fn wait_for_any(entries: &[Entry]) {
    let works = Vec::from_iter(entries.iter().map(|it| it.request.work.read_recursive()));
    let mut watches = Vec::from_iter(works.iter().flat_map(|it| it.iter()).map(|it| it.watch()));
    rankwise::park_until(|waker| {
        let soonest = |sleep, watch: &mut super::Watch| {
            Continue(watch(waker)?.into_iter().chain(sleep).min())
        };
        watches.iter_mut().try_fold(None, soonest)
    });
}

/// Reports each with the status at its place. If any has failed, all statuses get their errors.
fn report_each<'a>(
    entries: impl Iterator<Item = (usize, &'a Entry)>,
    manner: Manner,
    handles: RequestOut,
    statuses: Out<Status>,
) -> Outcome {
    let report = |(place, it): (usize, &Entry)| {
        (place, it.request.report(manner, handles.at(it.index), statuses.at(place)))
    };
    let outcomes = Vec::from_iter(entries.map(report));
    let Some(first) = outcomes.iter().find_map(|it| it.1.clone().err()) else { return Ok(()) };
    if statuses.is_null() {
        return Err(first);
    }
    for (place, outcome) in outcomes {
        let code =
            outcome.map_or_else(|it| crate::error_code::register("a request", &it), |()| SUCCESS);
        statuses.at(place).error().set(code)?;
    }
    Err(first.with_class(ERR_IN_STATUS))
}

fn one(manner: Manner, handle: RequestOut, flag: Out<c_int>, status: Out<Status>) -> Outcome {
    let Some(request) = handle.get()?.optional()?.filter(|it| it.is_active()) else {
        report_empty(status);
        return flag.set(1);
    };
    if manner == Manner::Wait {
        request.settle();
    } else if !request.is_over() {
        return not_yet(flag);
    }
    flag.set(1).and_then(|()| request.report(manner, handle, status))
}

fn any(
    manner: Manner,
    count: c_int,
    handles: RequestOut,
    index: Out<c_int>,
    flag: Out<c_int>,
    status: Out<Status>,
) -> Outcome {
    let entries = active(count, handles)?;
    index.set(UNDEFINED).and(flag.set(1))?;
    if entries.is_empty() {
        report_empty(status);
        return Ok(());
    }
    let Some(entry) = complete(&entries, manner, 1).pop() else { return not_yet(flag) };
    index.set(entry.index as c_int)?;
    entry.request.report(manner, handles.at(entry.index), status)
}

fn some(
    manner: Manner,
    count: c_int,
    handles: RequestOut,
    found: Out<c_int>,
    indices: Out<c_int>,
    statuses: Out<Status>,
) -> Outcome {
    let entries = active(count, handles)?;
    if entries.is_empty() {
        return found.set(UNDEFINED);
    }
    let complete = complete(&entries, manner, usize::MAX);
    if complete.is_empty() {
        return not_yet(found);
    }
    found
        .set(complete.len() as c_int)
        .and(indices.fill(complete.iter().map(|it| it.index as c_int)))?;
    report_each(complete.into_iter().enumerate(), manner, handles, statuses)
}

fn all(
    manner: Manner,
    count: c_int,
    handles: RequestOut,
    flag: Out<c_int>,
    statuses: Out<Status>,
) -> Outcome {
    let entries = active(count, handles)?;
    if manner == Manner::Wait {
        entries.iter().for_each(|it| it.request.settle());
    } else if !entries.iter().all(|it| it.request.is_over()) {
        return not_yet(flag);
    }
    flag.set(1)?;
    let is_idle = |index: &usize| entries.binary_search_by_key(index, |it| it.index).is_err();
    (0..count.count()?).filter(is_idle).for_each(|index| report_empty(statuses.at(index)));
    report_each(entries.iter().map(|it| (it.index, it)), manner, handles, statuses)
}

export!(
    fn MPI_Wait(request: RequestOut, status: Out<Status>) -> Outcome {
        Out::lend(0, |flag| one(Manner::Wait, request, flag, status))
    }

    fn MPI_Test(request: RequestOut, flag: Out<c_int>, status: Out<Status>) -> Outcome {
        one(Manner::Test, request, flag, status)
    }

    fn MPI_Request_get_status(
        request: Handle<Request>,
        flag: Out<c_int>,
        status: Out<Status>,
    ) -> Outcome {
        Out::lend(request, |request| one(Manner::Peek, request, flag, status))
    }

    fn MPI_Waitany(
        count: c_int,
        requests: RequestOut,
        index: Out<c_int>,
        status: Out<Status>,
    ) -> Outcome {
        Out::lend(0, |flag| any(Manner::Wait, count, requests, index, flag, status))
    }

    fn MPI_Testany(
        count: c_int,
        requests: RequestOut,
        index: Out<c_int>,
        flag: Out<c_int>,
        status: Out<Status>,
    ) -> Outcome {
        any(Manner::Test, count, requests, index, flag, status)
    }

    fn MPI_Request_get_status_any(
        count: c_int,
        requests: RequestOut,
        index: Out<c_int>,
        flag: Out<c_int>,
        status: Out<Status>,
    ) -> Outcome {
        any(Manner::Peek, count, requests, index, flag, status)
    }

    fn MPI_Waitsome(
        count: c_int,
        requests: RequestOut,
        found: Out<c_int>,
        indices: Out<c_int>,
        statuses: Out<Status>,
    ) -> Outcome {
        some(Manner::Wait, count, requests, found, indices, statuses)
    }

    fn MPI_Testsome(
        count: c_int,
        requests: RequestOut,
        found: Out<c_int>,
        indices: Out<c_int>,
        statuses: Out<Status>,
    ) -> Outcome {
        some(Manner::Test, count, requests, found, indices, statuses)
    }

    fn MPI_Request_get_status_some(
        count: c_int,
        requests: RequestOut,
        found: Out<c_int>,
        indices: Out<c_int>,
        statuses: Out<Status>,
    ) -> Outcome {
        some(Manner::Peek, count, requests, found, indices, statuses)
    }

    fn MPI_Waitall(count: c_int, requests: RequestOut, statuses: Out<Status>) -> Outcome {
        Out::lend(0, |flag| all(Manner::Wait, count, requests, flag, statuses))
    }

    fn MPI_Testall(
        count: c_int,
        requests: RequestOut,
        flag: Out<c_int>,
        statuses: Out<Status>,
    ) -> Outcome {
        all(Manner::Test, count, requests, flag, statuses)
    }

    fn MPI_Request_get_status_all(
        count: c_int,
        requests: RequestOut,
        flag: Out<c_int>,
        statuses: Out<Status>,
    ) -> Outcome {
        all(Manner::Peek, count, requests, flag, statuses)
    }
);
