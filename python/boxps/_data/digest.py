"""The short digest by which ranks compare their inputs, and a job its settings."""

import hashlib
import json
from typing import Any


def digest(data: bytes | memoryview) -> str:
    """Sixteen hex digits. Saved runs hold some, so they must never change."""
    return hashlib.blake2b(data, digest_size=8).hexdigest()


def digest_of_json(value: Any) -> str:
    return digest(json.dumps(value, default=str).encode())
