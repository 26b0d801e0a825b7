"""The backend's threads, and what signals, forks and the end of the program do to it."""

import pytest
from launching import run_ranks

# A line takes one write, so that those of ranks don't mix.
PREAMBLE = """
import datetime, os, signal, sys, threading, time
import rankwise.torch, torch, torch.distributed as dist
def print(*words): os.write(1, " ".join(map(str, words)).encode() + b"\\n")
def seconds(count): return datetime.timedelta(seconds=count)
def signal_soon(number): threading.Timer(0.3, os.kill, [os.getpid(), number]).start()
rank = int(os.environ["RANKWISE_RANK"])
dist.init_process_group({world!r}, store=dist.FileStore({store!r}), rank=rank, world_size=2)
"""


@pytest.fixture
def run(tmp_path):
    """Gives the lines that the ranks print, sorted."""

    def run(program, world="rankwise"):
        preamble = PREAMBLE.format(world=world, store=str(tmp_path / "store"))
        return sorted(run_ranks(preamble + program).stdout.splitlines())

    return run


@pytest.mark.parametrize("world", ["rankwise", "gloo"])
def test_groups_take_no_threads_and_futures_one_once_no_callback_waits(run, world):
    program = """
def threads(): return len(os.listdir("/proc/self/task"))
first = dist.new_group(backend="rankwise")
before = threads()
groups = [dist.new_group(backend="rankwise") for _ in range(20)]
for_groups = threads() - before
def again(group):
    return lambda _: dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future().wait()
futures = [dist.irecv(torch.zeros(1), 1 - rank, it).get_future().then(again(it)) for it in groups]
dist.barrier()
# The ranks' callbacks come due in opposite orders, and each waits for the other rank's.
for group in groups if rank else groups[::-1]:
    dist.send(torch.ones(1), 1 - rank, group)
sums = {it.wait()[0].item() for it in futures}
deadline = time.monotonic() + 60
while (added := threads() - before) > 1 and time.monotonic() < deadline:
    time.sleep(0.1)
# A thread of the start-up may have ended since the first count.
print(sums, for_groups < 10, added <= 1)
dist.destroy_process_group()
"""
    assert run(program, world) == ["{2.0} True True"] * 2


def test_a_future_of_a_message_has_its_groups_limit_and_a_groups_fault_is_its_own(run):
    lines = run("""
group = dist.new_group(timeout=seconds(0.5))
other = dist.new_group()
if rank == 0:
    def receive(_):
        try:
            dist.irecv(torch.zeros(1), 1, group).get_future().wait()
        except rankwise.StalledError as error:
            print(error.ranks)
    # It waits on the callback thread, since rank 1 comes only later.
    future = dist.barrier(other, async_op=True).get_future().then(receive)
dist.barrier()
if rank == 1:
    dist.barrier(other)
else:
    future.wait()
    dist.group.WORLD.abort()
dist.barrier(other)
dist.destroy_process_group()
print("done")
""")
    assert lines == ["(1,)", "done", "done"]


def test_a_callback_may_wait_for_a_later_call_and_one_that_never_returns_is_named(run):
    lines = run("""
group, never = dist.new_group(timeout=seconds(4)), threading.Event()
def start(): return dist.barrier(group, async_op=True)
if rank == 0:
    later = []
    future = start().get_future().then(lambda _: later[0].wait())
    later.append(start())
    dist.barrier()
    print(future.wait())
    start().get_future().then(lambda _: never.wait())
    dist.barrier()
    try:
        dist.barrier(group)
    except rankwise.StalledError as error:
        print(error.ranks, "callback" in str(error))
    never.set()
else:
    dist.barrier()
    start(), start()
    dist.barrier()
    start().wait()
dist.barrier()
""")
    assert lines == ["(0,) True", "True"]


def test_an_aborted_group_lets_go_of_its_calls(run):
    lines = run("""
import gc, weakref
group, storage = dist.new_group(), torch.zeros(1).untyped_storage()
alive = weakref.ref(storage)
if rank == 0:
    dist.all_reduce(torch.empty(0).set_(storage), group=group, async_op=True)
    dist.distributed_c10d._abort_process_group(group)
del group, storage
deadline = time.monotonic() + 60
while alive() is not None and time.monotonic() < deadline:
    gc.collect()
print(alive(), dist.barrier())
""")
    assert lines == ["None None"] * 2


def test_an_exception_ends_a_rank_whose_future_is_still_open(run):
    lines = run("""
if rank == 0:
    # An earlier fault could end the peer's start-up.
    dist.recv(torch.zeros(1), 1)
    future = dist.barrier(async_op=True).get_future()
    raise KeyError()
try:
    dist.send(torch.zeros(1), 0)
    dist.recv(torch.zeros(1), 0)
except rankwise.AbortedError as error:
    print(error.ranks)
""")
    assert lines == ["(0,)"]


@pytest.mark.parametrize("wait", ["dist.barrier()", "dist.new_group()"])
def test_ctrl_c_ends_a_wait_and_the_peer_hears_why(run, wait):
    lines = run(f"""
if rank == 0:
    # An earlier fault could end the peer's start-up.
    dist.recv(torch.zeros(1), 1)
    signal_soon(signal.SIGINT)
    try:
        {wait}
    except KeyboardInterrupt:
        print("interrupted")
else:
    try:
        dist.send(torch.zeros(1), 0)
        dist.recv(torch.zeros(1), 0)
    except rankwise.AbortedError as error:
        print(error.ranks, "a signal interrupted" in str(error))
""")
    assert lines == ["(0,) True", "interrupted"]


def test_a_signal_handler_may_make_calls_and_destroy_the_group_while_a_call_waits(run):
    lines = run("""
ones, group = torch.ones(1), dist.new_group()
def leave(*_):
    dist.barrier(group)
    dist.destroy_process_group()
    print("left with", ones.item())
    sys.exit()
if rank == 0:
    signal.signal(signal.SIGTERM, leave)
    signal_soon(signal.SIGTERM)
else:
    dist.barrier(group)
dist.all_reduce(ones)
print("ended with", ones.item())
""")
    assert lines == ["ended with 2.0", "left with 2.0"]


def test_a_forked_child_gets_an_error_and_may_end_as_usual(run):
    lines = run("""
dist.barrier(async_op=True).get_future().wait()
if os.fork() == 0:
    try:
        dist.barrier()
    except rankwise.Error as error:
        print("a forked child" in str(error))
    sys.exit()
print(os.wait()[1], dist.barrier())
""")
    assert lines == ["0 None", "0 None", "True", "True"]
