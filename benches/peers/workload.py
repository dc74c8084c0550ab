"""The benchmark's records, generated once and kept on disk.

`docs/reference/performance.md` describes them.

Reading a workload needs only NumPy, so that every peer's environment can import this.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

RECORDS = 1 << 21
BATCH = 4096
DIM = 16
DENSE = 13
HIDDEN = (256, 128)
THREADS = 2
VOCABULARIES = [10**7] * 8 + [10**6] * 4 + [10**5] * 4 + [10**4] * 4 + [10**3] * 3 + [10**2] * 3
SLOTS = len(VOCABULARIES)
ZIPF_EXPONENT = 1.05
UNIFORM_KEYS = 10**7
LARGEST_BAG = 20
PARQUET_FILES = 8
DENSE_COLUMNS = [f"d{number}" for number in range(DENSE)]
ID_COLUMNS = [f"s{slot}" for slot in range(SLOTS)]


def splitmix64(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    mixed = values + np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> np.uint64(31))


def draw_clicks(
    random: np.random.Generator, keys: NDArray[np.uint64], starts: NDArray[Any]
) -> NDArray[np.bool_]:
    """Each key moves its record's click rate a little, so that there is something to learn."""
    effects = (splitmix64(keys) >> np.uint64(40)) / 2**24 - 0.5
    logits = np.add.reduceat(effects, starts) - 1.5
    return random.random(len(starts)) < 1 / (1 + np.exp(-logits))


@dataclass(frozen=True)
class Settings:
    dim: int = DIM
    batch: int = BATCH
    threads: int = THREADS
    # The most that one run of steps takes.
    batches: int = RECORDS // BATCH
    # Keys that no record has bring the table up to this size.
    keys: int = 0
    dtype: str = "float32"
    precision: str = "fp32"


@dataclass(frozen=True)
class Workload:
    """A folder named `zipf`, `uniform` or `bags`."""

    folder: Path
    settings: Settings = field(default_factory=Settings)

    @property
    def records(self) -> int:
        # Bags have ten times the keys per record.
        return RECORDS // 8 if self.folder.name == "bags" else RECORDS

    def array(self, name: str) -> NDArray[Any]:
        """One of:

        - `distinct`: every key once, in shuffled order;
        - `indices`: each occurrence's position in `distinct`, record after record;
        - `lengths`: the size of each bag, [records, slots].
        """
        return np.load(self.folder / f"{name}.npy")

    def raw_batches(self) -> NDArray[np.uint64]:
        """The keys of each batch, where every bag has one."""
        chosen = self.array("indices").reshape(-1, BATCH * SLOTS)[: self.settings.batches]
        return self.array("distinct")[chosen]

    def bag_batches(self, values: NDArray[Any]) -> list[tuple[NDArray[np.int64], ...]]:
        """Given a value for each occurrence: each batch's, and its bags' offsets with their end."""
        lengths = self.array("lengths").reshape(-1, self.settings.batch * SLOTS)
        batches = []
        start = 0
        for sizes in lengths[: self.settings.batches]:
            offsets = np.concatenate([[0], np.cumsum(sizes)])
            batches.append((values[start : start + offsets[-1]].astype(np.int64), offsets))
            start += offsets[-1]
        return batches

    @property
    def multislot_files(self) -> list[str]:
        """One file per thread, since Paddle does not split a file."""
        return [str(self.folder / f"multislot-{part}.txt") for part in range(THREADS)]

    @property
    def multislot_bytes(self) -> int:
        return sum(Path(path).stat().st_size for path in self.multislot_files)

    @property
    def vw_file(self) -> Path:
        return self.folder / "vw.txt"

    @property
    def parquet_files(self) -> list[Path]:
        """Only `zipf` has them. The last is for the test."""
        return [self.folder / f"part-{part}.parquet" for part in range(PARQUET_FILES)]

    def generate(self) -> None:
        stages = {"done": self._write_records}
        if self.folder.name == "zipf":
            stages["parquet-done"] = self._write_parquet
        for name, write in stages.items():
            if not (done := self.folder / name).exists():
                write()
                done.touch()

    def _write_records(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        random = np.random.default_rng(0)
        most = LARGEST_BAG if self.folder.name == "bags" else 1
        lengths = random.integers(1, most + 1, (self.records, SLOTS), np.int32)
        keys = self._draw_keys(random, lengths)
        distinct, indices = np.unique(keys, return_inverse=True)
        order = random.permutation(len(distinct))
        np.save(self.folder / "distinct.npy", distinct[order])
        np.save(self.folder / "indices.npy", np.argsort(order).astype(np.int32)[indices])
        np.save(self.folder / "lengths.npy", lengths)
        self._write_text(random, keys, lengths)

    def _write_parquet(self) -> None:
        """The same keys as the text has, with labels and floats of their own."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        random = np.random.default_rng(1)
        parts = self.array("distinct")[self.array("indices")].reshape(PARQUET_FILES, -1, SLOTS)
        for file, keys in zip(self.parquet_files, parts, strict=True):
            clicks = draw_clicks(random, keys.ravel(), np.arange(0, keys.size, SLOTS))
            columns = {"label": clicks.astype(np.int32)}
            columns |= {name: random.random(len(keys), np.float32) for name in DENSE_COLUMNS}
            columns |= zip(ID_COLUMNS, keys.view(np.int64).T, strict=True)
            pq.write_table(pa.table(columns), file)

    def _draw_keys(self, random: np.random.Generator, lengths: NDArray[Any]) -> NDArray[np.uint64]:
        slots = np.repeat(np.tile(np.arange(SLOTS, dtype=np.uint8), self.records), lengths.ravel())
        if self.folder.name == "uniform":
            return splitmix64(random.integers(0, UNIFORM_KEYS, len(slots), np.uint64))
        keys = np.empty(len(slots), np.uint64)
        for slot, size in enumerate(VOCABULARIES):
            cumulative = np.cumsum(np.arange(1, size + 1) ** -ZIPF_EXPONENT)
            where = np.flatnonzero(slots == slot)
            ranks = np.searchsorted(cumulative, random.random(len(where)) * cumulative[-1])
            keys[where] = splitmix64(ranks.astype(np.uint64) + np.uint64(slot << 32))
        return keys

    def _write_text(
        self, random: np.random.Generator, keys: NDArray[np.uint64], lengths: NDArray[Any]
    ) -> None:
        import pyarrow as pa
        import pyarrow.compute as pc

        def join(*parts: Any, by: str = " ") -> Any:
            return pc.binary_join_element_wise(*parts, by)

        def join_runs(texts: Any, sizes: NDArray[Any]) -> Any:
            offsets = np.concatenate([[0], np.cumsum(sizes)]).astype(np.int32)
            return pc.binary_join(pa.ListArray.from_arrays(offsets, texts), " ")

        def append(path: Path | str, lines: Any) -> None:
            with Path(path).open("a") as file:
                file.writelines(f"{line}\n" for line in lines.to_pylist())

        for path in self.folder.glob("*.txt"):
            path.unlink()
        starts = np.concatenate([[0], np.cumsum(lengths.sum(axis=1))])
        fractions = pa.array([f"{value / 10_000:.4f}" for value in range(10_000)])
        step = 1 << 15
        for first in range(0, self.records, step):
            sizes = lengths[first : first + step]
            part = keys[starts[first] : starts[first + step]]
            clicks = draw_clicks(random, part, starts[first : first + step] - starts[first])
            dense = [fractions.take(random.integers(0, 10_000, step)) for _ in range(DENSE)]
            key_texts = pa.array(part).cast(pa.string())
            counts = pa.array(sizes.ravel()).cast(pa.string())
            bags = join_runs(
                join(counts, join_runs(key_texts, sizes.ravel())), np.full(step, SLOTS)
            )
            lines = join(pc.if_else(clicks, "1 1", "1 0"), str(DENSE), *dense, bags)
            append(self.multislot_files[first * THREADS // self.records], lines)
            if self.folder.name == "zipf":
                named = [join(f"d{number}", texts, by=":") for number, texts in enumerate(dense)]
                features = join_runs(key_texts, sizes.sum(axis=1))
                append(self.vw_file, join(pc.if_else(clicks, "1 |", "-1 |"), *named, features))
