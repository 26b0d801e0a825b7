"""Finds or compiles the C++ module for this PyTorch. As a script, it prints the module's path.

A module that was built with another release's headers corrupts the heap. So its name has a digest
of all that it depends on, and it is found by no other.
"""

import fcntl
import hashlib
import logging
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch

NATIVE = Path(__file__).parent / "native"
LIBRARY = NATIVE / "librankwise.so.0"
OLDEST = 2, 8
# Those that lay out the classes which the module derives from or whose code it inlines.
HEADERS = [
    "ATen/*.h",
    "ATen/core/**/*.h",
    "c10/core/**/*.h",
    "c10/util/*.h",
    "torch/csrc/distributed/c10d/*.hpp",
    "torch/library.h",
]
FLAGS = ["-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-shared", "-fvisibility=hidden", "-s"]


def release() -> tuple[int, int]:
    major, minor = re.findall(r"\d+", torch.__version__)[:2]
    return int(major), int(minor)


def check_release() -> None:
    if release() < OLDEST:
        raise ImportError(
            f"rankwise's backend needs PyTorch 2.8 or later, and this is {torch.__version__}; "
            "upgrade it, or use `rankwise.Communicator`"
        )


def libraries() -> Path:
    return (Path(torch.__file__).parent / "lib" / "libc10.so").resolve().parent


def headers() -> Path:
    """They are in the package, or beside the libraries that it links to."""
    for prefix in Path(torch.__file__).parent, *libraries().parents[:2]:
        if (prefix / "include/torch/csrc/distributed/c10d/Backend.hpp").is_file():
            return prefix / "include"
    raise RuntimeError(
        f"rankwise needs the C++ headers of PyTorch {torch.__version__} to know which module "
        "fits it, and finds none; install PyTorch whole"
    )


def abi_flag() -> str:
    return f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"


def module_name() -> str:
    # A release's patches and its builds for each device share one. Nightlies and forks don't.
    is_final = re.fullmatch(r"\d+\.\d+\.\d+(\+(cpu|cu|rocm|xpu)[\d.]*)?", torch.__version__)
    build = release() if is_final else (torch.__version__, torch.version.git_version)
    facts = build, abi_flag(), torch.version.debug, platform.machine(), FLAGS
    digest = hashlib.sha256(repr(facts).encode())
    folder = headers()
    theirs = sorted(path for pattern in HEADERS for path in folder.glob(pattern))
    for path in *theirs, *sorted(NATIVE.glob("*.[ch]pp")), NATIVE / "rankwise.h":
        # The one that differs between builds for different devices.
        if path.name != "Config.h":
            digest.update(path.read_bytes())
    return "backend-{}.{}-{}.so".format(*release(), digest.hexdigest()[:16])


def find_or_compile(*flags: str) -> Path:
    name = module_name()
    if (NATIVE / name).is_file():
        return NATIVE / name
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    module = home / "rankwise" / "torch" / name
    try:
        if not module.is_file():
            module.parent.mkdir(parents=True, exist_ok=True)
            with module.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not module.is_file():
                    compile_to(module, flags)
    except OSError as error:
        raise RuntimeError(
            f"rankwise can't compile its module for PyTorch {torch.__version__} into "
            f"{module.parent}: {error}; set XDG_CACHE_HOME to a folder that it may write to"
        ) from error
    return module


def compile_to(module: Path, flags: tuple[str, ...]) -> None:
    compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    advice = "install g++ 11 or later, or name another compiler in CXX"
    if not shutil.which(compiler[0]):
        raise RuntimeError(
            f"rankwise has no module for PyTorch {torch.__version__}, and no `{compiler[0]}` to "
            f"compile one with; {advice}"
        )
    text = "rankwise is compiling its module for PyTorch %s. That takes a minute, once"
    logging.getLogger("rankwise").warning(text, torch.__version__)
    # It appears whole or not at all, even to a host that the lock doesn't reach.
    with tempfile.TemporaryDirectory(dir=module.parent) as folder:
        made = Path(folder) / module.name
        source = [f"-I{NATIVE}", "-isystem", str(headers()), str(NATIVE / "module.cpp")]
        linked = [LIBRARY, *(libraries() / it for it in ["libtorch_cpu.so", "libc10.so"])]
        command = [*compiler, *FLAGS, abi_flag(), *flags, *source, *map(str, linked), f"-o{made}"]
        finished = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if finished.returncode != 0:
            raise RuntimeError(
                f"rankwise's module for PyTorch {torch.__version__} did not compile; {advice}\n"
                f"{shlex.join(command)}\n{finished.stderr[:20_000]}"
            )
        made.replace(module)


if __name__ == "__main__":
    print(find_or_compile("-Wall", "-Wextra", "-Werror"))
