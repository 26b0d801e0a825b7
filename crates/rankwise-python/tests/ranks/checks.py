"""Runs each check of `calls`, `features` and `training`: checks.py FOLDER DEVICE."""

import json
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import calls
import features
import torch
import torch.distributed as dist
import training

import rankwise.torch  # noqa: F401

folder, device = sys.argv[1:]
dist.init_process_group("rankwise", timeout=timedelta(seconds=90))
if device != "cpu":
    torch.set_default_device(device)
findings = {}
for name, check in (vars(calls) | vars(features) | vars(training)).items():
    if name.startswith("check_"):
        try:
            check(dist.get_rank(), dist.get_world_size())
            findings[name] = "passed"
        except Exception:
            findings[name] = traceback.format_exc()
        (Path(folder) / str(dist.get_rank())).write_text(json.dumps(findings))
        dist.barrier()
# With 3 ranks, the end of the program must do it.
if dist.get_world_size() != 3:
    dist.destroy_process_group()
