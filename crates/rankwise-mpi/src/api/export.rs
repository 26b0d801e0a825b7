//! The boundary with C: the symbols of a function, and the way out for errors and panics.

use std::any::Any;
use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::errhandler::recipient;
use crate::abi::{ERR_INTERN, SUCCESS};
use crate::comm::Comm;
use crate::error::{Error, Outcome, Recipient};
use crate::file::File;
use crate::handle::Handle;
use crate::raise::raise;
use crate::session::Session;
use crate::window::Win;

/// Exports each function under its name and its `PMPI_` name.
///
/// One with a type parameter is exported for `int`, and with `_c` for `MPI_Count`. One that is
/// marked as a `collective` or a `send` returns a [`Task`](crate::request::Task), and is exported
/// as blocking, under the given name as non-blocking, and with `_init` as persistent. The
/// first two first try the short cut, if one is named. An `alias` is a deprecated name for
/// the widest form. What is `immediate` has ended when it returns, also under its other name, which
/// gives a request.
macro_rules! export {
    ($(
        $(#[doc = $doc:literal])* $(#[form($kind:ident, $nonblocking:ident $(, $direct:path)?)])?
        fn $name:ident $(<$count:ident>)? ($($arg:ident: $type:ty),* $(,)?) -> $result:ty $body:block
    )*) => {$(
        $(#[doc = $doc])*
        #[allow(non_snake_case, clippy::too_many_arguments, clippy::extra_unused_type_parameters)]
        #[inline(always)]
        pub(crate) fn $name $(<$count: $crate::count::Count>)? ($($arg: $type),*) -> $result $body

        forms!([$($kind $nonblocking $($direct)?)?] $name [$($count)?] [$($arg: $type),*]);
    )*};
}

macro_rules! forms {
    ([] $name:ident $count:tt $args:tt) => {
        widths!($count [$name ""] $name $args [] |outcome| outcome);
    };
    ([alias $old:ident] $name:ident [$($count:ident)?] $args:tt) => {
        forms!([] $name [$($count)?] $args);
        const _: () = {
            $(type $count = i64;)?
            guarded!(stringify!($old), [$name $(::<$count>)?] $args [] |outcome| outcome);
        };
    };
    ([immediate $starting:ident] $name:ident $count:tt $args:tt) => {
        forms!([] $name $count $args);
        widths!($count [$starting ""] $name $args [out: $crate::request::RequestOut]
            |outcome| outcome.and_then(|()| out.set($crate::request::RequestHandle::SUCCEEDED)));
    };
    ([$kind:ident $nonblocking:ident $($direct:path)?] $name:ident $count:tt $args:tt) => {
        const _: () = {
            use $crate::request::{Request, RequestOut, Task};
            forms!(@calls [$($direct)?] $name $nonblocking $count $args);
            forms!(@$kind $name $count $args);
        };
    };
    (@calls [] $name:ident $nonblocking:ident $count:tt $args:tt) => {
        widths!($count [$name ""] $name $args [] |task| task?.run());
        widths!($count [$nonblocking ""] $name $args [out: RequestOut]
            |task| Request::started(task?, out));
    };
    (
        @calls [$direct:path] $name:ident $nonblocking:ident [$($count:ident)?]
        [$($arg:ident: $type:ty),*]
    ) => {
        #[inline(never)]
        #[allow(clippy::too_many_arguments)]
        fn planned $(<$count: $crate::count::Count>)? (
            $($arg: $type,)* out: Option<RequestOut>
        ) -> $crate::error::Outcome {
            let task = $name $(::<$count>)? ($($arg),*)?;
            match out {
                Some(out) => Request::started(task, out),
                None => task.run(),
            }
        }

        #[inline(always)]
        fn blocking $(<$count: $crate::count::Count>)? ($($arg: $type),*) -> $crate::error::Outcome {
            $direct($($arg,)* None).unwrap_or_else(|| planned $(::<$count>)? ($($arg,)* None))
        }

        #[inline(always)]
        #[allow(clippy::too_many_arguments)]
        fn starting $(<$count: $crate::count::Count>)? (
            $($arg: $type,)* out: RequestOut
        ) -> $crate::error::Outcome {
            $direct($($arg,)* Some(out))
                .unwrap_or_else(|| planned $(::<$count>)? ($($arg,)* Some(out)))
        }

        widths!([$($count)?] [$name ""] blocking [$($arg: $type),*] [] |outcome| outcome);
        widths!([$($count)?] [$nonblocking ""] starting [$($arg: $type,)* out: RequestOut] []
            |outcome| outcome);
    };
    (@send $name:ident $count:tt $args:tt) => {
        widths!($count [$name "_init"] $name $args [out: RequestOut]
            |task| Request::persistent(task?, out));
    };
    (@collective $name:ident $count:tt $args:tt) => {
        widths!($count [$name "_init"] $name $args
            [info: $crate::handle::Handle<$crate::info::Info>, out: RequestOut]
            |task| info.optional().and_then(|_| Request::persistent(task?, out)));
    };
}

macro_rules! widths {
    ([] [$symbol:ident $form:literal] $name:ident $($rest:tt)*) => {
        guarded!(concat!(stringify!($symbol), $form), [$name] $($rest)*);
    };
    ([$count:ident] [$symbol:ident $form:literal] $name:ident $($rest:tt)*) => {
        const _: () = {
            type $count = std::ffi::c_int;
            guarded!(concat!(stringify!($symbol), $form), [$name::<$count>] $($rest)*);
        };
        const _: () = {
            type $count = i64;
            guarded!(concat!(stringify!($symbol), $form, "_c"), [$name::<$count>] $($rest)*);
        };
    };
}

macro_rules! guarded {
    (
        $symbol:expr, [$function:expr] [$($arg:ident: $type:ty),*] [$($more:ident: $more_type:ty),*]
        |$result:ident| $sequel:expr
    ) => {
        symbols!($symbol, ($($arg: $type,)* $($more: $more_type,)*) -> std::ffi::c_int {
            let call = move || {
                let $result = $function($($arg),*);
                $sequel
            };
            let recipient = move || $crate::api::export::recipient_among(&[$(&$arg),*]);
            $crate::api::export::guard($symbol, call, recipient)
        });
    };
}

/// A function and its profiling twin. Neither calls the other's symbol, which a tool may replace.
macro_rules! symbols {
    ($symbol:expr, ($($arg:ident: $type:ty),* $(,)?) -> $result:ty $body:block) => {
        const _: () = {
            #[inline(never)]
            extern "C" fn both($($arg: $type),*) -> $result $body

            #[unsafe(export_name = $symbol)]
            extern "C" fn plain($($arg: $type),*) -> $result {
                both($($arg),*)
            }

            #[unsafe(export_name = concat!("P", $symbol))]
            extern "C" fn profiled($($arg: $type),*) -> $result {
                both($($arg),*)
            }
        };
    };
}

/// Makes a call, and takes its error or panic to an error handler.
#[inline(always)]
pub(crate) fn guard(
    name: &str,
    call: impl FnOnce() -> Outcome,
    recipient: impl FnOnce() -> Option<Recipient>,
) -> c_int {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(())) => SUCCESS,
        Ok(Err(error)) => raise(name, error, recipient()),
        Err(_) => raise(name, Error::new(ERR_INTERN, "it panicked"), recipient()),
    }
}

/// The first of a call's arguments that has an error handler.
#[cold]
pub(crate) fn recipient_among(arguments: &[&dyn Any]) -> Option<Recipient> {
    let of = |argument: &&dyn Any| {
        if let Some(&file) = argument.downcast_ref::<Handle<File>>() {
            return Some(recipient(file).or_else(|_| recipient(Handle::<File>::null())));
        }
        let comm = argument.downcast_ref::<Handle<Comm>>().map(|&it| recipient(it));
        let win = || argument.downcast_ref::<Handle<Win>>().map(|&it| recipient(it));
        let session = || argument.downcast_ref::<Handle<Session>>().map(|&it| recipient(it));
        comm.or_else(win).or_else(session)
    };
    arguments.iter().find_map(of)?.ok()
}
