import re
from pathlib import Path

import pytest

from helpers import run_python

ROOT = Path(__file__).parent.parent
EXAMPLES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_the_examples_of_a_page_run_in_order_and_print_what_they_say(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(EXAMPLES[page])
    promised = re.findall(r"print\(.*\)  # (.*)", code)
    assert promised
    assert run_python(code).splitlines() == promised
