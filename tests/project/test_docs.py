import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import boxps
from boxps._cli import make_parser, train, train_options
from boxps.trainer import Job
from helpers import free_addresses, run_python

ROOT = Path(__file__).parents[2]
TEXTS = {
    page.relative_to(ROOT).as_posix(): page.read_text()
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
}
BLOCK = re.compile(r"^```(\w+)( [^\n]*)?\n(.*?)^```", re.DOTALL | re.MULTILINE)
# Each page's blocks, as their language and their text. One with a title has a test of its own.
PAGES = {
    page: [(language, code) for language, title, code in BLOCK.findall(text) if not title]
    for page, text in TEXTS.items()
}
TUTORIAL = PAGES.pop("docs/guide/tutorial.md")
FOLDERS = (
    ".ci",
    ".github",
    "benches",
    "docs",
    "examples",
    "fuzz",
    "python",
    "src",
    "tests",
    "tools",
)


def written_in(language):
    texts = {
        page: [text for kind, text in blocks if kind == language] for page, blocks in PAGES.items()
    }
    return {page: found for page, found in texts.items() if found}


def promised(code):
    return re.findall(r"print\(.*\)  # (.*)", code)


@pytest.mark.parametrize("page", written_in("python"))
def test_the_examples_of_a_page_run_in_order_and_print_what_they_say(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(written_in("python")[page])
    assert promised(code)
    uses_torch = bool(re.search("import torch|from torch", code))
    assert run_python(code, uses_torch=uses_torch).splitlines() == promised(code)


@pytest.mark.cpu_only
def test_the_command_lines_are_accepted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ageing.toml").touch()
    Path("tuned.toml").touch()
    script = "".join(text for texts in written_in("sh").values() for text in texts)
    lines = re.findall(r"(?:^|-m |/)boxps (.*)", script.replace("\\\n", ""), re.MULTILINE)
    commands = [make_parser().parse_args(shlex.split(line, comments=True)) for line in lines]
    jobs = [train_options.job_of(options) for options in commands if options.run is train.run]
    assert len(commands) > len(jobs) > 5


@pytest.mark.cpu_only
def test_the_flags_that_the_prose_names_exist():
    listing = (ROOT / "tests" / "api.txt").read_text()
    # These pages also describe the benchmarks and the build, which have flags of their own.
    others = ("docs/dev/", "docs/reference/performance.md")
    texts = [text for page, text in TEXTS.items() if not page.startswith(others)]
    named = set(re.findall(r"`(?:boxps [^`]*)?(--[\w-]+)", "".join(texts)))
    assert len(named) > 30
    assert named - set(listing.split()) == set()


@pytest.mark.cpu_only
def test_the_job_and_config_files_are_accepted(write):
    texts = [text for texts in written_in("toml").values() for text in texts]
    kinds = [Job if re.search("^files =", text, re.MULTILINE) else boxps.Config for text in texts]
    loaded = [kind.from_toml(write(text)) for kind, text in zip(kinds, texts, strict=True)]
    assert set(map(type, loaded)) == {Job, boxps.Config}


def prose(page):
    return BLOCK.sub("", TEXTS[page])


def anchors(page):
    """As GitHub derives them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each relative link, as a path from the root and an anchor."""
    without_code = re.sub(r"`[^`]*`", "", prose(page))
    for target in re.findall(r"\]\((?!\w+://)([^)]*)\)", without_code):
        path, _, anchor = target.partition("#")
        yield os.path.normpath(Path(page).parent / path) if path else page, anchor


@pytest.mark.cpu_only
def test_every_link_and_anchor_resolves():
    found = [(page, path, anchor) for page in TEXTS for path, anchor in links(page)]
    assert len(found) > 200
    broken = [
        f"{page}: {path}#{anchor}"
        for page, path, anchor in found
        if not (ROOT / path).exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


@pytest.mark.cpu_only
def test_the_index_leads_to_every_page():
    indexes = ["README.md", "docs/README.md", "docs/reference/public-names.md"]
    linked = {path for index in indexes for path, _ in links(index)}
    assert TEXTS.keys() - linked == {"README.md"}


def is_missing(word):
    """Whether it is a path from the root, or the end of a source file's path, that is not there."""
    path = word.partition("::")[0]
    if path.startswith(tuple(f"{folder}/" for folder in FOLDERS)):
        return not any(ROOT.glob(path.rstrip("/")))
    if re.fullmatch(r"[\w/]+\.(rs|py|pyi|cu|cuh|cpp|md)", path):
        matches = [ROOT.glob(path), *((ROOT / folder).rglob(path) for folder in FOLDERS)]
        return not any(map(any, matches))
    return False


@pytest.mark.cpu_only
def test_every_repository_path_in_backticks_exists():
    assert is_missing("tests/absent.py")
    assert is_missing("table/absent.rs")
    named = {
        (page, word)
        for page in TEXTS
        for code in re.findall(r"`([^`]*)`", prose(page))
        for word in code.split()
    }
    assert ("docs/guarantees.md", "tests/project/test_promises.py") in named
    assert sorted(f"{page}: {word}" for page, word in named if is_missing(word)) == []


def tutorial_script():
    """As one shell script, and the lines that it must print in order, where `...` is anything."""
    script = ["set -e"]
    lines = []
    for language, text in TUTORIAL:
        if name := re.match(r"# (\w+\.\w+)\n", text):
            script.append(f"cat > {name[1]} <<'END'\n{text}END")
        elif language == "python":
            script.append(f"python - <<'END'\n{text}END")
            lines += promised(text)
        elif language == "sh":
            script.append(text)
        else:
            lines += text.splitlines()
    return "\n".join(script), lines


@pytest.mark.cpu_only
def test_the_tutorial_runs_from_an_empty_folder_and_prints_what_it_says(tmp_path):
    script, lines = tutorial_script()
    for port, address in zip(("8815", "8501"), free_addresses(2), strict=True):
        script = script.replace(port, address.partition(":")[2])
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with subprocess.Popen(
        ["bash", "-c", f"exec > output 2>&1\n{script}"],
        cwd=tmp_path,
        env=os.environ | {"PATH": path, "no_proxy": "127.0.0.1"},
        start_new_session=True,
    ) as shell:
        try:
            status = shell.wait(120)
        finally:
            # A failure would leave the server behind.
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    output = (tmp_path / "output").read_text()
    assert status == 0, output
    printed = iter(output.splitlines())
    for line in lines:
        pattern = ".*".join(map(re.escape, line.split("...")))
        assert any(re.fullmatch(pattern, one) for one in printed), f"no {line!r} in:\n{output}"

    # The job is killed in its fourth day, or while it waits for the fifth. A day has five passes.
    resumed = output.partition("killed, with status")[2].partition("\ntrain: ")[0]
    saved = int(re.search(r"^resuming after pass (\d+)", resumed, re.MULTILINE)[1])
    trained = re.findall(r"^pass (\d+)", resumed, re.MULTILINE)
    assert 15 <= saved <= 20
    assert list(map(int, trained)) == list(range(saved + 1, 36))
