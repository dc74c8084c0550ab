"""gzip and zstd files, against what the programs of those names make of them."""

import gzip
import shutil
import struct
import subprocess
import zlib
from contextlib import nullcontext

import pyarrow as pa
import pytest

from boxps import DataError, DataWarning, Slot

pytestmark = pytest.mark.cpu_only

KEYS = [[n * n % 997 + 1] for n in range(3000)]
TEXT = "".join(f"1 {key}\n" for (key,) in KEYS).encode()
HALVES = TEXT[:1001], TEXT[1001:]
GZ1, GZ2 = map(gzip.compress, HALVES)
ZST1, ZST2 = (pa.compress(half, "zstd", True) for half in HALVES)
GZ = GZ1 + GZ2
ZST = ZST1 + ZST2
SKIPPABLE = b"\x5a\x2a\x4d\x18" + struct.pack("<I", 5) + b"12345"


def with_full_header(member, checksum_error=0):
    """An extra field as bgzip writes, a name, a long comment and the header's checksum."""
    header = b"\x1f\x8b\x08\x1e" + member[4:10] + b"\6\0BC\2\0\0\0a.txt\0" + b"c" * 70_000 + b"\0"
    return header + struct.pack("<H", zlib.crc32(header) & 0xFFFF ^ checksum_error) + member[10:]


def with_window(text, log):
    """A frame of one stored block, whose header asks for that window as `zstd --long` does."""
    header = b"\x28\xb5\x2f\xfd\0" + bytes([log - 10 << 3])
    return header + (len(text) << 3 | 1).to_bytes(3, "little") + text


def flipped(content, at):
    changed = bytearray(content)
    changed[at] ^= 4
    return bytes(changed)


# The program, the file, and the program's exit status. That of a warning is 2.
FILES = {
    "empty members": ("gzip", gzip.compress(b"").join([b"", GZ1, GZ2, b""]), 0),
    "every header field": ("gzip", with_full_header(GZ1) + with_full_header(GZ2), 0),
    "one zero": ("gzip", GZ + b"\0", 0),
    "a tape's padding": ("gzip", GZ + bytes(300_000), 0),
    "garbage": ("gzip", GZ + b"1 5\n", 2),
    "zeros and garbage": ("gzip", GZ + bytes(9) + b"x", 2),
    "one byte more": ("gzip", GZ + b"\n", 1),
    "a cut second header": ("gzip", GZ + GZ1[:2], 1),
    "a cut trailer": ("gzip", GZ[:-1], 1),
    "zeros for an end": ("gzip", GZ[:-40] + bytes(400), 1),
    "a wrong checksum": ("gzip", flipped(GZ, -6), 1),
    "a wrong length": ("gzip", flipped(GZ, -1), 1),
    "a wrong method": ("gzip", GZ1 + flipped(GZ2, 2), 1),
    "a wrong header checksum": ("gzip", with_full_header(GZ1, 1) + GZ2, 1),
    "skippable frames": ("zstd", SKIPPABLE.join([b"", ZST1, ZST2, b""]), 0),
    "empty frames": ("zstd", pa.compress(b"", "zstd", True).join([b"", ZST1, ZST2, b""]), 0),
    "the longest window": ("zstd", with_window(HALVES[0], 31) + with_window(HALVES[1], 28), 0),
    "zstd and then gzip": ("zstd", ZST1 + GZ2, 0),
    "gzip and then zstd": ("zstd", GZ1 + ZST2, 0),
    "too long a window": ("zstd", with_window(TEXT, 32), 1),
    "zeros after a frame": ("zstd", ZST + bytes(8), 1),
    "garbage after a frame": ("zstd", ZST + b"1 5\n", 1),
    "a cut magic number": ("zstd", ZST + ZST[:3], 1),
    "a cut frame": ("zstd", ZST[:-1], 1),
    "a cut skippable frame": ("zstd", ZST + SKIPPABLE[:-1], 1),
}


@pytest.fixture
def keys(read, write):
    def read_keys(content, **settings):
        return read(write(content), use_var=[Slot("a")], skip_bad_lines=True, **settings)["a"]

    return read_keys


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_read_as_its_program_reads_it(keys, name):
    _, content, status = FILES[name]
    outcomes = {
        0: nullcontext(),
        1: pytest.raises(DataError, match=r"part-0: its \w+ is cut short or damaged"),
        2: pytest.warns(DataWarning, match=f"part-0: the {len(content) - len(GZ)} bytes after"),
    }
    with outcomes[status]:
        assert keys(content) == KEYS


@pytest.mark.parametrize("program", ["gzip", "zstd"])
def test_the_programs_do_read_them_so(program):
    if not shutil.which(program) or b"Apple" in subprocess.getoutput(f"{program} -V").encode():
        pytest.skip(f"there is no {program} of its own makers")
    command = [program, "-dc", *(["--long=31"] if program == "zstd" else [])]
    for name, (reader, content, status) in FILES.items():
        if reader == program:
            done = subprocess.run(command, input=content, capture_output=True, check=False)
            assert done.returncode == status, name
            assert status == 1 or done.stdout == TEXT, name


@pytest.mark.parametrize(
    "content",
    [GZ1 + flipped(GZ2, 0), GZ1 + flipped(GZ2, 1), GZ1 + bytes(512) + GZ2, GZ1 + b"junk" + ZST2],
    ids=["first byte", "second byte", "a hole", "junk"],
)
def test_a_member_that_gzip_would_drop_as_garbage_is_an_error(keys, content):
    with pytest.raises(DataError, match="other bytes between two members"):
        keys(content)


def test_garbage_is_named_once_in_a_stream_of_passes(box, dataset):
    data = dataset(box, GZ + b"garbage", ["a"], load=False)
    with pytest.warns(DataWarning, match="the 7 bytes after") as warned:
        assert [data.get_memory_data_size() for _ in data.passes(1000)] == [1000] * 3
    assert len(warned) == 1


@pytest.mark.parametrize(
    ("start", "command"),
    [
        (b"BZh51AY&SY", "bzcat"),
        (b"\xfd7zXZ\0", "xzcat"),
        (b"\x04\x22\x4d\x18", "lz4cat"),
        (b"\x1f\x9d\x90", "'gzip -dc'"),
        (b"PK\3\4", "'gzip -dc'"),
        (b"\x27\xb5\x2f\xfd", "zstdcat"),
    ],
)
def test_another_codec_is_refused_with_its_command_and_is_no_bad_line(keys, start, command):
    with pytest.raises(DataError, match=f"part-0: it is .* --pipe-command {command}"):
        keys(start + b"\n1 5\n")
