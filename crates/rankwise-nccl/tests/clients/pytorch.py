"""PyTorch's "nccl" backend. Usage: pytorch.py FOLDER [killed | mismatched]"""

import faulthandler
import os
import signal
import sys
import time
import traceback
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

RANK, SIZE = int(os.environ["RANKWISE_RANK"]), int(os.environ["RANKWISE_SIZE"])
GPU = torch.device("cuda", 0)
TOTAL = SIZE * (SIZE - 1) // 2
WIDTH, BATCH, STEPS = 32, 8, 3
FAILURES: list[str] = []


def say(text: str) -> None:
    os.write(1, f"rank {RANK}: {text}\n".encode())


def fail(text: str) -> None:
    FAILURES.append(text)
    say(f"FAILED: {text}")


def expect(actual: Any, expected: Any, **tolerances: float) -> None:
    """It doesn't raise, which would leave the other ranks waiting."""
    try:
        torch.testing.assert_close(actual, expected, **tolerances)
    except AssertionError as error:
        fail(f"line {traceback.extract_stack()[-2].lineno}: {' '.join(str(error).split())}")


def ramp(first: float, count: int = 1001) -> Tensor:
    return first + (torch.arange(count, device=GPU) % 1024).float()


def check_reductions() -> None:
    for count in [1, 1001, 3_000_001]:
        dist.all_reduce(data := ramp(RANK, count))
        expect(data, SIZE * ramp(0, count) + TOTAL, rtol=0, atol=0)
    for dtype, op, expected in [
        (torch.bfloat16, dist.ReduceOp.AVG, TOTAL / SIZE),
        (torch.int64, dist.ReduceOp.MAX, SIZE - 1),
        (torch.float32, dist._make_nccl_premul_sum(0.5), TOTAL / 2),
        (torch.float32, dist._make_nccl_premul_sum(torch.tensor([2.0], device=GPU)), 2 * TOTAL),
    ]:
        data = torch.full((77,), RANK, dtype=dtype, device=GPU)
        dist.all_reduce(data, op, async_op=True).wait()
        expect(data, torch.full_like(data, expected))
    dist.reduce(data := ramp(RANK), dst=1)
    expect(data, SIZE * ramp(0) + TOTAL if RANK == 1 else ramp(RANK))
    blocks = torch.cat([ramp(RANK + 10 * peer) for peer in range(SIZE)])
    dist.reduce_scatter_tensor(data, blocks)
    expect(data, SIZE * ramp(10 * RANK) + TOTAL)


def check_other_collectives() -> None:
    everyone = [ramp(peer) for peer in range(SIZE)]
    dist.broadcast(data := ramp(RANK), src=1)
    expect(data, ramp(1))
    dist.all_gather_into_tensor(blocks := ramp(0, 1001 * SIZE), ramp(RANK))
    expect(blocks, torch.cat(everyone))
    dist.scatter(data, everyone if RANK == 0 else None, src=0)
    expect(data, ramp(RANK))
    gathered = [ramp(-1) for _ in range(SIZE)] if RANK == 0 else None
    dist.gather(data, gathered, dst=0)
    if RANK == 0:
        expect(gathered, everyone)
    dist.all_to_all_single(blocks, torch.cat([ramp(10 * RANK + peer) for peer in range(SIZE)]))
    expect(blocks, torch.cat([ramp(10 * peer + RANK) for peer in range(SIZE)]))
    # Rank 0 sends itself nothing.
    counts = [RANK + peer for peer in range(SIZE)]
    sent = torch.cat([ramp(RANK, count) for count in counts])
    dist.all_to_all_single(came := torch.empty_like(sent), sent, counts, counts)
    expect(came, torch.cat([ramp(peer, count) for peer, count in enumerate(counts)]))
    dist.all_gather_object(names := [None] * SIZE, "x" * RANK)
    assert names == ["x" * peer for peer in range(SIZE)]
    dist.barrier()


def check_messages() -> None:
    data = ramp(RANK + 7, 500_000)
    if RANK > 0:
        dist.recv(data, RANK - 1)
    if RANK < SIZE - 1:
        dist.send(data, RANK + 1)
    expect(data, ramp(7, 500_000))
    before, after, came = (RANK - 1) % SIZE, (RANK + 1) % SIZE, ramp(-1)
    ring = [dist.P2POp(dist.isend, ramp(RANK), after), dist.P2POp(dist.irecv, came, before)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    expect(came, ramp(before))


def check_subgroups() -> None:
    members = list(range(1, SIZE))
    group = dist.new_group(members)
    if RANK in members:
        dist.all_reduce(data := ramp(RANK), group=group)
        expect(data, len(members) * ramp(0) + TOTAL)
        dist.destroy_process_group(group)


def model() -> nn.Sequential:
    torch.manual_seed(1)
    layers = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(SIZE)]
    return nn.Sequential(*layers).to(GPU)


def batches() -> Tensor:
    return torch.randn(STEPS, BATCH, WIDTH, generator=torch.Generator().manual_seed(2)).to(GPU)


def train(network: nn.Module, data: Tensor) -> list[Tensor]:
    optimizer = torch.optim.SGD(network.parameters(), lr=0.5)
    for batch in data:
        optimizer.zero_grad()
        nn.functional.mse_loss(network(batch), batch).backward()
        optimizer.step()
    return list(network.parameters())


def expect_as_one_process(weights: list[Tensor]) -> None:
    expected = train(model(), batches())
    assert not torch.allclose(expected[-1], list(model().parameters())[-1], atol=1e-3)
    expect(weights, expected, atol=2e-5, rtol=1e-4)


def check_ddp() -> None:
    network = nn.parallel.DistributedDataParallel(model(), device_ids=[0])
    expect_as_one_process(train(network, batches()[:, RANK::SIZE]))


def check_fsdp2() -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    network, mesh = model(), init_device_mesh("cuda", (SIZE,))
    for part in [*network, network]:
        fully_shard(part, mesh=mesh)
    shards = train(network, batches()[:, RANK::SIZE])
    expect_as_one_process([it.full_tensor() for it in shards])


def check_a_pipeline() -> None:
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    batch, layer, whole = batches()[0], model()[RANK], model()
    schedule = ScheduleGPipe(PipelineStage(layer, RANK, SIZE, GPU), 4, nn.functional.mse_loss)
    if RANK == 0:
        schedule.step(batch)
    elif RANK == SIZE - 1:
        schedule.step(target=batch)
    else:
        schedule.step()
    nn.functional.mse_loss(whole(batch), batch).backward()
    expect(*([it.grad for it in part.parameters()] for part in [layer, whole[RANK]]))


def check_a_graph() -> None:
    data, blocks, graph = ramp(0), ramp(0, 1001 * SIZE), torch.cuda.CUDAGraph()

    def step() -> None:
        dist.all_reduce(data)
        dist.all_gather_into_tensor(blocks, data + RANK)

    step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        step()
    for replay in range(5):
        data.copy_(ramp(RANK + replay))
        graph.replay()
        summed = SIZE * ramp(replay) + TOTAL
        expect(blocks, torch.cat([summed + peer for peer in range(SIZE)]))
        dist.all_reduce(plain := ramp(RANK))
        expect(plain, SIZE * ramp(0) + TOTAL)


def run_checks() -> bool:
    for check in [value for name, value in globals().items() if name.startswith("check_")]:
        start = time.monotonic()
        try:
            check()
            say(f"{check.__name__} took {time.monotonic() - start:.1f} s")
        except Exception:
            fail(f"{check.__name__}: {traceback.format_exc(limit=-4)}")
    dist.destroy_process_group()
    return not FAILURES


def meet_a_fault(kind: str) -> bool:
    """Each call holds its stream or raises, and soon one raises with the rank's number."""
    dist.all_reduce(ramp(0))
    torch.cuda.synchronize()
    if (kind, RANK) == ("killed", 1):
        os.kill(os.getpid(), signal.SIGKILL)
    words = "rank 1 lost" if kind == "killed" else "but rank 1 made"
    data = ramp(0, 1001 + (RANK if kind == "mismatched" else 0))
    for _ in range(200):
        try:
            dist.all_reduce(data)
        except dist.DistBackendError as error:
            say(f"it was told: {error}")
            assert ramp(1, 3).sum().item() == 6
            dist.distributed_c10d._abort_process_group()
            return words in str(error)
        time.sleep(0.5)
        assert not torch.cuda.current_stream().query()
    return False


def main(folder: str, fault: str | None = None) -> None:
    faulthandler.dump_traceback_later(80)
    if fault:
        # Or PyTorch's watchdog would end the process before it could check anything.
        for name in ["ASYNC_ERROR_HANDLING", "DUMP_ON_TIMEOUT", "ENABLE_MONITORING"]:
            os.environ[f"TORCH_NCCL_{name}"] = "0"
        # After an error it sleeps four times this long, and the group's end waits for that.
        os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "100"
    torch.cuda.set_device(GPU)
    # With a device, start-up is eager and subgroups are splits. Without, pairs get communicators.
    device = GPU if SIZE > 2 else None
    store = f"file://{folder}/store"
    dist.init_process_group("nccl", store, rank=RANK, world_size=SIZE, device_id=device)
    if not (meet_a_fault(fault) if fault else run_checks()):
        sys.exit(1)
    say("passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
