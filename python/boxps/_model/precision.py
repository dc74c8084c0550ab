"""The precision of a network's training steps. Scoring is in float32, as the stored model's is."""

import warnings

from boxps import _core

FP32, BF16 = PRECISIONS = ("fp32", "bf16")
# Ampere's compute capability.
_FIRST_GPU_WITH_BFLOAT16 = 8


def checked_precision(precision: object) -> str:
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be {' or '.join(PRECISIONS)}, not {precision!r}")
    return str(precision)


def refuse_bfloat16(model: str, precision: str) -> None:
    """For a built-in model."""
    if precision == BF16:
        raise ValueError(
            f"{model} multiplies no matrices, so it takes no --precision bf16; a network does"
        )


def gpu_has_bfloat16(gpu: _core.Gpu) -> bool:
    return gpu.major >= _FIRST_GPU_WITH_BFLOAT16


def warn_if_emulated(ordinal: int | None) -> None:
    """Of that GPU, or else the CPU. It is no error, so that a run can go on anywhere."""
    if ordinal is None:
        name, needed = "this processor", "AVX-512 BF16, AMX or Arm's BF16"
        is_native = _core.cpu_has_bfloat16()
    else:
        gpu = _core.probe_cuda().gpus[ordinal]
        name, needed = gpu.name, f"compute capability {_FIRST_GPU_WITH_BFLOAT16}.0"
        is_native = gpu_has_bfloat16(gpu)
    if not is_native:
        warnings.warn(
            f"{name} has no bfloat16 arithmetic, which needs {needed}; --precision bf16 is "
            "emulated, and may be many times slower than fp32",
            RuntimeWarning,
            stacklevel=1,
        )
