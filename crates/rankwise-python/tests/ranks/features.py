"""What PyTorch builds on a backend."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed import ReduceOp
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.tensor.debug import CommDebugMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import rankwise


def assert_same_on_all_ranks(tensor):
    dist.all_gather(copies := [tensor * 0 for _ in range(dist.get_world_size())], tensor)
    assert all(torch.equal(it, tensor) for it in copies)


def check_compiled_ddp_and_traced_graphs(rank, size):
    model = DistributedDataParallel(nn.Linear(4, 1, bias=False))
    compiled = torch.compile(model, backend="aot_eager")
    for _ in range(3):
        model.zero_grad()
        compiled(torch.full((1, 4), float(rank))).sum().backward()
        assert_close(model.module.weight.grad, torch.full((1, 4), (size - 1) / 2))

    def summed(x):
        return functional.all_reduce(x + 1, "sum", dist.group.WORLD) + 0

    def summed_in_place(x):
        dist.all_reduce(x := x + 1)
        return x

    graphs = [make_fx(summed, tracing_mode="fake"), make_fx(summed_in_place)]
    traced = [it(torch.zeros(2)) for it in graphs]
    for function in *traced, torch.compile(summed_in_place, backend="aot_eager", fullgraph=True):
        assert function(torch.ones(2)).tolist() == [2 * size] * 2
    assert functional.all_reduce(torch.ones(2, device="meta"), "sum", dist.group.WORLD).is_meta


def check_the_profiler_and_dispatch_modes_see_calls(rank, size):
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        dist.all_reduce(torch.ones(4))
        dist.broadcast(torch.ones(2, 3), 0, async_op=True).get_future().wait()
    ours = {it.name: it.input_shapes for it in profile.events() if "rankwise" in it.name}
    assert ours == {"rankwise:all_reduce": [[4]], "rankwise:broadcast": [[2, 3]]}
    with CommDebugMode() as mode:
        dist.all_reduce(torch.ones(4))
    assert mode.get_total_counts() == 1


def check_overloads_of_the_group(rank, size):
    group, own = dist.new_group(timeout=timedelta(seconds=77)), torch.arange(size) + 10.0 * rank
    everyone = torch.stack([torch.arange(size) + 10.0 * it for it in range(size)])
    group.allgather(parts := [own * 0 for _ in range(size)], own).wait()
    assert_close(torch.stack(parts), everyone)
    group.scatter(got := own * 0, parts if rank == 0 else [], 0).wait()
    group.reduce(got, 0).wait()
    assert_close(got, everyone.sum(0) if rank == 0 else own)
    group.barrier(timeout=timedelta(seconds=60)).wait()
    assert group._get_sequence_number_for_group() == 4
    assert group._get_backend(torch.device("cpu")).options._timeout == timedelta(seconds=77)


def check_several_tensors_count_as_those_of_several_ranks(rank, size):
    group, pair = dist.group.WORLD, [torch.tensor([2.0 * rank + it]) for it in range(2)]
    lists = [[torch.zeros(1) for _ in range(2 * size)] for _ in pair]
    group.allgather(lists, pair).wait()
    assert [torch.cat(it).tolist() for it in lists] == [list(range(2 * size))] * 2
    options = dist.BroadcastOptions()
    options.rootRank, options.rootTensor = 1, 1
    group.broadcast(copies := [it.clone() for it in pair], options).wait()
    assert torch.cat(copies).tolist() == [3, 3]
    group.allreduce(pair, ReduceOp.MAX).wait()
    assert torch.cat(pair).tolist() == [2 * size - 1] * 2


def check_sparse_tensors(rank, size):
    def own(rank):
        entries = torch.tensor([[0, 0, 3], [1, 1, rank]])[:, : 3 * bool(rank)]
        return torch.sparse_coo_tensor(entries, torch.ones(entries.shape[1], 2), (4, 5, 2))

    expected = sum(own(it).to_dense() for it in range(size))
    dist.all_reduce(blocking := own(rank))
    work = dist.all_reduce(waited := own(rank), async_op=True)
    future = dist.all_reduce(own(rank), async_op=True).get_future()
    dist.all_reduce(torch.ones(2))
    work.wait()
    for result in blocking, waited, future.wait()[0]:
        assert_close(result.to_dense(), expected)
    with pytest.raises(rankwise.MismatchError, match="different shapes"):
        dist.all_reduce(torch.ones(2 + rank).to_sparse())
    model = DistributedDataParallel(nn.Embedding(size + 1, 1, sparse=True))
    model(torch.tensor([rank, size])).sum().backward()
    assert_close(model.module.weight.grad.to_dense()[:, 0], torch.tensor([1 / size] * size + [1]))


def check_join(rank, size):
    model = DistributedDataParallel(nn.Linear(4, 1, bias=False))
    with model.join(divide_by_initial_world_size=False):
        for _ in range(2 + rank):
            model.zero_grad()
            model(torch.ones(1, 4)).sum().backward()
            assert_close(model.module.weight.grad, torch.ones(1, 4))


def check_hooks_keep_replicas_alike(rank, size):
    def power(model):
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)

    torch.manual_seed(rank)
    for register in [
        power,
        lambda it: it.register_comm_hook(None, default_hooks.fp16_compress_hook),
        lambda it: it._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS),
    ]:
        layers = nn.Sequential(*[nn.Linear(64, 64) for _ in range(8)])
        register(model := DistributedDataParallel(layers, bucket_cap_mb=0.015))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(20):
            optimizer.zero_grad()
            (model(torch.randn(4, 64) + rank) - 1).pow(2).mean().backward()
            optimizer.step()
        assert_same_on_all_ranks(nn.utils.parameters_to_vector(model.parameters()).detach())


def check_calls_of_callbacks_are_paired_alike_whenever_those_come_due(rank, size):
    """All calls have one shape, so a wrong pairing gives a wrong maximum and no error."""

    def chain(number, depth):
        tensor = torch.tensor([number, -number], device="cpu")
        future = dist.all_reduce(tensor, ReduceOp.MAX, async_op=True).get_future()
        if number // 10 % size == rank and number % 3 == 0:
            # So the callback runs at once on this rank, and on the others perhaps later.
            future.wait()
        return future.then(
            lambda _: [tensor, *(chain(number + 1, depth - 1).wait() if depth else [])]
        )

    chains = [chain(10 * it, 2) for it in range(60)]
    found = [[tensor.tolist() for tensor in it.wait()] for it in chains]
    assert found == [[[10 * it + step, -10 * it - step] for step in range(3)] for it in range(60)]


def check_callbacks_run_in_order(rank, size):
    for _ in range(50):
        tensors, seen = torch.ones(8, 1 << 12, device="cpu"), []
        works = [dist.all_reduce(it, async_op=True) for it in tensors]
        note = [lambda _, index=index, seen=seen: seen.append(index) for index in range(8)]
        futures = [work.get_future().then(it) for work, it in zip(works, note, strict=True)]
        torch.futures.wait_all(futures)
        assert seen == list(range(8))


def check_autocast_leaves_our_copies_alone(rank, size):
    with torch.autocast("cpu", torch.bfloat16):
        dist.reduce_scatter(got := torch.ones(1).half(), [torch.ones(1).half()] * size)
    assert got.item() == size


def check_a_future_is_done_when_its_wait_returns(rank, size):
    for _ in range(50):
        work, seen = dist.all_reduce(torch.ones(1 << 15, device="cpu"), async_op=True), []
        work.get_future().then(seen.append)
        assert work.wait() and seen and seen[0].value()[0][0] == size


def check_coalescing_of_any_calls(rank, size):
    got, origin = torch.zeros(1), torch.tensor(rank)
    with dist._coalescing_manager(device=got.device, async_ops=True) as manager:
        dist.irecv(got, (rank - 1) % size)
        dist.isend(torch.ones(1), (rank + 1) % size)
        dist.broadcast(origin, 1, async_op=True)
    (work,) = manager.works
    work.wait()
    assert [it.item() for it in work.get_future().wait()] == [1, 1, 1]


def check_mixed_groups_and_splits(rank, size):
    for backend in "cpu:rankwise,cuda:gloo", "cpu:gloo,cuda:rankwise":
        mixed = dist.new_group(backend=backend)
        dist.all_reduce(ones := torch.ones(1), group=mixed)
        assert ones.item() == size and mixed._get_sequence_number_for_group() <= 1
        dist.destroy_process_group(mixed)
    ranks = [it for it in range(size) if it % 2 == rank % 2]
    half = dist.group.WORLD.split_group(ranks, group_name=f"half {rank % 2}")
    half.allreduce(total := torch.tensor(rank)).wait()
    assert total.item() == sum(ranks) and half.rank() == rank // 2
