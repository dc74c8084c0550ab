"""Builds and steers the stand-in for NVIDIA's driver, which `driver.cpp` describes.

`make test-standin` builds it. With its folder in LD_LIBRARY_PATH, boxps loads it as it
would the real one.
"""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
KERNELS = HERE.parent.parent / "src" / "device" / "cuda" / "kernels"
FLAGS = [
    *("-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off"),
    *("-fno-strict-aliasing", "-fcf-protection=none", "-Wall", "-Werror", "-Wno-unknown-pragmas"),
    *("-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"),
]


class Controls(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("driver_version", "devices", "capability", "memory_bytes", "seed", "is_eager"),
            *("ignores_stream_waits", "allocations_until_failure", "is_lost", "live_objects"),
            *("live_bytes", "bytes_to_host", "bytes_to_device", "launches", "latest_launch_stream"),
            "context_syncs",
        )
    )


def build(folder, kernels=KERNELS, optimization="-O2"):
    """It is not named libcuda.so.1, so torch does not find it and stays on the CPU."""
    folder.mkdir(parents=True, exist_ok=True)
    compiler = [os.environ.get("CXX", "c++"), optimization, *FLAGS, f"-I{kernels}"]
    subprocess.run([*compiler, *HERE.glob("*.cpp"), "-o", folder / "libcuda.so"], check=True)


def controls():
    """`None` unless the library path leads to the stand-in."""
    try:
        return Controls.in_dll(ctypes.CDLL("libcuda.so"), "standin_controls")
    except (OSError, ValueError):
        return None


if __name__ == "__main__":
    build(Path(sys.argv[1]))
