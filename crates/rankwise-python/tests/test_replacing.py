"""`RANKWISE_REPLACE=gloo`, for programs that never import rankwise."""

import os
import subprocess
import sys

import pytest
from launching import PATIENCE, torchrun

NOTICE = 'rankwise stands in for "gloo"'


def run(program, replace):
    environment = os.environ | {"RANKWISE_REPLACE": replace}
    command = [sys.executable, "-c", program]
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=PATIENCE
    )


@pytest.mark.each_release
def test_each_request_for_gloo_gets_rankwise_and_the_log_says_so_once():
    program = """
import datetime, torch, torch.distributed as dist
for asked in "gloo", "cpu:gloo", None:
    dist.init_process_group(asked, store=dist.HashStore(), rank=0, world_size=1)
    for group in dist.group.WORLD, dist.new_group(backend=dist.Backend.GLOO):
        dist.all_reduce(torch.ones(1), group=group)
        dist.monitored_barrier(group, datetime.timedelta(seconds=60))
        assert group._get_sequence_number_for_group() == 2 and group.name() == "gloo"
        assert not isinstance(group._get_backend(torch.device("cpu")), dist.ProcessGroupGloo)
    print(dist.get_backend())
    dist.destroy_process_group()
"""
    finished = run(program, ' "Gloo"\r')
    assert finished.stdout.split()[:2] == ["gloo", "cpu:gloo"], finished.stderr
    assert finished.returncode == 0 and finished.stderr.count(NOTICE) == 1, finished.stderr


@pytest.mark.each_release
def test_without_it_nothing_is_loaded_and_a_wrong_value_is_named():
    program = "import sys, torch; print([it for it in sys.modules if 'rankwise' in it])"
    assert run(program, "").stdout == "['_rankwise_autoload']\n"
    assert "RANKWISE_REPLACE: 'nccl' won't do" in run(program, "nccl").stderr


@pytest.mark.parametrize("names", [["accelerate", "trainer"], ["lightning"]])
def test_frameworks_reach_gloos_weights(names, monkeypatch):
    gloo, expected = torchrun(2, "unchanged.py", *names)
    assert sorted(expected) == [0, 1] and expected[0].pop("is_gloo"), gloo.stderr
    monkeypatch.setenv("RANKWISE_REPLACE", "gloo")
    ours, found = torchrun(2, "unchanged.py", *names)
    assert ours.returncode == 0 and ours.stderr.count(NOTICE) == 1, ours.stderr
    # A sum of two floats has the same bits in either order.
    assert found == {rank: expected[0] | {"is_gloo": False} for rank in range(2)}
