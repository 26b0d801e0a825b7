"""The process group: each of PyTorch's calls as one of the library's."""

from collections.abc import Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._collectives import BARRIER, NOTHING
from .._errors import ArgumentError
from ._issuing import Issuer
from ._jobs import Batch, call, is_plain, operator
from ._joining import join
from ._work import Several, Tensors, Work

NAME = "rankwise"
NO_LIMIT = timedelta(0)

# What PyTorch asks of a group's backend before it takes a path that needs more.
ABILITIES = SimpleNamespace(
    supports_coalescing=False,
    supports_splitting=False,
    supports_shrinking=False,
    supports_time_estimate=False,
)


def only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise ArgumentError(f"rankwise takes one tensor a rank here, and was given {len(items)}")
    return items[0]


def uneven(tensors: Tensors) -> tuple[int, ...] | None:
    """The tensors' lengths, unless they are all one."""
    counts = tuple(it.numel() for it in tensors)
    return counts if len(set(counts)) > 1 else None


class ProcessGroup(dist.ProcessGroup):
    """What `init_process_group("rankwise")` and `new_group` make."""

    def __init__(self, options: Any, backend_options: object = None) -> None:
        super().__init__(options.group_rank, options.group_size)  # type: ignore[call-arg]
        groups = dist.distributed_c10d._world.pg_group_ranks
        ours = [(it._issuer.core, groups[it]) for it in groups if isinstance(it, ProcessGroup)]
        self._issuer: Issuer = Issuer(join(options, ours))
        self._rank: int = options.group_rank
        self._size: int = options.group_size
        self._name = self._description = ""
        self._coalesced: list[Work] | None = None
        self._is_checked = False

    def _issue(self, batch: Batch, outputs: Tensors, opts: Any) -> Work:
        if not self._is_checked:
            self._check_is_alone()
        limit = getattr(opts, "timeout", NO_LIMIT)
        if limit <= NO_LIMIT:
            return self._note(self._issuer.issue(batch, outputs, getattr(opts, "asyncOp", True)))
        # A call with a timeout of its own blocks, so that the group's can be put back.
        core, usual = self._issuer.core, self._issuer.core.timeout
        core.set_timeout(limit.total_seconds())
        try:
            return self._note(self._issuer.issue(batch, outputs, is_async=False))
        finally:
            core.set_timeout(usual)

    def _check_is_alone(self) -> None:
        """PyTorch drops all other backends of a group that has one written in Python."""
        named = dist.distributed_c10d._world.pg_backend_config.get(self, NAME)
        if any(not part.endswith(NAME) for part in named.split(",")):
            raise ArgumentError(
                f"rankwise can't share a group, as in {named!r}; give each backend its own group"
            )
        self._is_checked = True

    def _note(self, work: Work) -> Work:
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def allreduce(self, tensors: Tensors | Tensor, opts: Any = dist.ReduceOp.SUM) -> Work:
        # PyTorch's own callers use these short forms too.
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        if not hasattr(opts, "asyncOp"):
            op, opts = opts, dist.AllreduceOptions()
            opts.reduceOp = getattr(op, "reduceOp", op)
        batch, op = Batch(), operator(opts)
        for tensor in tensors:
            batch.in_place(call("all_reduce", tensor.dtype, op), tensor)
        return self._issue(batch, tensors, opts)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        batch, tensor = Batch(), only(tensors)
        batch.in_place(call("reduce", tensor.dtype, operator(opts), opts.rootRank), tensor)
        return self._issue(batch, tensors, opts)

    def broadcast(self, tensors: Tensors | Tensor, opts: Any = 0) -> Work:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        batch, tensor, root = Batch(), only(tensors), getattr(opts, "rootRank", opts)
        broadcast = call("broadcast", tensor.dtype, root=root)
        if self._rank == root:
            batch.jobs.append((broadcast, None, batch.read(tensor)))
        else:
            batch.jobs.append((broadcast, None, batch.write(tensor)))
        return self._issue(batch, tensors, opts)

    def allgather(self, output_lists: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        batch = Batch()
        for outputs, input in zip(output_lists, inputs, strict=True):
            gather = call("all_gather", input.dtype, counts=uneven(self._one_each(outputs)))
            batch.apart(gather, input, batch.to_be_split(outputs))
        return self._issue(batch, [it for outputs in output_lists for it in outputs], opts)

    def allgather_coalesced(
        self, by_rank: list[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        return self.allgather([list(it) for it in zip(*by_rank, strict=True)], inputs, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        batch = Batch()
        for output, input in zip(outputs, inputs, strict=True):
            gather = call("all_gather", input.dtype)
            if self._is_own_block(input, output):
                batch.in_place(gather, output)
            else:
                batch.apart(gather, input, output)
        return self._issue(batch, outputs, opts)

    def reduce_scatter(self, outputs: Tensors, input_lists: list[Tensors], opts: Any) -> Work:
        batch, op = Batch(), operator(opts)
        for output, inputs in zip(outputs, input_lists, strict=True):
            counts = uneven(self._one_each(inputs))
            scatter = call("reduce_scatter", output.dtype, op, counts=counts)
            batch.apart(scatter, batch.joined(inputs), output)
        return self._issue(batch, outputs, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        batch, op = Batch(), operator(opts)
        for output, input in zip(outputs, inputs, strict=True):
            scatter = call("reduce_scatter", input.dtype, op)
            if self._is_own_block(output, input):
                batch.in_place(scatter, input)
            else:
                batch.apart(scatter, input, output)
        return self._issue(batch, outputs, opts)

    def gather(self, output_lists: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        batch, input, root = Batch(), only(inputs), opts.rootRank
        outputs = self._one_each(only(output_lists)) if self._rank == root else []
        whole = batch.to_be_split(outputs) if outputs else None
        # Only the root knows whether the lengths differ.
        gather = call("gather", input.dtype, root=root, counts=tuple(it.numel() for it in outputs))
        batch.apart(gather, input, whole)
        return self._issue(batch, outputs, opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        batch, root = Batch(), opts.rootRank
        whole = output if self._rank == root else None
        batch.apart(call("gather", input.dtype, root=root), input, whole)
        return self._issue(batch, [output], opts)

    def scatter(self, outputs: Tensors, input_lists: list[Tensors], opts: Any) -> Work:
        batch, output, root = Batch(), only(outputs), opts.rootRank
        inputs = self._one_each(only(input_lists)) if self._rank == root else []
        scatter = call(
            "scatter", output.dtype, root=root, counts=tuple(it.numel() for it in inputs)
        )
        batch.apart(scatter, batch.joined(inputs) if inputs else None, output)
        return self._issue(batch, outputs, opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        batch = Batch()
        sent, received = (
            tuple(it.numel() for it in self._one_each(side)) for side in (inputs, outputs)
        )
        swap = call("all_to_all", inputs[0].dtype, counts=sent, receive_counts=received)
        batch.apart(swap, batch.joined(inputs), batch.to_be_split(outputs))
        return self._issue(batch, outputs, opts)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: Any = None,
    ) -> Work:
        batch = Batch()
        # One rank may give rows while another's split is even.
        sent, received = self._counts(input, input_rows), self._counts(output, output_rows)
        batch.apart(
            call("all_to_all", input.dtype, counts=sent, receive_counts=received), input, output
        )
        return self._issue(batch, [output], opts)

    def barrier(self, opts: Any = None) -> Work:
        batch = Batch()
        batch.jobs.append((BARRIER, None, NOTHING))
        return self._issue(batch, [], opts)

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool = False) -> None:
        """Any barrier names all the ranks that it has waited for in vain."""
        opts = dist.BarrierOptions()
        opts.timeout = timeout
        self.barrier(opts).wait()

    def send(self, tensors: Tensors, destination: int, tag: int) -> Work:
        return self._note(self._issuer.send(only(tensors), destination, tag % 2**32))

    def recv(self, tensors: Tensors, source: int, tag: int) -> Work:
        return self._note(self._issuer.receive(only(tensors), source, tag % 2**32))

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self._note(self._issuer.receive(only(tensors), None, tag % 2**32))

    # The names that other versions of PyTorch call.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _one_each(self, tensors: Tensors) -> Tensors:
        if len(tensors) != self._size:
            raise ArgumentError(f"a list has {len(tensors)} tensors for {self._size} ranks")
        return tensors

    def _is_own_block(self, part: Tensor, whole: Tensor) -> bool:
        return (
            is_plain(part)
            and is_plain(whole)
            and part.data_ptr() == whole.data_ptr() + self._rank * part.nbytes
            and (part.dtype, part.nbytes * self._size) == (whole.dtype, whole.nbytes)
        )

    def _counts(self, tensor: Tensor, rows: list[int]) -> tuple[int, ...]:
        total = len(tensor) if tensor.dim() else 1
        if not rows and total % self._size:
            raise ArgumentError(f"{self._size} ranks can't share {total} rows evenly")
        if any(it < 0 for it in rows):
            raise ArgumentError(f"the splits {rows} have a negative one")
        row = tensor.shape[1:].numel()
        return tuple(it * row for it in rows or [total // self._size] * self._size)

    def abort(self) -> None:
        self._issuer.core.abort("its process group was aborted")

    def shutdown(self) -> None:
        self._issuer.close()

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _get_backend(self, device: torch.device) -> SimpleNamespace:
        return ABILITIES

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> Work:
        works, self._coalesced = self._coalesced, None
        return Several(works or [])

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(it) for it in ["cpu", "cuda"][: 1 + torch.backends.cuda.is_built()]]

    def set_timeout(self, timeout: timedelta) -> None:
        self._issuer.core.set_timeout(timeout.total_seconds())

    def __repr__(self) -> str:
        return f"rankwise.torch.ProcessGroup(rank {self._rank} of {self._size})"
