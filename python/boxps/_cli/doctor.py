"""`boxps doctor`."""

import argparse
import platform
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import boxps
from boxps import _core
from boxps._cli import display
from boxps._cli import options as common
from boxps._engine.engine import engine_of
from boxps._model.precision import gpu_has_bfloat16

HELP = "print the version, and what this machine offers: SIMD, threads, driver and GPUs"


def add_options(parser: argparse.ArgumentParser) -> None:
    common.add_json(parser)


def run(options: argparse.Namespace) -> None:
    native = engine_of(boxps.BoxWrapper(0, device="cpu", sharded=False)).native
    facts: dict[str, Any] = {
        "version": boxps.__version__,
        "python": platform.python_version(),
        "torch": _version_of("torch"),
        "simd": native.simd,
        "bf16": _core.cpu_has_bfloat16(),
        "threads": native.threads,
        "ptx_hash": _core.ptx_hash(),
        **_cuda(),
    }
    if options.json:
        display.print_json(facts)
        return
    print(f"boxps {facts['version']}, Python {facts['python']}, torch {facts['torch'] or 'absent'}")
    print(f"cpu: {facts['threads']} thread(s), SIMD {facts['simd']}, {_bf16(facts)}")
    print(f"kernels: PTX {facts['ptx_hash']}")
    print(
        "driver:",
        facts["cuda_problem"] or f"CUDA {facts['driver']}, {len(facts['devices'])} GPU(s)",
    )
    for gpu in facts["devices"]:
        size = f"{gpu['bytes'] / 2**30:.1f} GiB"
        state = gpu["problem"] or "the kernels load"
        kind = f"{gpu['name']}, compute capability {gpu['capability']}"
        print(f"{gpu['device']}: {kind}, {size}, {_bf16(gpu)}; {state}")


def _bf16(processor: dict[str, Any]) -> str:
    return "bf16" if processor["bf16"] else "no bf16"


def _cuda() -> dict[str, Any]:
    try:
        driver = _core.probe_cuda()
    except boxps.DeviceError as error:
        return {"driver": None, "cuda_problem": str(error), "devices": []}
    devices = [
        {
            "device": f"cuda:{number}",
            "name": gpu.name,
            "capability": f"{gpu.major}.{gpu.minor}",
            "bytes": gpu.bytes,
            "bf16": gpu_has_bfloat16(gpu),
            "problem": _try_to_open(f"cuda:{number}"),
        }
        for number, gpu in enumerate(driver.gpus)
    ]
    return {"driver": driver.version, "cuda_problem": None, "devices": devices}


def _try_to_open(device: str) -> str | None:
    try:
        boxps.BoxWrapper(0, device=device, threads=1, sharded=False).finalize()
    except boxps.DeviceError as error:
        return str(error)
    return None


def _version_of(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
