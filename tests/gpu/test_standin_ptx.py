"""The stand-in's instructions, as NVRTC writes them, against NumPy and Python's integers."""

import ctypes
import runpy
from ctypes import byref, c_void_p
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import standin
from helpers import run_python
from standin.ptx.parse import UnsupportedError, parse_module
from standin.ptx.translate import translate
from standin.streams import call

pytestmark = pytest.mark.standin

THREADS = 64
random = np.random.default_rng(0)
# Each thread has its own x, y, a and b. Only a and b are integers.
X = np.r_[0.5, 1.5, 2.5, -2.5, 0, 1e30, -1e30, np.inf, random.normal(0, 9, THREADS - 8)]
Y = np.r_[np.nan, random.uniform(0.01, 50, THREADS - 1)]
A, B = random.integers(1, 2**64, (2, THREADS), np.uint64)
B >>= np.arange(THREADS, dtype=np.uint64) % 56
F, G, LANES = np.float32(X), np.float32(Y), np.arange(THREADS)


def each(function):
    return [function(int(a), int(b)) for a, b in zip(A, B, strict=True)]


def signed(value, bits):
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def low(value):
    return value % 2**32


def rounded_down(exact):
    nearest = np.float32(float(exact))
    return (
        nearest if Fraction(float(nearest)) <= exact else np.nextafter(nearest, -np.float32("inf"))
    )


def shuffled(source):
    return A[source].astype(np.uint32)


def ptx(type, instruction, *operands):
    places = ", ".join(f"%{n}" for n in range(1 + len(operands)))
    inputs = ", ".join(f'"r"((unsigned)({operand}))' for operand in operands)
    return f'[&] {{ {type} r; asm("{instruction} {places};" : "=r"(r) : {inputs}); return r; }}()'


EXACT = {
    "x / y + sqrt(y) * fabs(x) - 1 / y": lambda: X / Y + np.sqrt(Y) * np.abs(X) - 1 / Y,
    "fmin(-x, y) + fmax(y, x)": lambda: np.fmin(-X, Y) + np.fmax(Y, X),
    "copysign(y, x)": lambda: np.copysign(Y, X),
    "rint(x) + 3 * floor(x) + 9 * ceilf(f) + trunc(x)": lambda: (
        np.rint(X) + 3 * np.floor(X) + 9 * np.ceil(F) + np.trunc(X)
    ),
    "__saturatef(f) + __saturatef(g)": lambda: F.clip(0, 1) + np.nan_to_num(G).clip(0, 1),
    "__double2int_rn(x)": lambda: np.rint(X).clip(-(2**31), 2**31 - 1),
    "(unsigned)f": lambda: np.trunc(np.float64(F)).clip(0, 2**32 - 1),
    "__ull2float_rz(a)": lambda: each(lambda a, b: rounded_down(Fraction(a))),
    "__fmaf_rd(a % 99991, b % 99989, 0.25f)": lambda: each(
        lambda a, b: rounded_down((a % 99991) * (b % 99989) + Fraction(1, 4))
    ),
    "(x < y) + 2 * !(x >= y) + 4 * (x != y) + 8 * isfinite(x)": lambda: (
        (X < Y) + 2 * ~(X >= Y) + 4 * (X != Y) + 8 * np.isfinite(X)
    ),
    "job.numbers[b % 4] + TABLE[a % 4]": lambda: each(lambda a, b: 1 + b % 4 + 10 * (a % 4)),
}
CLOSE = {
    "expf(f)": (lambda: np.exp(F), 4e-7),
    "logf(g)": (lambda: np.log(G), 4e-7),
    "__log2f(g)": (lambda: np.log2(G), 4e-7),
    "log(y)": (lambda: np.log(Y), 1e-15),
    "exp(x)": (lambda: np.exp(X), 1e-15),
    "pow(y, 1.7)": (lambda: Y**1.7, 1e-15),
}
WHOLE = {
    "a / b + a % 1000003": lambda: each(lambda a, b: a // b + a % 1000003),
    "(long long)a / (long long)(b / 2)": lambda: each(
        lambda a, b: int(Fraction(signed(a, 64), b // 2))
    ),
    "__umul64hi(a, b)": lambda: each(lambda a, b: a * b >> 64),
    "__mul64hi(a, b)": lambda: each(lambda a, b: signed(a, 64) * signed(b, 64) >> 64),
    "(long long)(int)a * (int)b": lambda: each(lambda a, b: signed(a, 32) * signed(b, 32)),
    "(int)a >> b % 32": lambda: each(lambda a, b: signed(a, 32) >> b % 32),
    "__clzll(b) + 100 * __popcll(a)": lambda: each(
        lambda a, b: 64 - b.bit_length() + 100 * a.bit_count()
    ),
    "__brev(a)": lambda: each(lambda a, b: int(f"{low(a):032b}"[::-1], 2)),
    "__funnelshift_l(a, a >> 32, b)": lambda: each(lambda a, b: low(a << b % 32 >> 32)),
    "__byte_perm(a, a >> 32, 0x1357)": lambda: each(
        lambda a, b: low(int.from_bytes(a.to_bytes(8, "little")[1::2]))
    ),
    ptx("int", "bfe.s32", "a", "b % 20", 7): lambda: each(lambda a, b: signed(a >> b % 20, 7)),
    ptx("unsigned", "bfi.b32", "a", "b", 8, 4): lambda: each(
        lambda a, b: low(b) & ~0xF00 | a % 16 << 8
    ),
    "((const signed char*)job.a)[8 * i + 1]": lambda: A.view(np.int8)[1::8],
    "__ldg((const unsigned short*)job.a + 4 * i)": lambda: A.view(np.uint16)[::4],
    "__shfl_up_sync(~0u, (unsigned)a, 3, 8)": lambda: shuffled(LANES - 3 * (LANES % 8 >= 3)),
    "__shfl_down_sync(~0u, (unsigned)a, 3, 16)": lambda: shuffled(LANES + 3 * (LANES % 16 < 13)),
    "__shfl_xor_sync(~0u, a, 5)": lambda: A[LANES ^ 5],
    "__shfl_sync(~0u, (unsigned)a, 10, 8)": lambda: shuffled(LANES // 8 * 8 + 2),
    "__ballot_sync(~0u, i == 33) + __any_sync(~0u, i == 3) + 4 * __all_sync(~0u, i)": lambda: (
        np.where(LANES < 32, 1, 6)
    ),
    "__match_any_sync(~0u, (u64)(i / 4) << 40)": lambda: 15 << LANES % 32 // 4 * 4,
    "__syncthreads_count(i > 9) + 100 * __syncthreads_or(i == 40)": lambda: [154] * THREADS,
    "__syncthreads_and(i) + 2 * __syncthreads_and(a != 0)": lambda: [2] * THREADS,
    "atomically(a)": lambda: [int(A.max()) + 2**32 - 1 + THREADS % 10 + 7] * THREADS,
}
SOURCE = """
typedef unsigned long long u64;
struct Job { const double *x, *y; const u64 *a, *b; double* out; float numbers[4]; };
__constant__ float TABLE[4] = {0, 10, 20, 30};
__device__ u64 atomically(u64 a) {
    __shared__ u64 most;
    __shared__ unsigned words[3];
    if (threadIdx.x == 0) most = words[0] = words[1] = 0;
    __syncthreads();
    atomicMax(&most, a), atomicOr(words, 1u << threadIdx.x % 32);
    atomicInc(words + 1, 9), atomicExch(words + 2, 7);
    __threadfence();
    __syncthreads();
    return most + ((volatile unsigned*)words)[0] + words[1] + words[2];
}
extern "C" __global__ void cases(const Job job) {
    const unsigned i = threadIdx.x;
    const double x = job.x[i], y = job.y[i];
    const float f = x, g = y;
    const u64 a = job.a[i], b = job.b[i];
    STATEMENTS
}
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Each expression's value in each thread."""
    expressions, folder = [*EXACT, *CLOSE, *WHOLE], tmp_path_factory.mktemp("kernels")
    statements = (
        f"(({'u64' if text in WHOLE else 'double'}*)job.out)[{n * THREADS} + i] = {text};"
        for n, text in enumerate(expressions)
    )
    (folder / "kernels.cu").write_text(SOURCE.replace("STATEMENTS", "\n".join(statements)))
    tool = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "kernels.py"))
    tool["compile_kernels"].__globals__["FOLDER"] = folder
    module, kernel, out = c_void_p(), c_void_p(), np.zeros((len(expressions), THREADS))
    call("cuModuleLoadData", byref(module), tool["compile_kernels"]().encode())
    call("cuModuleGetFunction", byref(kernel), module, b"cases")
    addresses = np.uint64([array.ctypes.data for array in (X, Y, A, B, out)])
    job = (ctypes.c_char_p * 1)(addresses.tobytes() + np.float32([1, 2, 3, 4]).tobytes())
    call("cuLaunchKernel", kernel, 1, 1, 1, THREADS, 1, 1, 0, None, job, None)
    call("cuStreamSynchronize", None)
    call("cuModuleUnload", module)
    return dict(zip(expressions, out, strict=True))


@np.errstate(all="ignore")
def test_floats(results):
    for text, expected in EXACT.items():
        np.testing.assert_array_equal(results[text], expected(), text)
    for text, (expected, tolerance) in CLOSE.items():
        np.testing.assert_allclose(results[text], expected(), tolerance, err_msg=text)


def test_integers_and_meetings(results):
    for text, expected in WHOLE.items():
        assert results[text].view(np.uint64).tolist() == [int(n) % 2**64 for n in expected()], text


def kernel_of(body):
    return f""".visible .entry k() {{
        .reg .b32 %r<3>; .reg .b64 %rd<2>; .reg .f32 %f<2>; .reg .pred %p<2>;
        .shared .align 4 .b8 first[16]; .shared .align 4 .b8 second[16];
        {body}
        ret;
    }}"""


@pytest.mark.parametrize(
    ("instruction", "message"),
    [
        ("sad.u32 %r1, %r1, %r2, %r2", "unknown instruction"),
        ("add.cc.u32 %r1, %r1, %r2", "unknown instruction"),
        ("ld.global.v8.u32 %r1, [%rd1]", "unknown modifier .v8"),
        ("mov.u32 %r1, %smid", "unknown name %smid"),
        ("atom.global.add.f32 %f1, [%rd1], %f1", "a float atomic"),
    ],
)
def test_what_cannot_run_is_named(instruction, message):
    with pytest.raises(UnsupportedError) as error:
        translate(parse_module(kernel_of(f"{instruction};")))
    assert str(error.value).startswith(f"in k, `{instruction}`: {message}")


def test_a_kernel_is_translated_alike_whatever_else_its_module_has():
    text = standin.PTX.read_text()
    changed = text.replace("$L__BB", "$L__BB9") + kernel_of("")
    assert translate(parse_module(text)).items() < translate(parse_module(changed)).items()


# It gives the status of a child that runs the kernel.
LAUNCH = """
    import ctypes, os, sys
    if os.fork() == 0:
        os.dup2(1, 2)
        driver, module, kernel = ctypes.CDLL("libcuda.so"), ctypes.c_void_p(), ctypes.c_void_p()
        driver.cuCtxPushCurrent_v2(None)
        if status := driver.cuModuleLoadData(ctypes.byref(module), sys.argv[1].encode()):
            os._exit(status)
        driver.cuModuleGetFunction(ctypes.byref(kernel), module, b"k")
        driver.cuLaunchKernel(kernel, 1, 1, 1, 32, 1, 1, 0, None, None, None)
        os._exit(driver.cuCtxSynchronize())
    print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
TRAP_IF_ZERO = "setp.eq.u32 %p1, %r1, 0; @%p1 trap;"
BRANCHES = "$T: .branchtargets $A, $B; brx.idx 1, $T; $A: trap; $B:"


@pytest.mark.parametrize(
    ("body", "ending"),
    [
        (f"{TRAP_IF_ZERO} ld.shared.u32 %r1, [first+12]; {TRAP_IF_ZERO} {BRANCHES}", "0"),
        ("st.shared.u32 [first+16], 0;", "outside its array in shared memory, in k\n-6"),
        ("cvta.shared.u64 %rd1, second; st.u32 [%rd1+-4], 0;", "shared memory, in k\n-6"),
        ("sad.u32 %r1, %r1, %r2, %r2;", "unknown instruction\n218"),
    ],
    ids=["garbage", "overrun", "underrun", "unknown"],
)
def test_memory_starts_as_garbage_and_has_bounds(body, ending):
    assert f"\n{run_python(LAUNCH, kernel_of(body))}".endswith(f"{ending}\n")
