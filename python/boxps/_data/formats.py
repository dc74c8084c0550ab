"""The names of the input formats, and how a file's extension selects one."""

from collections.abc import Iterable

from boxps._data.fs.paths import Location

TABLES = ("csv", "tsv", "parquet")
WITH_WEIGHTS = ("libsvm", "libffm")
PAIRS = ("slot:value", "feasign:slot", *WITH_WEIGHTS)
# Their values are keys already.
OF_KEYS = ("multislot", "feasign:slot")
FORMATS = (*TABLES, *PAIRS, "criteo", "multislot")
# In lower case, what the core reads as a missing number in a dense column.
NULLS = frozenset(("", "na", "n/a", "null", "nan", "\\n", "?", "none", "#n/a", "<na>"))

_EXTENSIONS = {name: name for name in (*TABLES, *WITH_WEIGHTS)} | {
    "tab": "tsv",
    "parq": "parquet",
    "pq": "parquet",
    "svm": "libsvm",
    "ffm": "libffm",
}
_COMPRESSIONS = ("gz", "gzip", "zst", "zstd")


def check(format: str) -> str:
    if format not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(FORMATS)}, not {format!r}")
    return format


def family(format: str | None) -> str | None:
    """Files of one family can be read together."""
    return "table" if format in TABLES else format


def of_file(file: Location) -> str | None:
    return of_name(file.name)


def of_name(path: str) -> str | None:
    parts = path.rpartition("/")[2].lower().split(".")
    extensions = [part for part in parts[1:] if part not in _COMPRESSIONS]
    return _EXTENSIONS.get(extensions[-1]) if extensions else None


def has_extension(name: str) -> bool:
    """Whether the name ends with the extension of a data file."""
    return name.lower().rpartition(".")[2] in (*_EXTENSIONS, *_COMPRESSIONS, "txt")


def is_plain_text(file: Location) -> bool:
    return of_file(file) != "parquet" and file.name.rpartition(".")[2] not in _COMPRESSIONS


def of_files(files: Iterable[Location]) -> str | None:
    named = [(file, format) for file in files if (format := of_file(file))]
    for file, format in named:
        if family(format) != family(named[0][1]):
            raise ValueError(
                f"{named[0][0]} looks like {named[0][1]} and {file} like {format}; if they are of "
                "one format, name it with --format"
            )
    return named[0][1] if named else None
