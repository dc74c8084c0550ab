import re
from pathlib import Path

import pytest

from helpers import run_python

pytestmark = pytest.mark.heavy

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name):
    return run_python(
        f"import runpy; runpy.run_path({str(EXAMPLES / name)!r}, run_name='__main__')",
        uses_torch=True,
    )


def test_the_custom_model_learns_and_needs_the_ad_more_than_the_user():
    output = run("custom_model.py")
    assert float(re.search("test AUC (.*)", output)[1]) > 0.72
    assert re.findall("(.*) is worth", output) == ["ad", "site", "user"]


def test_the_join_network_gains_from_page_views_and_each_key_counts_once():
    *_, last_pass, shows = run("join_and_update.py").splitlines()
    join, update = map(float, re.findall("AUC ([0-9.]+)", last_pass))
    assert last_pass.startswith("pass 3: 10000 page views")
    assert join > update + 0.03 > 0.75
    assert shows == f"{3 * 10_000 * 3 * 2} shows"
