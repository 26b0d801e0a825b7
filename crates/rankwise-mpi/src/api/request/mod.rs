//! The calls on requests.

mod wait;

use std::ffi::c_int;

use crate::count::Count;
use crate::error::Outcome;
use crate::request::{Request, RequestHandle, RequestOut};
use crate::work::general::{Cancel, Free, General, Query};

export!(
    fn MPI_Start(request: RequestOut) -> Outcome {
        request.get()?.start()
    }

    fn MPI_Startall(count: c_int, requests: RequestOut) -> Outcome {
        (0..count.count()?).try_for_each(|index| MPI_Start(requests.at(index)))
    }

    fn MPI_Cancel(request: RequestOut) -> Outcome {
        request.get()?.cancel()
    }

    fn MPI_Request_free(out: RequestOut) -> Outcome {
        out.get()?.free()?;
        out.set(RequestHandle::NULL)
    }

    fn MPI_Grequest_start(
        query: Option<Query>,
        free: Option<Free>,
        cancel: Option<Cancel>,
        state: usize,
        out: RequestOut,
    ) -> Outcome {
        Request::generalized(
            General { signal: Default::default(), query, free, cancel, state, is_fortran: false },
            out,
        )
    }

    fn MPI_Grequest_complete(request: RequestHandle) -> Outcome {
        request.complete()
    }
);
