//! An error on its way to a handler.

use std::ffi::c_int;
use std::sync::Arc;

use rankwise::{CallError, Fault};

use crate::abi::*;
use crate::errhandler::Errhandler;

pub(crate) type Outcome<T = ()> = Result<T, Error>;

/// Returns an error of a class unless a condition holds.
macro_rules! ensure {
    ($condition:expr, $class:expr, $($text:tt)+) => {
        if !$condition {
            return Err($crate::error::Error::new($class, format!($($text)+)));
        }
    };
}

#[derive(Clone)]
pub(crate) struct Error(pub(crate) Box<Details>);

#[derive(Clone)]
pub(crate) struct Details {
    /// A class, or without a text the code that a callback has returned.
    pub(crate) code: c_int,
    pub(crate) text: Option<String>,
    /// Who gets it, if the call's arguments don't say.
    pub(crate) recipient: Option<Recipient>,
}

/// An object's handle, which may have been freed, and its error handler.
#[derive(Clone)]
pub(crate) struct Recipient {
    pub(crate) owner: usize,
    pub(crate) handler: Arc<Errhandler>,
}

impl Error {
    #[cold]
    pub(crate) fn new(class: c_int, text: impl ToString) -> Self {
        Self(Box::new(Details { code: class, text: Some(text.to_string()), recipient: None }))
    }

    pub(crate) fn of_callback(code: c_int) -> Outcome {
        let failure = || Self(Box::new(Details { code, text: None, recipient: None }));
        if code == SUCCESS { Ok(()) } else { Err(failure()) }
    }

    #[cold]
    pub(crate) fn to(mut self, recipient: Recipient) -> Self {
        self.0.recipient = Some(recipient);
        self
    }

    pub(crate) fn with_class(mut self, class: c_int) -> Self {
        self.0.text.get_or_insert_default();
        self.0.code = class;
        self
    }
}

impl From<rankwise::Error> for Error {
    #[cold]
    fn from(error: rankwise::Error) -> Self {
        use rankwise::Error::{Call, Message};
        let class = match (error.fault(), &error) {
            (Some(Fault::Mismatch { .. }), _) => ERR_NOT_SAME,
            (Some(Fault::Lost { .. } | Fault::Aborted { .. }), _) => ERR_PROC_ABORTED,
            (_, Message { cause: CallError::TooLong { .. }, .. }) => ERR_TRUNCATE,
            // All else that it could refuse has been checked here.
            (_, Call { cause: CallError::Argument { .. }, .. }) => ERR_COUNT,
            _ => ERR_OTHER,
        };
        Self::new(class, error)
    }
}
