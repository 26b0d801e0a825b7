"""Operations that are under way."""

from dataclasses import dataclass

from ._errors import StalledError
from ._native import Core, Pending


@dataclass(frozen=True)
class Status:
    """Who sent a message, its tag and its length."""

    source: int
    tag: int
    nbytes: int


class Request:
    """A collective or a message that advances in the background.

    Leave its buffers alone until it is over. Dropping it is safe, and doesn't end it.
    """

    def __init__(self, core: Core, pending: Pending) -> None:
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
            raise TimeoutError(f"the request did not end within {timeout:g} s")
        status = self._pending.result()
        return None if status is None else Status(*status)


class MessageRequest(Request):
    """Unlike a collective, a message in the background keeps no time itself."""

    def __init__(self, core: Core, pending: Pending, peer: int | None) -> None:
        super().__init__(core, pending)
        self._peer = peer

    def wait(self, timeout: float | None = None) -> Status:
        core = self._core
        if timeout is None and not self._pending.ends_within(core.timeout):
            peers = [] if self._peer is None else [core.job_ranks[self._peer]]
            whom = f"rank {peers[0]}" if peers else "any rank"
            reason = f"its message waited {core.timeout:g} s for {whom}"
            core.abort(reason)
            # No peer writes to the buffer once this has returned.
            self._pending.ends_within(float("inf"))
            raise StalledError(f"rank {core.job_ranks[core.rank]} failed: {reason}", peers)
        status = super().wait(timeout)
        assert status is not None
        return status
