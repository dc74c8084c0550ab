"""The size of a day's files, and how they are stored, which decides what their size means."""

from pathlib import Path

from boxps._data import formats
from boxps._data.fs.paths import Location

_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5": "zstd"}


def measure(files: list[Location]) -> tuple[int, str]:
    """The bytes of all, and a word for the storage of the largest."""
    sizes = [info.size if (info := file.info()) and info.stamp else 0 for file in files]
    if not any(sizes):
        return 0, ""
    largest = files[sizes.index(max(sizes))]
    if formats.of_file(largest) == "parquet":
        return sum(sizes), "parquet"
    if largest.site is not None:
        return sum(sizes), "text" if formats.is_plain_text(largest) else "compressed"
    # The reader goes by the content too.
    with Path(largest.path).open("rb") as file:
        return sum(sizes), _COMPRESSIONS.get(file.read(2), "text")
