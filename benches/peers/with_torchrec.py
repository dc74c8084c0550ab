"""The whole DLRM job in TorchRec. `torchrec_dlrm.py` is the program that is timed."""

import sys
from collections.abc import Iterator
from pathlib import Path

import whole_job
from worker import Figures, serve
from workload import Workload

# The tuned form gets what `boxps train` does for itself: Python's collector leaves the imports
# alone, and glibc keeps a step's tensors for the next step.
START = {
    "stock": "import torchrec_dlrm",
    "tuned": "import gc; gc.disable(); import torchrec_dlrm; gc.freeze(); gc.enable()",
}
MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(128 << 20)}


def runs(workload: Workload, form: str, variables: dict[str, str]) -> Iterator[Figures]:
    program = [sys.executable, "-c", f"{START[form]}; torchrec_dlrm.main()"]
    precision = ["--precision", workload.settings.precision]
    return whole_job.runs(
        workload,
        lambda files, model: [*program, "train", form, model, *files, *precision],
        lambda files, model: [*program, "score", form, model, *files],
        variables | {"PYTHONPATH": str(Path(__file__).parent)},
    )


def stock_dlrm(workload: Workload) -> Iterator[Figures]:
    return runs(workload, "stock", {})


def tuned_dlrm(workload: Workload) -> Iterator[Figures]:
    return runs(workload, "tuned", MALLOC)


if __name__ == "__main__":
    serve(stock_dlrm, tuned_dlrm)
