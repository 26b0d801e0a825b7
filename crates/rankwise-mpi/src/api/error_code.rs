//! The calls on error codes, classes and strings.

use std::ffi::c_int;

use crate::abi::*;
use crate::error::Outcome;
use crate::error_code::{add, class_of, remove, set_text, text_of};
use crate::pointer::{Out, Text};

export!(
    fn MPI_Error_class(code: c_int, class: Out<c_int>) -> Outcome {
        class.set(class_of(code)?)
    }

    fn MPI_Error_string(code: c_int, text: Out<u8>, len: Out<c_int>) -> Outcome {
        len.set(text.set_text(&text_of(code)?, MAX_ERROR_STRING)? as c_int)
    }

    fn MPI_Add_error_class(class: Out<c_int>) -> Outcome {
        add(None, class)
    }

    fn MPI_Add_error_code(class: c_int, code: Out<c_int>) -> Outcome {
        ensure!(class_of(class)? == class, ERR_ARG, "{class} is no error class");
        add(Some(class), code)
    }

    fn MPI_Add_error_string(code: c_int, text: Text) -> Outcome {
        set_text(code, Some(text.bytes()?))
    }

    fn MPI_Remove_error_class(class: c_int) -> Outcome {
        remove(class, true)
    }

    fn MPI_Remove_error_code(code: c_int) -> Outcome {
        remove(code, false)
    }

    fn MPI_Remove_error_string(code: c_int) -> Outcome {
        set_text(code, None)
    }
);
