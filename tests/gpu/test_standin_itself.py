"""The stand-in catches mistakes that are planted in the PTX that ships."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import standin
from helpers import multislot_text, random_records

pytestmark = pytest.mark.standin

AGAINST_THE_CPU = """
import ctypes, sys, boxps, helpers
records, ptx = sys.argv[1:]
ctypes.CDLL("libcuda.so").standin_replace_ptx(text := open(ptx, "rb").read())
fingerprints = set()
for device in ("cpu", "cuda"):
    box = boxps.BoxWrapper(5, device=device)
    data = boxps.BoxPSDataset(box)
    data.init(use_var=[boxps.Slot("a"), boxps.Slot("b")], filelist=[records], batch_size=150)
    data.load_into_memory()
    helpers.train(box, data)
    fingerprints.add(box.table.fingerprint())
sys.exit("wrong result" if len(fingerprints) > 1 else 0)
"""
WRONG_RESULT = {"wrong result", "must be finite"}
# The kernel, an instruction's pattern, what it becomes, and how the stand-in may end.
MISTAKES = {
    "none": (None, None, None, {0}),
    "barrier": ("pull", r"bar\.sync\s+0;", "", {-signal.SIGSEGV, *WRONG_RESULT}),
    "overrun": (
        "pull",
        r"(st\.(?:global\.)?(?:v\d\.)?f32\s+\[%\w+)(?:\+\d+)?",
        r"\1+4080",
        {-signal.SIGSEGV},
    ),
    "alignment": ("pull", r"(ld\.\S*v4\S*\s+\{.*\}, \[%\w+)\]", r"\1+4]", {-signal.SIGILL}),
    "mask": ("update", r"((?:shfl|vote|bar\.warp)\.sync.*\s)\S+;", r"\1 1;", {"outside its mask"}),
}


def planted(kernel, pattern, replacement):
    text = standin.PTX.read_text()
    if kernel is None:
        return text
    body = re.search(rf"\.entry {kernel}\(.*?^\}}", text, re.S | re.M)[0]
    faulty, count = re.subn(pattern, replacement, body)
    assert count > 0
    return text.replace(body, faulty)


@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_stand_in_catches_a_planted_mistake(tmp_path, write, mistake):
    *edit, outcomes = MISTAKES[mistake]
    (ptx := tmp_path / "kernels.ptx").write_text(planted(*edit))
    records = write(multislot_text(random_records(0, 400, keys=30_000)))
    command = [sys.executable, "-c", AGAINST_THE_CPU, records, ptx]
    paths = [Path(__file__).parents[1], *os.environ.get("PYTHONPATH", "").split(":")]
    environment = os.environ | {"PYTHONPATH": ":".join(map(str, paths))}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, cwd=tmp_path)
    is_named = any(outcome in done.stderr for outcome in outcomes if isinstance(outcome, str))
    assert is_named or done.returncode in outcomes, (done.returncode, done.stderr)
