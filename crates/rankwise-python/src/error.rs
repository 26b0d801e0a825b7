//! The library's errors, as the exceptions of `rankwise._errors`.

use pyo3::prelude::*;
use rankwise::{Error, ErrorKind};

pub(crate) fn exception(class: &str, text: impl ToString, ranks: Vec<usize>) -> PyErr {
    Python::attach(|py| {
        let made = py
            .import("rankwise._errors")
            .and_then(|it| it.call_method1(class, (text.to_string(), ranks)));
        made.map_or_else(|failure| failure, PyErr::from_value)
    })
}

pub(crate) fn argument(problem: impl ToString) -> PyErr {
    exception("ArgumentError", problem, Vec::new())
}

pub(crate) fn convert(error: Error) -> PyErr {
    let class = match error.kind() {
        ErrorKind::Argument => "ArgumentError",
        ErrorKind::Start => "StartError",
        ErrorKind::RankLost => "RankLostError",
        ErrorKind::Mismatch => "MismatchError",
        ErrorKind::Stalled => "StalledError",
        ErrorKind::Aborted => "AbortedError",
        ErrorKind::Broken => "CommunicatorError",
        ErrorKind::Excluded => "ExcludedError",
        _ => "Error",
    };
    exception(class, &error, error.ranks())
}
