"""What PyTorch gets back from a call."""

import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .._errors import Error
from .._request import Request, Status
from ._callbacks import CALLBACKS

if TYPE_CHECKING:
    # A build without the feature `cuda` lacks it.
    from .._native import Enqueued

Tensors = list[Tensor]

# The seconds up to which a nap counts. Beyond them the process was suspended.
LONGEST_NAP = 0.3


def seconds(timeout: timedelta | None) -> float | None:
    """C++ passes zero for no limit."""
    return timeout.total_seconds() if timeout and timeout > timedelta(0) else None


class Work(dist.Work):
    """A call that is over."""

    def __init__(self, outputs: Tensors) -> None:
        super().__init__()
        self._outputs = outputs

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def result(self) -> Tensors:
        return self._outputs

    def get_future(self) -> Future[Tensors]:
        future: Future[Tensors] = Future()
        future.set_result(self._outputs)
        return future


class Several(Work):
    """Calls that are waited for together."""

    def __init__(self, works: list[Work]) -> None:
        super().__init__([output for work in works for output in work.result()])
        self._works = works

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def get_future(self) -> Future[Tensors]:
        each = torch.futures.collect_all([work.get_future() for work in self._works])
        return each.then(lambda over: [tensor for it in over.value() for tensor in it.wait()])


class HostWork(Work):
    """A request, and the copies that follow it."""

    def __init__(
        self,
        outputs: Tensors,
        request: Request,
        finish: Callable[[], None],
        group: object,
        afterwards: Callable[["HostWork"], None],
    ) -> None:
        super().__init__(outputs)
        self._request = request
        self._finish: Callable[[], None] | None = finish
        self._finishing = threading.Lock()
        self._group = group
        self._afterwards = afterwards
        self._status: Status | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        limit = seconds(timeout)
        if limit is None and CALLBACKS.is_current() and not self._request.test():
            CALLBACKS.run_until_over(self._request)
        self._status = self._request.wait(limit)
        with self._finishing:
            finish = self._finish
            self._finish = None
            if finish:
                finish()
        if finish:
            self._afterwards(self)
        return True

    def is_over(self) -> bool:
        return self._request.test()

    def is_completed(self) -> bool:
        is_over = self._request.test()
        if is_over:
            # Makes the copies.
            self.exception()
        return is_over

    def is_success(self) -> bool:
        return self._request.test() and self.exception() is None

    def exception(self) -> Error | None:
        try:
            if self._request.test():
                self.wait()
        except Error as error:
            return error
        return None

    def _source_rank(self) -> int:
        self.wait()
        assert self._status is not None
        return self._status.source

    def get_future(self) -> Future[Tensors]:
        over: Future[None] = Future()
        failure: Exception | None = None

        def outputs(_: Future[None]) -> Tensors:
            if failure is not None:
                raise failure
            return self._outputs

        def complete() -> None:
            nonlocal failure
            try:
                self.wait()
            except Exception as error:
                failure = error
            over.set_result(None)

        # C++ takes what `set_exception` gives it for a value. What a callback raises is an error.
        future = over.then(outputs)
        if CALLBACKS.is_current():
            # The callback may wait for this future, which only its own thread could complete.
            complete()
        else:
            CALLBACKS.add(self._group, self._request, complete)
        return future


class StreamWork(Work):
    """Calls on a group's stream. As with NCCL, waiting orders the current stream behind them."""

    def __init__(self, outputs: Tensors, stream: torch.cuda.Stream, last: "Enqueued") -> None:
        super().__init__(outputs)
        self._stream = stream
        self._end = stream.record_event()
        self._last = last

    def wait(self, timeout: timedelta | None = None) -> bool:
        torch.cuda.current_stream(self._stream.device).wait_event(self._end)
        if (limit := seconds(timeout)) is not None:
            waited = 0.0
            while not self._end.query():
                if waited > limit:
                    raise TimeoutError(
                        f"the wait timed out: the call did not end within {limit:g} s"
                    )
                start = time.monotonic()
                time.sleep(1e-4)
                waited += min(time.monotonic() - start, LONGEST_NAP)
        self._last.test()
        return True

    def is_completed(self) -> bool:
        is_over = bool(self._end.query())
        self._last.test()
        return is_over

    def get_future(self) -> Future[Tensors]:
        self._last.test()
        future: Future[Tensors] = Future(devices=[self._stream.device])
        with torch.cuda.stream(self._stream):
            future.set_result(self._outputs)
        return future
