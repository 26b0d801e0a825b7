//! The tools interface, which has no variables, categories or events. Its errors reach no handler.

use std::ffi::c_int;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::abi::*;
use crate::error::Outcome;
use crate::pointer::Out;

/// `MPI_T_PVAR_ALL_HANDLES`, of which there are none.
pub(super) const ALL_HANDLES: usize = 1;
/// All sessions of variables are empty, and so are one.
const SESSION: usize = 2;

/// The calls of `MPI_T_init_thread`, less those of `MPI_T_finalize`.
static USERS: AtomicUsize = AtomicUsize::new(0);

fn if_started(answer: impl FnOnce() -> c_int) -> c_int {
    if USERS.load(Relaxed) == 0 { T_ERR_NOT_INITIALIZED } else { answer() }
}

fn code(outcome: Outcome) -> c_int {
    outcome.map_or(T_ERR_INVALID, |()| SUCCESS)
}

fn on_all(session: usize, handle: usize) -> c_int {
    match (session, handle) {
        (SESSION, ALL_HANDLES) => SUCCESS,
        (SESSION, _) => T_ERR_INVALID_HANDLE,
        _ => T_ERR_INVALID_SESSION,
    }
}

symbols!("MPI_T_init_thread", (level: c_int, provided: Out<c_int>) -> c_int {
    code(provided.set(level).map(|()| _ = USERS.fetch_add(1, Relaxed)))
});

symbols!("MPI_T_finalize", () -> c_int {
    let counted = USERS.fetch_update(Relaxed, Relaxed, |users| users.checked_sub(1));
    counted.map_or(T_ERR_NOT_INITIALIZED, |_| SUCCESS)
});

/// Gives each of some functions the same parameters and the same answer.
macro_rules! answers {
    ($($parameters:tt => $answer:expr, $($name:ident)*;)*) => {$($(
        symbols!(concat!("MPI_T_", stringify!($name)), $parameters -> c_int {
            if_started(|| $answer)
        });
    )*)*};
}

answers! {
    (count: Out<c_int>) => code(count.set(0)),
        category_changed category_get_num cvar_get_num event_get_num pvar_get_num source_get_num;
    (out: Out<usize>) => code(out.set(SESSION)), pvar_session_create;
    (out: Out<usize>) => match out.get() {
        Ok(SESSION) => code(out.set(0)),
        _ => T_ERR_INVALID_SESSION,
    }, pvar_session_free;
    (session: usize, handle: usize) => on_all(session, handle), pvar_reset pvar_start pvar_stop;
    () => T_ERR_INVALID_NAME, category_get_index cvar_get_index event_get_index pvar_get_index;
    () => T_ERR_INVALID_INDEX,
        category_get_categories category_get_cvars category_get_events category_get_info
        category_get_num_events category_get_pvars cvar_get_info cvar_handle_alloc event_get_info
        event_handle_alloc pvar_get_info pvar_handle_alloc source_get_info source_get_timestamp;
    () => T_ERR_INVALID_HANDLE,
        cvar_handle_free cvar_read cvar_write enum_get_info enum_get_item event_callback_get_info
        event_callback_set_info event_copy event_get_source event_get_timestamp event_handle_free
        event_handle_get_info event_handle_set_info event_read event_register_callback
        event_set_dropped_handler pvar_handle_free pvar_read pvar_readreset pvar_write;
}
