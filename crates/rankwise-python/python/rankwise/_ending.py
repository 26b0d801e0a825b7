"""Closes what is open when Python ends, so that a rank that ends well isn't taken for dead."""

import atexit
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
import traceback
import weakref
from types import FrameType
from typing import NoReturn, Protocol, TypeVar


class Open(Protocol):
    def interrupt(self, reason: str, /) -> None:
        """Aborts it."""

    def release(self) -> None:
        """Closes it without a word."""


Core = TypeVar("Core", bound=Open)

_open: weakref.WeakSet[Open] = weakref.WeakSet()
# In a worker of `multiprocessing`, the frame that runs its target and works out its exit code.
_worker: FrameType | None = None
# What the parent was handling or had last reported at the fork, which is no failure of this one's.
_inherited: list[BaseException | None] = []


def close_at_exit(core: Core) -> Core:
    _open.add(core)
    if not _inherited and multiprocessing.parent_process() is not None:
        # This module may have been imported after the fork. A program that is still making
        # communicators has not failed.
        _note_inherited()
    _watch_worker()
    return core


def reason_for(exception: BaseException) -> str:
    return f"its program raised {type(exception).__name__}; see its output"


def abort_with_worker(owner: object, core: Open) -> None:
    """A failed worker's local variables go before its finalizers can tell that it has failed."""

    def abort_if_failed() -> None:
        if reason := _worker_failure():
            core.interrupt(reason)

    weakref.finalize(owner, abort_if_failed).atexit = False


def _worker_failure() -> str | None:
    code = None if _worker is None else _worker.f_locals.get("exitcode")
    return _reason_for_exit(code) if code else None


def _reason_for_exit(code: object) -> str:
    return (
        f"its program ended with exit code {code if isinstance(code, int) else 1}; see its output"
    )


def _note_inherited() -> None:
    handled = sys.exception()
    while handled is not None:
        _inherited.append(handled)
        handled = handled.__context__
    _inherited.append(getattr(sys, "last_value", None))


def _unless_inherited(exception: BaseException | None) -> BaseException | None:
    return None if any(exception is it for it in _inherited) else exception


def _failure() -> str | None:
    """Why the program has ended, if that is known to be bad."""
    if reason := _worker_failure():
        return reason
    # An interactive session's last exception didn't end it.
    unhandled = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    unhandled = _unless_inherited(unhandled)
    return None if unhandled is None else reason_for(unhandled)


def _abort_all(reason: str) -> None:
    for core in list(_open):
        core.interrupt(reason)


@atexit.register
def _close_all() -> None:
    if reason := _failure():
        _abort_all(reason)
    for core in list(_open):
        core.release()


def _watch_worker() -> None:
    """A forked worker leaves by `os._exit`, so only `multiprocessing` tells of its end."""
    global _worker
    if _worker is not None or not _open or multiprocessing.parent_process() is None:
        return
    innermost = sys._current_frames().get(threading.main_thread().ident or 0)
    frames = (frame for frame, _ in traceback.walk_stack(innermost))
    _worker = next((it for it in frames if it.f_code.co_qualname == "BaseProcess._bootstrap"), None)
    if multiprocessing.util.is_exiting():
        # The target has returned, and left a thread behind.
        _end_worker()
    else:
        multiprocessing.util.Finalize(None, _abort_and_end_worker, exitpriority=sys.maxsize)


def _abort_and_end_worker() -> None:
    # Before Python 3.13 this runs while the target's exception is on its way.
    exception = sys.exception()
    if isinstance(exception, SystemExit):
        if exception.code:
            # PyTorch's `spawn` turns an exception into an exit code.
            cause = _unless_inherited(exception.__context__)
            _abort_all(_reason_for_exit(exception.code) if cause is None else reason_for(cause))
    elif (exception := _unless_inherited(exception)) is not None:
        _abort_all(reason_for(exception))
    _end_worker()


def _end_worker() -> None:
    main = threading.main_thread()
    if multiprocessing.get_start_method(allow_none=True) == "spawn":
        # It ends as any program does, and its own `atexit` handlers may still make calls.
        return
    if threading.current_thread() is main and not main.is_alive():
        _close_all()
    else:
        _close_before_exit()


def _close_before_exit() -> None:
    """Older Pythons go on to wait for the worker's other threads, which may still make calls.

    They run no handler between that and `os._exit`.
    """
    leave = os._exit

    def close_and_leave(status: int) -> NoReturn:
        try:
            if threading.current_thread() is threading.main_thread():
                _close_all()
        finally:
            leave(status)

    os._exit = close_and_leave


def _forget_parent() -> None:
    global _worker
    _open.clear()
    _worker = None
    _note_inherited()


os.register_at_fork(after_in_child=_forget_parent)
# A fork server's worker imports the program before it starts, and then forgets its finalizers.
multiprocessing.util.register_after_fork(_watch_worker, lambda watch: watch())
