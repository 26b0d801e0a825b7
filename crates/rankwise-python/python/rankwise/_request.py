"""Operations that are under way."""

from collections.abc import Callable
from dataclasses import dataclass

from ._errors import WaitTimeoutError
from ._native import Core, Pending


@dataclass(frozen=True)
class Status:
    """Who sent a message, its tag and its length."""

    source: int
    tag: int
    nbytes: int


class Request:
    """A collective or a message that advances in the background.

    Leave its buffers alone until it is over. Dropping it is safe, and ends only a receive.
    """

    def __init__(self, core: Core, pending: Pending) -> None:
        # Dropping the communicator would wait for this.
        self._core = core
        self._pending = pending

    def test(self) -> bool:
        """Whether it is over, so that `wait` would return or raise at once."""
        return self._pending.ends_within(0)

    def wait(self, timeout: float | None = None) -> Status | None:
        """Waits for its end, and gives a message's status.

        `TimeoutError`, after `timeout` seconds, and `KeyboardInterrupt` leave it under way.
        """
        if timeout is not None and not self._pending.ends_within(timeout):
            raise WaitTimeoutError(
                f"the wait timed out: the request did not end within {timeout:g} s"
            )
        status = self._pending.result()
        return None if status is None else Status(*status)


class MessageRequest(Request):
    """A message. It has the time limit only while a thread waits for it."""

    def __init__(
        self, core: Core, pending: Pending, upload: Callable[[int], None] | None = None
    ) -> None:
        super().__init__(core, pending)
        self._upload = upload

    def wait(self, timeout: float | None = None) -> Status:
        status = super().wait(timeout)
        assert status is not None
        if self._upload:
            self._upload(status.nbytes)
            self._upload = None
        return status
