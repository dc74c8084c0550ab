"""Small logs with a known effect, to which a test adds the column or the order that is at fault."""

import numpy as np
import pandas as pd

FORMATS = ("csv", "parquet", "slot:value", "feasign:slot", "libffm", "multislot")


def clean_log(records=2000, seed=0):
    random = np.random.default_rng(seed)
    ids = {"user": 80, "item": 20, "site": 7}
    frame = pd.DataFrame({name: random.integers(1, n + 1, records) for name, n in ids.items()})
    logits = np.sin(frame.user * 12.9) + 1.5 * np.cos(frame.item * 2.4) - 0.5
    frame.insert(0, "label", clicks(logits, seed))
    return frame


def clicks(logits, seed=0):
    chances = 1 / (1 + np.exp(-np.asarray(logits)))
    return (np.random.default_rng(seed + 1).random(len(chances)) < chances).astype(int)


def feed_description(slots):
    """Each slot is its name, its type and whether it is dense."""
    lines = (
        f'slots {{ name: "{n}" type: "{kind}" is_dense: {dense} }}' for n, kind, dense in slots
    )
    return f"multi_slot_desc {{ {' '.join(lines)} }}"


def write_as(write, frame, format):
    """The arguments that read a frame of integers, whose first column is the label."""
    if format == "csv":
        return [write(frame.to_csv(index=False), ".csv")]
    if format == "parquet":
        return [write(frame.to_parquet(index=False), ".parquet")]
    token = {
        "slot:value": "{0}:{1}",
        "feasign:slot": "{1}:{0}",
        "libffm": "{0}:{1}:1",
        "multislot": "1 {1}",
    }[format]
    tokens = ["{1}" if format == "libffm" else token, *[token] * (frame.shape[1] - 1)]
    rows = frame.itertuples(index=False)
    path = write("".join(" ".join(map(str.format, tokens, frame, row)) + "\n" for row in rows))
    if format != "multislot":
        return [path, "--format", format]
    slots = [(name, "uint64", str(name == "label").lower()) for name in frame]
    return [path, "--slots", write(feed_description(slots))]
