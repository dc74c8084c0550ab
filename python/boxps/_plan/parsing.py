"""Parses a sample as `train` would, with the engine's own readers."""

import io
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boxps import _core
from boxps._data.checks.records import RecordSamples
from boxps._data.settings import ReadSettings
from boxps._data.sources.files import FileSource
from boxps._dataset.loader import loader_of
from boxps._distributed.inputs import Source
from boxps._plan.pieces import Piece, Sample
from boxps.dataset import BoxPSDataset
from boxps.errors import DataWarning
from boxps.trainer._fit import Trainer
from boxps.trainer._job.options import Job, dataset_settings


@dataclass(frozen=True)
class SlotValues:
    values: NDArray[Any]
    # How many each record has.
    lengths: NDArray[np.int32]

    def record_of(self) -> NDArray[np.int32]:
        return np.repeat(np.arange(len(self.lengths), dtype=np.int32), self.lengths)


@dataclass
class Parsed:
    settings: ReadSettings
    samples: RecordSamples
    slots: dict[str, SlotValues] = field(default_factory=dict)
    # Those of each piece.
    records: list[int] = field(default_factory=list)
    bad_lines: int = 0
    first_bad_line: str = ""


class _TextSource(FileSource):
    """A piece, under the name of its file."""

    def __init__(self, piece: Piece) -> None:
        super().__init__([piece.file])
        self._piece = piece

    def _files(self, search: object = None) -> list[Any]:
        return [self._piece.file]

    def _text(self, file: object, settings: ReadSettings) -> _core.Input:
        content = self._piece.content
        return _core.Input.text(str(file), lambda: io.BytesIO(content).read)


def source_of(piece: Piece) -> Source:
    if isinstance(piece.content, bytes):
        return _TextSource(piece)
    from boxps._data.sources.frames import ArrowSource

    return ArrowSource(piece.content)


@contextmanager
def _opened(job: Job, format: str, first: Piece) -> Iterator[tuple[BoxPSDataset, ReadSettings]]:
    """Pieces are decoded already. A model without vectors reads the same keys as any other."""
    trainer = Trainer("lr", share=job.share, keep_last=job.keep_last, sharded=False)
    with ExitStack() as stack:
        stack.callback(trainer.box.finalize)
        data = BoxPSDataset(trainer.box)
        is_piped = format == "parquet" and isinstance(first.content, bytes)
        decoded = {"format": "csv" if is_piped else format, "pipe_command": "", "encoding": None}
        data.update_settings(**dataset_settings(job) | decoded)
        loader = loader_of(data)
        loader.options.source = source_of(first)
        loader.options.reading.needs_label = True
        yield data, loader.read_settings()


def resolve(job: Job, format: str, first: Piece) -> ReadSettings:
    with _opened(job, format, first) as (_, settings):
        return settings


def parse(job: Job, format: str, sample: Sample) -> Parsed:
    """Bad lines are skipped and counted."""
    with (
        _opened(job, format, sample.pieces[0]) as (data, settings),
        warnings.catch_warnings(action="ignore", category=DataWarning),
    ):
        loader = loader_of(data)
        parsed = Parsed(settings, RecordSamples(settings))
        names = [slot.name for slot in settings.slots if slot.used]
        parts: dict[str, list[SlotValues]] = {name: [] for name in names}
        for piece in sample.pieces:
            loader.options.source = source_of(piece)
            data.set_skip_bad_lines(True, max_share=1)
            data.load_into_memory()
            report = data.load_report
            parsed.records.append(report.records)
            parsed.bad_lines += report.skipped_lines
            parsed.first_bad_line = parsed.first_bad_line or _example(
                piece, report.skipped_examples
            )
            if report.records:
                parsed.samples.add(loader.native)
                sampled = loader.native.sample(names, 0, report.records, 1)
                for name, (values, offsets) in zip(names, sampled, strict=True):
                    width = np.full(report.records, len(values) // report.records)
                    lengths = width if offsets is None else np.diff(offsets)
                    parts[name].append(SlotValues(values, lengths.astype(np.int32)))
            data.release_memory()
    for name in names if any(parsed.records) else []:
        own = parts.pop(name)
        values = np.concatenate([part.values for part in own])
        parsed.slots[name] = SlotValues(values, np.concatenate([part.lengths for part in own]))
    return parsed


def _example(piece: Piece, examples: list[str]) -> str:
    """Line numbers are right only from a file's start."""
    if not examples or (piece.is_start and isinstance(piece.content, bytes)):
        return next(iter(examples), "")
    return f"{piece.file}, {examples[0].partition(', ')[2].partition(', ')[2] or examples[0]}"
