"""Settings of the whole process, which only a command may change."""

import atexit
import ctypes
import gc
import os
import platform
from collections.abc import Mapping

# Each of glibc's variables has a number in `mallopt`.
_MALLOC_NUMBERS = {
    "MALLOC_ARENA_MAX": -8,
    "MALLOC_MMAP_THRESHOLD_": -3,
    "MALLOC_TRIM_THRESHOLD_": -1,
}


def tune_malloc(settings: Mapping[str, int]) -> None:
    """As if the process had started with those variables. One that the user has set stays."""
    if platform.libc_ver()[0] == "glibc":
        for variable, value in settings.items():
            if variable not in os.environ:
                ctypes.CDLL(None).mallopt(_MALLOC_NUMBERS[variable], value)


def begin_imports() -> None:
    """The collector would search torch's objects for cycles again and again."""
    gc.disable()


def end_imports() -> None:
    if not gc.isenabled():
        gc.freeze()
        gc.enable()
        # Or they would never be finalized: files would go unflushed, and Triton would report leaks.
        atexit.register(gc.unfreeze)
