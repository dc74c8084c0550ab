"""Runs a job day by day and pass by pass, so that it can be killed at any moment."""

import hashlib
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from boxps import _arguments, _core, _saving
from boxps._saving import Commit, Extras
from boxps.config import to_stored
from boxps.dataset import BoxPSDataset
from boxps.errors import CheckpointError
from boxps.trainer import inputs
from boxps.trainer.fit import Trainer
from boxps.trainer.job import DATE, Job
from boxps.trainer.results import Result

SERVING = "serving"

_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class JobResult:
    """What a run has come to.

    Attributes:
        train: The figures of the whole run. Its times are those of this call alone.
        test: `None` if the job has no test files.
        resumed_passes: Those of the `passes` that an earlier call had trained.
    """

    trainer: Trainer
    train: Result
    test: Result | None
    passes: int
    resumed_passes: int


class Observer:
    """Is told what a run does, and by default says nothing of it."""

    def __init__(self, on_pass: Callable[[Result], None] | None = None) -> None:
        self._on_pass = on_pass

    def note(self, text: str) -> None:
        pass

    def pass_done(self, number: int, date: str, result: Result) -> None:
        if self._on_pass:
            self._on_pass(result)

    def progress(
        self, title: str, files: list[str]
    ) -> AbstractContextManager[Callable[[float], None] | None]:
        return nullcontext()


def run_job(job: Job, *, on_pass: Callable[[Result], None] | None = None) -> JobResult:
    """Trains, saves, resumes and tests as `boxps train` does.

    `on_pass` is called with the figures of each pass, once it has been saved.
    """
    return Run(_arguments.instance("job", job, Job), Observer(on_pass)).complete()


class Run:
    def __init__(self, job: Job, observer: Observer) -> None:
        self._job, self._observer, self._dates = job, observer, job._dates()
        # A missing file must not wait for the training.
        now = [path for path in (*job.files, *job.test) if not job.days or DATE not in str(path)]
        inputs.expand(now)
        self.trainer = Trainer(
            job.model,
            label=job.label,
            device=job.device,
            threads=job.threads,
            seed=job.seed,
            config=job.config,
        )
        self._data = BoxPSDataset(self.trainer.box)
        self._data.update_settings(
            format=job.format, use_var=job.slots, skip_bad_lines=job.skip_bad_lines
        )
        self._totals, self._position = self.trainer._totals(), inputs.Position()
        self._out = Path(job.out or "")
        self._folder: _core.Folder | None = None
        self._init = None if job.init is None else str(Path(job.init).resolve())
        config = to_stored(self.trainer.box.config)
        del config["keep_checkpoints"]
        names = ("model", "label", "pass_rows", "batch_size", "float16")
        self._settings: dict[str, Any] = {
            **{name: getattr(job, name) for name in names},
            "by_days": job.days is not None,
            **self._data._read_settings().stored(),
            **config,
        }

    def complete(self) -> JobResult:
        job, tested = self._job, None
        with ExitStack() as stack:
            if job.out is not None:
                self._folder = stack.enter_context(_saving.for_writing(job.out))
            self._start()
            resumed = self._position.passes
            for date in self._dates:
                if not (date and self._position.check_day(date, job.files)):
                    self._train_day(date)
        if files := inputs.expand(job.test, self._dates[-1]):
            self._data.set_filelist(files)
            with self._observer.progress("testing", files) as advance:
                tested = self.trainer.evaluate(
                    self._data, pass_rows=job.pass_rows, on_progress=advance
                )
        return JobResult(self.trainer, self._totals.take(), tested, self._position.passes, resumed)

    def _start(self) -> None:
        job, folder = self._job, self._folder
        if folder is not None and (folder.numbers() or job.resume_from):
            self._resume(folder)
        elif job.init is not None:
            commit = _saving.open_commit(job.init)
            if commit.notes["trainer"] is not None:
                self._check_same(commit, commit.notes["schema"], "load it with the slots it has")
            self.trainer._restore(commit)

    def _resume(self, folder: _core.Folder) -> None:
        wanted = self._job.resume_from
        commit = Commit(folder.commit(None)) if wanted is None else _after_pass(folder, wanted)
        notes = _run_notes(commit)
        advice = "run it as before, or start a new --out with --init"
        self._check_same(commit, notes["settings"], advice)
        if self._init not in (None, notes["init"]):
            raise CheckpointError(
                f"{commit.path}: the run did not start from {self._init}; {advice}"
            )
        self._totals.restore(notes["totals"], self.trainer._restore(commit))
        self._position, self._init = inputs.Position(**notes["position"]), notes["init"]
        self._observer.note(f"resuming after pass {self._position.passes} of {self._out}")
        if wanted is not None:
            number, *_ = self.trainer.box._save(folder, self._checkpoint())
            self._set_aside_later_exports(self._out / f"abandoned-{number}")

    def _check_same(self, commit: Commit, earlier: dict[str, Any], advice: str) -> None:
        for name, value in earlier.items():
            if self._settings.get(name, value) != value:
                raise CheckpointError(
                    f"{commit.path}: it was trained with {name} = {value}, and this job has "
                    f"{self._settings[name]}; {advice}"
                )

    def _set_aside_later_exports(self, aside: Path) -> None:
        position = self._position
        current = {self._export_path(n) for n in range(1, position.day_passes + 1)}
        for export in sorted((self._out / SERVING).glob("*/*")):
            if export.parent.name not in position.days and export not in current:
                (aside / export.parent.name).mkdir(parents=True, exist_ok=True)
                export.rename(aside / export.parent.name / export.name)

    def _train_day(self, date: str) -> None:
        job, position, folder = self._job, self._position, self._folder
        if job.done_marker is not None:
            self._wait_for(Path(inputs.fill(job.done_marker, date)))
        files = inputs.expand(job.files, date)
        start, stamps = (None, []) if folder is None else position.enter(date, files)

        def pass_done(result: Result) -> None:
            position.passes += 1
            position.day_passes += 1
            if folder is not None:
                position.advance(self._data._native.bookmark(), files, stamps)
                # The delta comes first: made again after a crash, it is the very same one.
                if date:
                    self._save_delta()
                self.trainer.box._save(folder, self._checkpoint())
            self._observer.pass_done(position.passes, date, result)

        self._data.set_filelist(files)
        if date:
            self._data.set_date(date)
        with self._observer.progress("training", files[len(position.files) :]) as advance:
            sizes = job.pass_rows, job.batch_size
            self.trainer._run(self._data, self._totals, True, *sizes, pass_done, advance, start)
        if date and folder is not None:
            position.advance((len(files), 0, 0), files, stamps)
            self._end_day(date, folder)

    def _wait_for(self, marker: Path) -> None:
        deadline = time.monotonic() + self._job.wait
        if not marker.exists():
            self._observer.note(f"waiting for {marker}")
        while not marker.exists():
            if time.monotonic() >= deadline:
                raise TimeoutError(f"{marker} did not appear within {self._job.wait:g} seconds")
            time.sleep(_POLL_SECONDS)

    def _save_delta(self) -> None:
        origin = _saving.to_json("the settings", [self._settings, self._init]).encode()
        lineage = int.from_bytes(hashlib.blake2b(origin, digest_size=8).digest())
        table, extras = self.trainer.box._native.table, self._export()
        with _saving.for_writing(self._export_path(self._position.day_passes)) as folder:
            _core.save_delta(table, folder, extras, self._job.float16, lineage)

    def _end_day(self, date: str, checkpoints: _core.Folder) -> None:
        box, path, export = self.trainer.box, self._export_path(None), self._export()
        removed = box.shrink_table()
        self._position.finish_day(date)
        extras, day = [export, self._checkpoint()], _arguments.date(date)
        with _saving.for_writing(path) as folder:
            base, _ = box._save_base([folder, checkpoints], extras, day, self._job.float16)
        report = _saving.report("base", path, base)
        self._observer.note(f"day {date}: shrink removed {removed:,} keys; {report}")

    def _export_path(self, day_pass: int | None) -> Path:
        name = "base" if day_pass is None else f"delta-{day_pass:04}"
        return self._out / SERVING / str(self._position.date) / name

    def _export(self) -> Extras:
        metadata = {"date": self._position.date, "passes": self._position.passes}
        return self.trainer._extras(self.trainer._tensors(with_optimizer=False), metadata)

    def _checkpoint(self) -> Extras:
        totals, tensors = self._totals.stored()
        run = {
            "settings": self._settings,
            "init": self._init,
            "position": self._position.stored(),
            "totals": totals,
        }
        return self.trainer._extras(self.trainer._tensors() | tensors, None, run=run)


def _run_notes(commit: Commit) -> dict[str, Any]:
    notes: dict[str, Any] | None = (commit.notes["trainer"] or {}).get("run")
    if notes is None:
        raise CheckpointError(
            f"{commit.path}: this is not the checkpoint of a job; to go on from it, name it with "
            "--init, and another folder with --out"
        )
    return notes


def _after_pass(folder: _core.Folder, number: int) -> Commit:
    """The latest checkpoint of that pass; of a day's last, the one before the day's end if kept."""
    kept: dict[int, Commit] = {}
    for commit_number in folder.numbers():
        try:
            commit = Commit(folder.commit(commit_number))
        except CheckpointError:
            # Going back is the very remedy for a damaged checkpoint.
            continue
        position = _run_notes(commit)["position"]
        passes, is_day_end = position["passes"], position["date"] is None
        # A commit that goes back abandons those after the one that it repeats.
        kept = {n: other for n, other in kept.items() if n < passes or (n == passes and is_day_end)}
        kept.setdefault(passes, commit)
    if number not in kept:
        known = ", ".join(map(str, kept)) or "none"
        raise CheckpointError(
            f"there is no checkpoint of pass {number} to resume from; the passes kept are: {known}"
        )
    return kept[number]
