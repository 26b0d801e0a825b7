"""Runs a group's batches: at once, in the background or on a GPU's stream."""

import torch
from torch import Tensor

from .. import _native
from .._errors import ArgumentError, Error
from .._native import Core
from .._request import MessageRequest, Request
from ._callbacks import CALLBACKS
from ._jobs import Batch
from ._work import HostWork, StreamWork, Tensors, Work


class Issuer:
    def __init__(self, core: Core) -> None:
        self.core = core
        # Those whose copies are still to be made, even if no one waits for them.
        self._unfinished: set[HostWork] = set()
        self._last_enqueued: _native.Enqueued | None = None
        self._streams: tuple[_native.Stream, torch.cuda.Stream] | None = None

    def issue(self, batch: Batch, outputs: Tensors, is_async: bool) -> Work:
        tensors = batch.tensors
        if len(tensors) > 1 and any(it.device != tensors[0].device for it in tensors):
            raise ArgumentError("the tensors of one call must be on one device")
        if tensors and tensors[0].is_cuda:
            return self._enqueue(batch, outputs, is_async)
        if len(batch.jobs) == 1 and not is_async and not CALLBACKS.is_current():
            self.core.run(*batch.jobs[0])
            batch.finish()
            if self._unfinished:
                self._catch_up()
            return Work(outputs)
        request = Request(self.core, self.core.start(batch.jobs))
        work = self._work(outputs, request, batch)
        if is_async:
            return work
        work.wait()
        return Work(outputs)

    def send(self, tensor: Tensor, peer: int, tag: int) -> Work:
        batch = Batch()
        pending = self.core.send(batch.read(tensor.cpu() if tensor.is_cuda else tensor), peer, tag)
        return self._work([tensor], MessageRequest(self.core, pending), batch)

    def receive(self, tensor: Tensor, peer: int | None, tag: int) -> Work:
        batch = Batch()
        room = tensor
        if tensor.is_cuda:
            room = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            batch.copy_later(room, tensor)
        # The program may keep the tensor and drop the work.
        pending = self.core.receive(batch.write(room, keep=True), peer, tag, is_detached=True)
        return self._work([tensor], MessageRequest(self.core, pending), batch)

    def close(self) -> None:
        """Raises any fault, even that of a call on the GPU, since no later call will."""
        last = self._last_enqueued
        self._last_enqueued = None
        # They may still make calls.
        CALLBACKS.wait_for(self)
        try:
            self.core.close()
        finally:
            self._catch_up()
        if last:
            last.test()

    def _work(self, outputs: Tensors, request: Request, batch: Batch) -> HostWork:
        work = HostWork(outputs, request, batch.finish, self, self._catch_up)
        if batch.copies:
            self._unfinished.add(work)
        return work

    def _catch_up(self, finished: HostWork | None = None) -> None:
        if finished:
            self._unfinished.discard(finished)
        over = [work for work in list(self._unfinished) if work.is_over()]
        self._unfinished.difference_update(over)
        for work in over:
            work.exception()

    def _enqueue(self, batch: Batch, outputs: Tensors, is_async: bool) -> Work:
        device = batch.tensors[0].device
        ours, stream = self._streams or self._open_stream(device)
        if stream.device != device:
            raise ArgumentError(f"the group has used {stream.device}, and can't use {device} too")
        if torch.cuda.is_current_stream_capturing():
            raise ArgumentError("a CUDA graph can't hold a collective of rankwise")
        stream.wait_stream(torch.cuda.current_stream(device))
        for tensor in batch.tensors:
            tensor.record_stream(stream)
        with torch.cuda.stream(stream):
            enqueued = [ours.enqueue(self.core, *job) for job in batch.jobs]
            batch.finish()
        self._last_enqueued = enqueued[-1]
        work = StreamWork(outputs, stream, enqueued[-1])
        if not is_async:
            work.wait()
        return work

    def _open_stream(self, device: torch.device) -> tuple["_native.Stream", torch.cuda.Stream]:
        if not hasattr(_native, "Stream"):
            raise Error("this rankwise was built without the feature `cuda`")
        # It comes from PyTorch's pool, and so lasts as long as the allocator may refer to it.
        stream = torch.cuda.Stream(device)
        with torch.cuda.device(device):
            self._streams = _native.Stream(device.index, stream.cuda_stream), stream
        return self._streams
