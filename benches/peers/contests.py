"""What is measured against what. `docs/reference/performance.md` describes each job."""

from dataclasses import dataclass, field, replace
from typing import Any

from workload import Settings


@dataclass(frozen=True)
class Side:
    """A process, which runs `with_<contestant>.py`, or the program in `limit.rs`."""

    contestant: str
    job: str
    settings: Settings = field(default_factory=Settings)


@dataclass(frozen=True)
class Row:
    """One line of the report: a figure of ours, and the peer's figure to set it against."""

    title: str
    ours: str
    theirs: str | None = None


@dataclass(frozen=True)
class Contest:
    workload: str
    rows: list[Row]
    ours: Side
    theirs: Side | None = None
    # A warm job keeps its process between runs, and its first run is not counted.
    is_warm: bool = False
    has_limit: bool = True

    @property
    def sides(self) -> dict[str, Side]:
        limit = replace(self.ours, contestant="limit") if self.has_limit else None
        sides = {"ours": self.ours, "theirs": self.theirs, "limit": limit}
        return {role: side for role, side in sides.items() if side}


def against(
    peer: str, job: str, rows: list[Row], workload: str = "zipf", **settings: Any
) -> Contest:
    ours, theirs = (Side(name, job, Settings(**settings)) for name in ("boxps", peer))
    return Contest(workload, rows, ours, theirs, is_warm=job not in ("load", "regression", "fm"))


def step(workload: str, dim: int) -> Contest:
    rows = [
        Row(f"Step, {workload}, dim {dim} (M keys/s)", "step", "step"),
        Row("The same, against row-wise AdaGrad alone", "step", "adagrad"),
        Row(f"Warm pass from raw keys, {workload}, dim {dim} (M keys/s)", "pass", "step"),
    ]
    return against("fbgemm", "step", rows, workload, dim=dim)


def module(peer: str, workload: str) -> Contest:
    rows = [Row(f"Step of boxps.nn from raw ids, {workload} (M keys/s)", "step", "step")]
    settings = Settings(batches=32 if workload == "bags" else 128)
    sides = Side("boxps", "module", settings), Side(peer, "step", settings)
    return Contest(workload, rows, *sides, is_warm=True, has_limit=False)


def against_itself(title: str, **settings: int) -> Contest:
    rows = [
        Row(f"{name}, {title} (M keys/s)", key, key)
        for name, key in [("Step", "step"), ("Warm pass", "pass")]
    ]
    ours, usual = Side("boxps", "step", Settings(**settings)), Side("boxps", "step")
    return Contest("zipf", rows, ours, usual, is_warm=True, has_limit="keys" in settings)


def half_precision(workload: str, dim: int) -> Contest:
    rows = [Row(f"Step in float16, {workload}, dim {dim} (M keys/s)", "step", "step")]
    half, full = (Side("boxps", "step", Settings(dim, dtype=it)) for it in ("float16", "float32"))
    return Contest(workload, rows, half, full, is_warm=True, has_limit=False)


def memory(dim: int, dtype: str) -> Contest:
    title = f"million keys, dim {dim}, {dtype} (bytes/key)"
    rows = [Row(f"Table of {n} {title}", f"{n} million") for n in (7, 10, 13)]
    ours = Side("boxps", "table_memory", Settings(dim, dtype=dtype))
    return Contest("zipf", rows, ours, has_limit=False)


def dlrm(form: str, precision: str) -> Contest:
    title = f"DLRM from Parquet to a saved model, {precision}, {form} TorchRec"
    rows = [
        Row(f"{title} (k records/s)", "speed", "speed"),
        Row("Its whole process (s)", "seconds", "seconds"),
        Row("Its peak memory (MB)", "peak", "peak"),
        Row("Its test AUC", "auc", "auc"),
    ]
    settings = Settings(precision=precision)
    sides = Side("boxps", "dlrm", settings), Side("torchrec", f"{form}_dlrm", settings)
    return Contest("zipf", rows, *sides, has_limit=False)


_SMALL = [Row("Step, batches of 32 (M keys/s)", "step", "step")]
_RAW = [Row("Raw-key pull and push (M keys/s)", "speed", "speed")]
_LOAD = [
    Row("MultiSlot load (MB/s)", "speed", "speed"),
    Row("Memory after the load (bytes/record)", "bytes", "bytes"),
    Row("Memory after begin_pass, new rows included (bytes/record)", "bytes with rows"),
]
_REGRESSION = [
    Row("Logistic regression from text (k records/s)", "speed", "speed"),
    Row("Its progressive log loss", "log_loss", "log_loss"),
]
_FM = [
    Row("FM from text, against the first release (k records/s)", "speed", "speed"),
    Row("Its progressive log loss", "log_loss", "log_loss"),
]
_DNN = [
    Row("DNN from raw keys (k records/s)", "speed", "speed"),
    Row("Its time outside torch (%)", "sparse"),
]
_DNN_BF16 = [replace(row, title=row.title.replace(" (", ", in bfloat16 (")) for row in _DNN]
_DNN_JOB = [
    Row("DNN job from text, bfloat16 against float32 (k records/s)", "speed", "speed"),
    Row("Its progressive AUC", "auc", "auc"),
]

CONTESTS = {
    "dlrm": dlrm("tuned", "fp32"),
    "dlrm-bf16": dlrm("tuned", "bf16"),
    "dlrm-stock": dlrm("stock", "fp32"),
    "dlrm-stock-bf16": dlrm("stock", "bf16"),
    **{
        f"{workload}{dim}": step(workload, dim)
        for workload in ("zipf", "uniform", "bags")
        for dim in (16, 64)
    },
    **{
        f"nn-{peer}-{workload}": module(peer, workload)
        for peer in ("fbgemm", "torch")
        for workload in ("zipf", "uniform", "bags")
    },
    "raw": against("tfra", "raw", _RAW, batches=128),
    "load": against("paddle", "load", _LOAD),
    "lr": against("vw", "regression", _REGRESSION),
    "fm": replace(against("release", "fm", _FM), has_limit=False),
    "large": against_itself("in a table of 50 million keys", keys=50_000_000),
    "threads": against_itself("16 threads", threads=16),
    "small": replace(against("fbgemm", "step", _SMALL, batch=32, batches=8192), has_limit=False),
    "dnn": replace(against("dense_part", "dnn", _DNN), has_limit=False),
    "dnn-bf16": replace(against("dense_part", "dnn", _DNN_BF16, precision="bf16"), has_limit=False),
    "dnn-job-bf16": Contest(
        "zipf",
        _DNN_JOB,
        Side("boxps", "dnn_job", Settings(precision="bf16")),
        Side("boxps", "dnn_job"),
        has_limit=False,
    ),
    **{f"half{dim}": half_precision("zipf", dim) for dim in (16, 64)},
    "half-uniform": half_precision("uniform", 64),
    "memory": memory(16, "float32"),
    "memory64": memory(64, "float32"),
    "memory-half": memory(16, "float16"),
    "memory-half64": memory(64, "float16"),
}
