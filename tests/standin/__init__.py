"""Builds and steers the stand-in for NVIDIA's driver, which `driver/driver.h` describes.

`make test-standin` builds it. With its folder in LD_LIBRARY_PATH, boxps loads it as it
would the real one.
"""

import ctypes
import fcntl
import hashlib
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
PTX = HERE.parent.parent / "src" / "device" / "cuda" / "kernels" / "kernels.ptx"
COMPILER = os.environ.get("CXX", "c++")
FLAGS = [
    *("-std=c++17", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-fcf-protection=none"),
    *("-Wall", "-Werror", "-pthread"),
]


class Controls(ctypes.Structure):
    """The twin of the struct in `driver/controls.h`, which describes each field."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("driver_version", "devices", "capability", "memory_bytes", "seed", "is_eager"),
            *("allocations_until_failure", "is_lost"),
            *("pauses_other_threads", "ignored_wait_kind"),
            *("live_objects", "live_bytes", "bytes_to_host", "bytes_to_device", "launches"),
            *("latest_launch_stream", "context_syncs", "host_waits", "main_thread_waits"),
            *("graph_launches", "paused_threads", "wait_kinds"),
        )
    )


def build(folder: Path, ptx: Path | None = PTX) -> None:
    """Also compiles `ptx`, so that no test waits for that. What is up to date is kept.

    It is not named libcuda.so.1, so torch does not find it and stays on the CPU.
    """
    folder.mkdir(parents=True, exist_ok=True)
    library, stamp = folder.resolve() / "libcuda.so", folder / "stamp"
    translator = ["env", f"PYTHONPATH={HERE.parent}", sys.executable, "-m", "standin.ptx.library"]
    command = [COMPILER, *FLAGS, f"-DTRANSLATOR={json.dumps(shlex.join(translator))}"]
    sources = sorted([*HERE.glob("driver/*.*"), *HERE.glob("ptx/*.*")])
    digest = hashlib.sha256(repr([command, *map(Path.read_text, sources)]).encode()).hexdigest()
    with stamp.open("a+") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if stamp.read_text() != digest or not library.exists():
            for module in folder.glob("kernels/*.so"):
                module.unlink()
            # As one file, the standard headers are read once.
            whole = "".join(f'#include "{one}"\n' for one in sources if one.suffix == ".cpp")
            command += ["-xc++", "-", "-ldl", "-o", str(library)]
            subprocess.run(command, input=whole, text=True, check=True)
            stamp.write_text(digest)
    if ptx and not ctypes.CDLL(str(library)).standin_compile(ptx.read_bytes()):
        raise RuntimeError(f"the stand-in cannot run {ptx}")


def controls() -> Controls | None:
    """`None` unless the library path leads to the stand-in."""
    try:
        return Controls.in_dll(ctypes.CDLL("libcuda.so"), "standin_controls")
    except (OSError, ValueError):
        return None


def reset_wait_kinds(*, keep_numbers: bool = False) -> None:
    """Kinds of wait, and the streams made from now on, are numbered from 0 again.

    With `keep_numbers`, a job that is run again finds its kinds under the same numbers, in
    whatever order its threads reach them.
    """
    ctypes.CDLL("libcuda.so").standin_reset_wait_kinds(keep_numbers)


def wait_kinds() -> list[str]:
    """Who has waited for which stream, in the order that `ignored_wait_kind` counts in."""
    describe = ctypes.CDLL("libcuda.so").standin_describe_wait_kind
    describe.restype = ctypes.c_char_p
    return [describe(number).decode() for number in range(controls().wait_kinds)]


if __name__ == "__main__":
    build(Path(sys.argv[1]))
