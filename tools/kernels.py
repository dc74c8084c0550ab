"""Compiles the CUDA kernels to the PTX that the crate embeds. No GPU is needed.

With --check it writes nothing, and fails if that PTX is stale, if it does not assemble for some
GPU, or if it spills registers there.
"""

import argparse
import ctypes
import platform
import re
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path
from tempfile import TemporaryDirectory

FOLDER = Path(__file__).parent.parent / "src" / "device" / "cuda" / "kernels"
PTX = FOLDER / "kernels.ptx"
# Without fused multiply-adds, a GPU rounds as the CPU does.
OPTIONS = ["--gpu-architecture=compute_70", "--std=c++17", "--fmad=false", f"-I{FOLDER}"]
ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"]


def installed(package: str, file: str) -> str:
    """pyproject.toml pins both tools: a newer NVRTC writes PTX that older drivers refuse."""
    return str(distribution(package).locate_file(f"nvidia/{file}"))


def compile_kernels() -> str:
    ctypes.CDLL(installed("nvidia-cuda-nvrtc-cu12", "cuda_nvrtc/lib/libnvrtc-builtins.so.12.0"))
    nvrtc = ctypes.CDLL(installed("nvidia-cuda-nvrtc-cu12", "cuda_nvrtc/lib/libnvrtc.so.12"))
    program = ctypes.c_void_p()
    source = (FOLDER / "kernels.cu").read_bytes()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"kernels.cu", 0, None, None)

    def text(kind: str) -> str:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer)
        return buffer.value.decode()

    options = (ctypes.c_char_p * len(OPTIONS))(*(option.encode() for option in OPTIONS))
    if nvrtc.nvrtcCompileProgram(program, len(OPTIONS), options) or text("ProgramLog").strip():
        raise SystemExit(text("ProgramLog") or "NVRTC failed")
    return text("PTX")


def assemble(architecture: str) -> None:
    ptxas = installed("nvidia-cuda-nvcc-cu12", "cuda_nvcc/bin/ptxas")
    with TemporaryDirectory() as folder:
        command = [ptxas, "-v", f"-arch={architecture}", str(PTX), "-o", f"{folder}/kernels.cubin"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    spills = re.findall(r"(\d+) bytes (?:spill|stack frame)", done.stderr)
    if done.returncode or set(spills) != {"0"}:
        raise SystemExit(
            f"the kernels fail to assemble, or spill, for {architecture}:\n{done.stderr}"
        )
    most = max(map(int, re.findall(r"Used (\d+) registers", done.stderr)))
    print(f"{architecture}: no spills, at most {most} registers")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    is_check = parser.parse_args().check
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        print("the kernels can be compiled and checked only on x86-64 Linux", file=sys.stderr)
        raise SystemExit(0 if is_check else 1)
    ptx = compile_kernels()
    if not is_check:
        PTX.write_text(ptx)
    elif ptx != PTX.read_text():
        raise SystemExit(f"{PTX.name} is stale; run: make kernels")
    for architecture in ARCHITECTURES:
        assemble(architecture)


if __name__ == "__main__":
    main()
