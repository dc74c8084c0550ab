"""Runs the commands at the top of each example that takes --model."""

import ast
import re
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
from sklearn.metrics import roc_auc_score

pytestmark = pytest.mark.cpu_only

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def follow(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(EXAMPLES)

    def run_commands(name):
        text = ast.get_docstring(ast.parse((EXAMPLES / name).read_text())).replace("\\\n", "")
        printed = ""
        for program, *arguments in map(shlex.split, text.splitlines()[2:]):
            if program == "python":
                monkeypatch.setattr(sys, "argv", arguments)
                runpy.run_path(arguments[0], run_name="__main__")
            else:
                status, out, error = run(*arguments)
                assert status == 0, error
                printed += out
        return printed

    return run_commands


def aucs_of_test(printed):
    return [float(it) for it in re.findall("AUC ([0-9.]+)", re.search("test:.*", printed)[0])]


def test_attention_finds_a_user_s_taste_in_the_history_alone(follow):
    (auc,) = aucs_of_test(follow("din.py"))
    clicks = pyarrow.csv.read_csv("test.csv")["click"].to_numpy()
    assert auc > 0.78
    assert roc_auc_score(clicks, np.loadtxt("scores.txt")) == pytest.approx(auc, abs=1e-3)


def test_the_experts_learn_both_labels_and_need_the_price_for_one(follow):
    printed = follow("mmoe.py")
    click, buy = aucs_of_test(printed)
    assert click > 0.78
    assert buy > 0.78
    assert float(re.search(r"price +([0-9.]+)", printed)[1]) > 0.05


def test_the_products_of_dlrm_find_which_users_like_which_items(follow):
    (auc,) = aucs_of_test(follow("dlrm.py"))
    clicks = pyarrow.csv.read_csv("test.csv")["click"].to_numpy()
    assert auc > 0.78
    assert roc_auc_score(clicks, np.loadtxt("scores.txt")) == pytest.approx(auc, abs=1e-3)


def test_a_user_s_scores_are_dot_products_with_the_exported_vectors(follow, run):
    assert aucs_of_test(follow("two_tower.py"))[0] > 0.78
    table = pyarrow.parquet.read_table("vectors.parquet").sort_by("item").to_pydict()
    Path("ask.csv").write_text("user,item\n" + "".join(f"u0,{it}\n" for it in table["item"]))
    _, out, _ = run("predict", "towers", "ask.csv", "--model", "examples/two_tower.py:TwoTower")
    scores, vectors = np.array(out.split(), float), np.array(table["vector"])
    logits = np.log(scores / (1 - scores))
    user = np.linalg.lstsq(vectors, logits, rcond=1e-5)[0]
    assert vectors.shape == (60, 16)
    assert logits.std() > 1
    assert np.allclose(vectors @ user, logits, atol=1e-3)
