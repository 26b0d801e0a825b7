//! The library's errors, as the exceptions of `rankwise._errors`.

use pyo3::prelude::*;
use rankwise::{CallError, Error, Fault, TransportError};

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
    let (class, ranks) = match &error {
        Error::Broken { fault, .. } => {
            let class = match **fault {
                Fault::Lost { .. } => "RankLostError",
                Fault::Mismatch { .. } => "MismatchError",
                Fault::Absent { .. } | Fault::Stalled { .. } => "StalledError",
                Fault::Aborted { .. } => "AbortedError",
                _ => "CommunicatorError",
            };
            (class, fault.ranks())
        }
        Error::Call { cause, .. }
        | Error::Message { cause, .. }
        | Error::Subgroup { cause, .. } => match *cause {
            CallError::Argument { .. } | CallError::TooLong { .. } | CallError::NoTemplate(_) => {
                ("ArgumentError", Vec::new())
            }
            CallError::Transport(TransportError::Lost { peer, .. }) => {
                ("RankLostError", vec![peer])
            }
            _ => ("Error", Vec::new()),
        },
        Error::Start { cause, .. } => ("StartError", cause.ranks()),
        Error::Setting { .. } | Error::Launcher { .. } => ("StartError", Vec::new()),
        Error::Excluded { .. } => ("ExcludedError", Vec::new()),
        _ => ("Error", Vec::new()),
    };
    exception(class, error, ranks)
}
