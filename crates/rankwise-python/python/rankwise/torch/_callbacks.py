"""The process's one thread that completes futures, and so runs their callbacks."""

import os
import signal
import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from .._ending import after_closing
from .._native import Pending, Wakeup
from .._request import MessageRequest, Request

# These go to the thread that caused them, and blocking one would bypass the program's handler.
SYNCHRONOUS_SIGNALS = {
    signal.SIGSEGV,
    signal.SIGBUS,
    signal.SIGFPE,
    signal.SIGILL,
    signal.SIGTRAP,
    signal.SIGSYS,
}


class Callback(NamedTuple):
    request: Request
    run: Callable[[], None]


class CallbackThread:
    """Runs each callback when its request is over.

    Those of a group's collectives run in order and one at a time, since they may make calls. While
    one waits for a call, those of other groups and of messages run beneath it.
    """

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._wakeup = Wakeup()
        self._changed = threading.Condition()
        # By group, or by request for a message. A callback stays at the head while it runs.
        self._queues: dict[object, deque[Callback]] = {}
        self._running: set[object] = set()
        self._thread: threading.Thread | None = None
        self._is_stopping = False

    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def add(self, group: object, request: Request, run: Callable[[], None]) -> None:
        key = request if isinstance(request, MessageRequest) else group
        with self._changed:
            self._queues.setdefault(key, deque()).append(Callback(request, run))
            if self._thread is None:
                self._start()
        self._wakeup.notify_when_over(request._pending)
        if key is request:
            # Its time limit runs only while the thread waits for it.
            self._wakeup.notify()

    def run_until_over(self, request: Request) -> None:
        """How a callback waits."""
        self._wakeup.notify_when_over(request._pending)
        while not request.test():
            if not self._run_due():
                self._sleep([request._pending] if isinstance(request, MessageRequest) else [])

    def wait_for(self, group: object) -> None:
        """Waits until the callbacks of the group's collectives have run."""
        if not self.is_current():
            with self._changed:
                self._changed.wait_for(lambda: group not in self._queues)

    def _start(self) -> None:
        """The thread takes none of the program's signals."""
        thread = threading.Thread(target=self._serve, name="rankwise", daemon=True)
        blocked = signal.valid_signals() - SYNCHRONOUS_SIGNALS
        usual = signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
        try:
            thread.start()
            self._thread = thread
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, usual)
        after_closing(self._stop)

    def _stop(self) -> None:
        """A callback must not be inside PyTorch when Python ends."""
        self._is_stopping = True
        self._wakeup.notify()
        if self._thread:
            self._thread.join()
        self._thread = None
        self._is_stopping = False

    def _serve(self) -> None:
        while True:
            is_last_round = self._is_stopping
            if self._run_due():
                continue
            if is_last_round:
                return
            if not self._is_stopping:
                self._sleep([])

    def _sleep(self, messages: list[Pending]) -> None:
        with self._changed:
            keys = list(self._queues)
        self._wakeup.wait(messages + [it._pending for it in keys if isinstance(it, Request)])

    def _run_due(self) -> bool:
        """Returns whether there were any."""
        with self._changed:
            keys = [it for it in self._queues if it not in self._running]
        has_run = False
        for key in keys:
            # An earlier one may have run it while it waited.
            queue = self._queues.get(key)
            if queue and queue[0].request._pending.is_over():
                self._run_first(key, queue)
                has_run = True
        return has_run

    def _run_first(self, key: object, queue: deque[Callback]) -> None:
        self._running.add(key)
        try:
            queue[0].run()
        finally:
            self._running.remove(key)
            with self._changed:
                # It holds tensors, which go once the lock is released.
                _finished = queue.popleft()
                if not queue:
                    del self._queues[key]
                    self._changed.notify_all()


CALLBACKS = CallbackThread()
