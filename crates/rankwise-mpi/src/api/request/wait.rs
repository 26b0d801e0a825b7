//! The wait, test and get-status families. Each looks at one, any, some or all of its requests.

use std::ffi::c_int;

use rankwise::raw::Round;
use smallvec::SmallVec;

use crate::abi::*;
use crate::count::Count;
use crate::error::{Error, Outcome};
use crate::error_code;
use crate::pointer::Out;
use crate::request::{Request, RequestHandle, RequestOut, Slot};
use crate::status::{Completion, Status};
use crate::work::Work;

#[derive(Clone, Copy, PartialEq)]
enum Manner {
    Wait,
    Test,
    /// As a test, but the requests stay as they are.
    Peek,
}

/// The program's array, whose handles have been checked.
#[derive(Clone, Copy)]
struct Requests {
    handles: RequestOut,
    count: usize,
}

type Indices = SmallVec<[usize; 8]>;

impl Requests {
    #[inline(always)]
    fn new(count: c_int, handles: RequestOut) -> Outcome<Self> {
        let count = count.count()?;
        for index in 0..count {
            handles.at(index).get()?.optional()?;
        }
        Ok(Self { handles, count })
    }

    /// Those that aren't null, each with its index.
    #[inline(always)]
    fn slots(self) -> impl Iterator<Item = (usize, &'static Slot<Request>)> {
        let slot = move |index| self.handles.at(index).get().and_then(RequestHandle::optional);
        (0..self.count).filter_map(move |index| Some((index, slot(index).ok()??)))
    }

    /// Up to `most` that are over, or `None` if none is active. A wait gives at least one.
    fn find_over(self, manner: Manner, most: usize) -> Option<Indices> {
        if most == 1 {
            let found = self.select(most, Work::is_over)?;
            if !found.is_empty() {
                return Some(found);
            }
        }
        let mut round = Round::default();
        let found = self.select(most, |work| work.test(&mut round))?;
        if !found.is_empty() || manner != Manner::Wait {
            return Some(found);
        }
        drop(round);
        let requests = Vec::from_iter(self.slots().map(|it| it.1.value.read_recursive()));
        Work::wait_for_any(&Vec::from_iter(requests.iter().filter_map(|it| it.work.as_ref())));
        let found = self.select(most, Work::is_over)?;
        // From a user's operator none may be, and any one's outcome then says why.
        if found.is_empty() { self.select(1, |_| true) } else { Some(found) }
    }

    #[inline(always)]
    fn select(self, most: usize, mut passes: impl FnMut(&Work) -> bool) -> Option<Indices> {
        let mut found = None;
        for (index, slot) in self.slots() {
            let Some(work) = &slot.value.read_recursive().work else { continue };
            let found = found.get_or_insert_with(Indices::new);
            if passes(work) {
                found.push(index);
                if found.len() == most {
                    break;
                }
            }
        }
        found
    }

    /// Reports those at `indices`, with a status each. If any has failed, all get their errors.
    #[inline(always)]
    fn report_each(
        self,
        manner: Manner,
        indices: impl ExactSizeIterator<Item = usize>,
        statuses: Out<Status>,
    ) -> Outcome {
        let count = indices.len();
        let mut errors = Vec::new();
        for (place, index) in indices.enumerate() {
            if let Err(error) = report(manner, self.handles.at(index), statuses.at(place)) {
                errors.push((place, error));
            }
        }
        if errors.is_empty() { Ok(()) } else { Err(in_statuses(errors, statuses, count)) }
    }
}

#[cold]
fn in_statuses(mut errors: Vec<(usize, Error)>, statuses: Out<Status>, count: usize) -> Error {
    if statuses.is_null() {
        return errors.swap_remove(0).1;
    }
    for place in 0..count {
        _ = statuses.at(place).error().set(SUCCESS);
    }
    for (place, error) in &errors {
        _ = statuses.at(*place).error().set(error_code::register("a request", error));
    }
    errors.swap_remove(0).1.with_class(ERR_IN_STATUS)
}

/// Unless the manner is to wait for it, the request is over.
fn report(manner: Manner, handle: RequestOut, status: Out<Status>) -> Outcome {
    if handle.get()?.has_succeeded() {
        if manner != Manner::Peek {
            handle.set(RequestHandle::NULL)?;
        }
        return Completion::EMPTY.report(status);
    }
    let outcome = match (handle.get()?.optional()?, manner) {
        (None, _) => None,
        (Some(slot), Manner::Peek) => slot.peek(status),
        (Some(slot), Manner::Test) => slot.conclude(handle, status),
        (Some(slot), Manner::Wait) => {
            if let Some(work) = &slot.value.read_recursive().work {
                work.wait();
            }
            slot.conclude(handle, status)
        }
    };
    outcome.unwrap_or_else(|| report_empty(status))
}

fn report_empty(status: Out<Status>) -> Outcome {
    _ = status.error().set(SUCCESS);
    Completion::EMPTY.report(status)
}

#[inline(always)]
fn test(slot: &Slot<Request>, round: &mut Round) -> bool {
    slot.value.read_recursive().work.as_ref().is_none_or(|work| work.test(round))
}

fn one(manner: Manner, handle: RequestOut, flag: Out<c_int>, status: Out<Status>) -> Outcome {
    let is_over = handle.get()?.optional()?.is_none_or(|slot| test(slot, &mut Round::default()));
    flag.set(is_over.into())?;
    if is_over { report(manner, handle, status) } else { Ok(()) }
}

fn any(
    manner: Manner,
    count: c_int,
    handles: RequestOut,
    index: Out<c_int>,
    flag: Out<c_int>,
    status: Out<Status>,
) -> Outcome {
    let requests = Requests::new(count, handles)?;
    index.set(UNDEFINED).and(flag.set(1))?;
    let Some(found) = requests.find_over(manner, 1) else { return report_empty(status) };
    let Some(&first) = found.first() else { return flag.set(0) };
    index.set(first as c_int)?;
    report(manner, handles.at(first), status)
}

fn some(
    manner: Manner,
    count: c_int,
    handles: RequestOut,
    found: Out<c_int>,
    indices: Out<c_int>,
    statuses: Out<Status>,
) -> Outcome {
    let requests = Requests::new(count, handles)?;
    let Some(over) = requests.find_over(manner, usize::MAX) else { return found.set(UNDEFINED) };
    found.set(over.len() as c_int).and(indices.fill(over.iter().map(|&it| it as c_int)))?;
    requests.report_each(manner, over.into_iter(), statuses)
}

fn test_all(
    manner: Manner,
    count: c_int,
    handles: RequestOut,
    flag: Out<c_int>,
    statuses: Out<Status>,
) -> Outcome {
    let requests = Requests::new(count, handles)?;
    let mut round = Round::default();
    let open = requests.slots().filter(|it| !test(it.1, &mut round)).count();
    flag.set((open == 0).into())?;
    if open == 0 { requests.report_each(manner, 0..requests.count, statuses) } else { Ok(()) }
}

export!(
    fn MPI_Wait(request: RequestOut, status: Out<Status>) -> Outcome {
        report(Manner::Wait, request, status)
    }

    fn MPI_Test(request: RequestOut, flag: Out<c_int>, status: Out<Status>) -> Outcome {
        one(Manner::Test, request, flag, status)
    }

    fn MPI_Request_get_status(
        request: RequestHandle,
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
        let requests = Requests::new(count, requests)?;
        requests.report_each(Manner::Wait, 0..requests.count, statuses)
    }

    fn MPI_Testall(
        count: c_int,
        requests: RequestOut,
        flag: Out<c_int>,
        statuses: Out<Status>,
    ) -> Outcome {
        test_all(Manner::Test, count, requests, flag, statuses)
    }

    fn MPI_Request_get_status_all(
        count: c_int,
        requests: RequestOut,
        flag: Out<c_int>,
        statuses: Out<Status>,
    ) -> Outcome {
        test_all(Manner::Peek, count, requests, flag, statuses)
    }
);
