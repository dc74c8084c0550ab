"""Compiles a module's PTX into a library. The driver runs this when it meets a new text.

Each kernel's object file is kept, so only the kernels that have changed are compiled again.
"""

import fcntl
import hashlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from standin import COMPILER, HERE

from .parse import UnsupportedError, parse_module
from .translate import translate

HEADERS = [HERE / "ptx" / "instructions.h", HERE / "driver" / "kernel.h"]
FLAGS = [
    *("-std=c++17", "-O1", "-fPIC", "-fwrapv", "-ffp-contract=off", "-fno-strict-aliasing"),
    *("-fno-math-errno", "-fno-exceptions", "-fcf-protection=none"),
    # A thread's stack has 16 KiB.
    "-Werror=frame-larger-than=8192",
]


def compile_kernel(source: str, cache: Path) -> Path:
    inputs = [COMPILER, *FLAGS, source, *(header.read_text() for header in HEADERS)]
    target = cache / f"{hashlib.sha256(repr(inputs).encode()).hexdigest()[:24]}.o"
    if not target.exists():
        partial, includes = target.with_suffix(".partial"), [f"-I{one.parent}" for one in HEADERS]
        command = [COMPILER, *FLAGS, *includes, "-c", "-xc++", "-", "-o", str(partial)]
        subprocess.run(command, input=source, text=True, check=True)
        partial.replace(target)
    return target


def compile_module(ptx: str, library: Path) -> None:
    """One process at a time works in the library's folder."""
    cache, partial = library.parent, library.with_suffix(".partial")
    cache.mkdir(exist_ok=True)
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if library.exists():
            return
        sources = sorted(translate(parse_module(ptx)).values(), key=len, reverse=True)
        if not sources:
            raise UnsupportedError("it has no kernel")
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            objects = list(pool.map(lambda source: compile_kernel(source, cache), sources))
        subprocess.run([COMPILER, "-shared", *objects, "-o", partial], check=True)
        partial.replace(library)


if __name__ == "__main__":
    try:
        compile_module(sys.stdin.read(), Path(sys.argv[1]))
    except UnsupportedError as error:
        sys.exit(f"stand-in driver: cannot run this PTX: {error}")
