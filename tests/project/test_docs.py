import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import boxps
from boxps._cli import make_parser, train
from boxps.trainer import Job
from helpers import run_python

ROOT = Path(__file__).parents[2]
# Each page's blocks, as their language and their text.
PAGES = {
    page.relative_to(ROOT).as_posix(): re.findall(
        r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE
    )
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
}
TUTORIAL = PAGES.pop("docs/guide/tutorial.md")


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
    assert run_python(code).splitlines() == promised(code)


@pytest.mark.cpu_only
def test_the_command_lines_are_accepted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ageing.toml").touch()
    script = "".join(text for texts in written_in("sh").values() for text in texts)
    lines = re.findall(r"(?:^|-m |/)boxps (.*)", script.replace("\\\n", ""), re.MULTILINE)
    commands = [make_parser().parse_args(shlex.split(line, comments=True)) for line in lines]
    jobs = [train._job(options) for options in commands if options.run is train.run]
    assert len(commands) > len(jobs) > 5


@pytest.mark.cpu_only
def test_the_flags_that_the_prose_names_exist():
    listing = (ROOT / "tests" / "api.txt").read_text()
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    # The other two also describe the benchmarks and the build.
    texts = [page.read_text() for page in pages if page.stem not in ("performance", "development")]
    named = set(re.findall(r"`(?:boxps [^`]*)?(--[\w-]+)", "".join(texts)))
    assert len(named) > 30
    assert named - set(listing.split()) == set()


@pytest.mark.cpu_only
def test_the_job_and_config_files_are_accepted(write):
    texts = [text for texts in written_in("toml").values() for text in texts]
    kinds = [Job if re.search("^files =", text, re.MULTILINE) else boxps.Config for text in texts]
    loaded = [kind.from_toml(write(text)) for kind, text in zip(kinds, texts, strict=True)]
    assert set(map(type, loaded)) == {Job, boxps.Config}


def tutorial_script():
    """As one shell script, and the lines that it must print in order, where `...` is anything."""
    # On a busy machine, the job may have ended before it is killed.
    script, lines = ['set -e; kill() { builtin kill "$@" || true; }'], []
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
    with socket.create_server(("127.0.0.1", 0)) as free:
        script = script.replace("8815", str(free.getsockname()[1]))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with subprocess.Popen(
        ["bash", "-c", f"exec > output 2>&1\n{script}"],
        cwd=tmp_path,
        env=os.environ | {"PATH": path},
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
