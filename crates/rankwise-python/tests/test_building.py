"""Which module the backend loads, and how it compiles one."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from launching import PATIENCE

import rankwise
from rankwise.torch import _building


@pytest.fixture
def unknown_release(monkeypatch, tmp_path):
    monkeypatch.setattr(torch, "__version__", torch.__version__ + ".dev1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def compiler(monkeypatch, folder, script):
    (path := folder / "compiler").write_text(f"#!/bin/bash\n{script}\n")
    path.chmod(0o755)
    monkeypatch.setenv("CXX", str(path))


@pytest.mark.each_release
def test_the_wheel_has_a_module_for_this_release():
    assert _building.find_or_compile().is_relative_to(rankwise.__path__[0])


def test_a_module_is_named_by_its_release_and_its_headers(monkeypatch, tmp_path):
    def name(version):
        monkeypatch.setattr(torch, "__version__", version)
        return _building.module_name()

    assert name("2.14.0") == name("2.14.1+cu130") == name("2.14.1+cpu")
    others = ["2.14.0", "2.15.0", "2.14.0.dev20260101", "2.14.0a0+git123", "2.14.0+vendor"]
    assert len(set(map(name, others))) == len(others)
    monkeypatch.setattr(_building, "headers", lambda: tmp_path)
    (header := tmp_path / "c10/core/TensorImpl.h").parent.mkdir(parents=True)
    assert len({(header.write_text(it), name("2.14.0")) for it in ["int a;", "int b;"]}) == 2


def test_ranks_that_start_together_compile_once(unknown_release, monkeypatch, tmp_path):
    runs = tmp_path / "runs"
    compiler(
        monkeypatch, tmp_path, f'echo >>{runs}; out=${{!#}}; sleep 1; echo whole >"${{out#-o}}"'
    )
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: _building.find_or_compile().read_text(), range(8)))
    assert found == ["whole\n"] * 8 and runs.read_text() == "\n"


def test_each_failure_says_what_to_do_and_leaves_no_module(unknown_release, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(RuntimeError, match=r"no `no-such-compiler`.*install g\+\+"):
        _building.find_or_compile()
    compiler(monkeypatch, tmp_path, 'out=${!#}; echo half >"${out#-o}"; echo too old >&2; exit 1')
    with pytest.raises(RuntimeError, match=r"(?s)did not compile.*too old"):
        _building.find_or_compile()
    assert not list(tmp_path.rglob("*.so"))
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    with pytest.raises(RuntimeError, match="set XDG_CACHE_HOME"):
        _building.find_or_compile()


def test_an_older_pytorch_is_refused():
    program = "import torch; torch.__version__ = '2.7.1'; import rankwise.torch"
    finished = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, timeout=PATIENCE
    )
    assert b"needs PyTorch 2.8 or later, and this is 2.7.1; upgrade" in finished.stderr
