"""What a fault or a late peer does to a rank whose tensors are on a GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from launching import run_ranks

pytestmark = pytest.mark.gpu

PREAMBLE = """
import os, resource, signal, threading, time, rankwise.torch, torch, torch.distributed as dist
def print(*words): os.write(1, " ".join(map(str, words)).encode() + b"\\n")
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
rank, size = int(os.environ["RANKWISE_RANK"]), int(os.environ["RANKWISE_SIZE"])
dist.init_process_group("rankwise", store=dist.FileStore({store!r}), rank=rank, world_size=size)
ones = torch.ones(1000, device="cuda")
dist.all_reduce(ones)
torch.cuda.synchronize()
"""

ENDED = "rankwise: ending the process"


@pytest.fixture
def run(tmp_path):
    return lambda program: run_ranks(PREAMBLE.format(store=str(tmp_path / "store")) + program)


def test_a_step_whose_peer_dies_reaches_no_checkpoint(run):
    finished = run("""
model = torch.nn.Linear(8, 8, device="cuda")
model = torch.nn.parallel.DistributedDataParallel(model, process_group=dist.new_group())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(4):
    if (rank, step) == (1, 3):
        time.sleep(2)
        os.kill(os.getpid(), signal.SIGKILL)
    model(torch.ones(2, 8, device="cuda")).sum().backward()
    optimizer.step()
    model.module.weight.cpu()
    if rank == 0:
        print("saved", step)
""")
    assert finished.stdout.splitlines() == ["saved 0", "saved 1", "saved 2"]
    assert "rankwise: all_reduce failed on rank 0: rank 1 lost" in finished.stderr
    assert ENDED in finished.stderr


def test_a_rank_outlives_the_abort_of_its_own_group(run):
    finished = run("""
time.sleep(1)
if rank == 0:
    dist.all_reduce(ones)
    dist.group.WORLD.abort()
    torch.cuda.synchronize()
time.sleep(2)
print("alive")
""")
    assert finished.stdout.splitlines() == ["alive"] * 2


def test_the_survivors_shrink_the_world_past_a_call_that_has_failed(tmp_path):
    program = """
dist.barrier()
if rank == 1:
    time.sleep(2)
    os.kill(os.getpid(), signal.SIGKILL)
dist.all_reduce(ones)
failed = ones.isnan().all().item()
dist.shrink_group([1])
dist.all_reduce(ones.fill_(rank + 1))
print(failed, dist.get_world_size(), ones[-1].item())
dist.destroy_process_group()
"""
    unwatched = "import os; os.environ['RANKWISE_GPU_WATCHDOG'] = 'off'"
    finished = run_ranks(unwatched + PREAMBLE.format(store=str(tmp_path / "store")) + program, 3)
    assert finished.stdout.splitlines() == ["True 2 4.0"] * 2, finished.stderr


def test_ctrl_c_lets_no_handler_save_a_wrong_result(run):
    finished = run("""
if rank == 0:
    dist.all_reduce(ones)
    threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
    try:
        dist.barrier()
    except KeyboardInterrupt:
        print("saved", ones.cpu()[0])
time.sleep(4)
""")
    assert finished.stdout == ""
    assert ENDED in finished.stderr


def test_other_threads_run_while_a_groups_first_call_is_behind_a_late_peer(run):
    finished = run("""
second, more = dist.new_group(), ones.clone()
ticks = [time.monotonic()]
def tick():
    while True:
        time.sleep(0.01)
        ticks.append(time.monotonic())
threading.Thread(target=tick, daemon=True).start()
time.sleep(3 * rank)
work = dist.all_reduce(ones, async_op=True)
dist.all_reduce(more, group=second)
work.wait()
time.sleep(0.1)
print(int(ones[0]), int(more[0]), max(b - a for a, b in zip(ticks, ticks[1:])) < 1.5)
""")
    assert finished.stdout.splitlines() == ["4 4 True"] * 2


REPLAYS = """
got = torch.zeros(1000, device="cuda")
def step():
    dist.all_reduce(ones.fill_(1))
    if rank < 2:
        dist.send(ones, 0) if rank else dist.recv(got.zero_(), 1)
step()
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    step()
for turn in range(3):
    dist.barrier()
    if (turn, rank) == (2, 1):
        time.sleep(2 if moment == "during" else 0.5)
        os.kill(os.getpid(), signal.SIGKILL)
    if (turn, moment) == (2, "between"):
        try:
            dist.barrier()
        except rankwise.RankLostError:
            pass
    graph.replay()
    saved = ones[-1].item(), got[-1].item()
    if rank == 0:
        print("saved", *saved)
try:
    dist.all_reduce(ones)
except rankwise.RankLostError as error:
    if rank == 0:
        print("lost", *error.ranks, torch.ones(2, device="cuda").sum().item())
"""

# When rank 1 dies, the watchdog, and the number of ranks.
DEATHS = [("between", "on", 2), ("during", "on", 4), ("between", "off", 4), ("during", "off", 2)]


@pytest.fixture(scope="module")
def replays(tmp_path_factory):
    """The jobs run side by side, since they spend most of their time on starting."""
    folder = tmp_path_factory.mktemp("stores")

    def job(moment, watchdog, size):
        chosen = f"import os; os.environ['RANKWISE_GPU_WATCHDOG'] = {watchdog!r}; {moment=}"
        preamble = PREAMBLE.format(store=str(folder / f"{moment}-{watchdog}"))
        return run_ranks(chosen + preamble + REPLAYS, size)

    with ThreadPoolExecutor(len(DEATHS)) as pool:
        return {it: pool.submit(job, *it) for it in DEATHS}


@pytest.mark.parametrize(("moment", "watchdog", "size"), DEATHS)
def test_no_replay_whose_peer_dies_passes_for_a_result(replays, moment, watchdog, size):
    finished = replays[moment, watchdog, size].result()
    afterwards = ["saved nan nan", "lost 1 2.0"] if watchdog == "off" else []
    expected = [f"saved {size}.0 {size}.0"] * 2 + afterwards
    assert finished.stdout.splitlines() == expected, finished.stderr
    assert (ENDED in finished.stderr) == (watchdog == "on"), finished.stderr
