"""Corrects the predictions of a model whose logs kept only a share of the negatives.

Such sampling divides the odds of a click by that share, whatever the model (He et al., 2014).
"""

import math
import warnings
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from boxps import _arguments
from boxps._saving import Commit
from boxps.errors import DataWarning

Float = TypeVar("Float", np.float32, np.float64)


def checked_rate(rate: float | None) -> float | None:
    """`None` if all negatives were kept."""
    if rate is None:
        return None
    _arguments.number("negative_rate", rate)
    if not 1e-9 <= rate <= 1:
        raise ValueError(
            "negative_rate is the share of the negatives that the logs kept, so it must be above "
            f"0 and at most 1, as in 0.1 for one in ten, and not {rate}"
        )
    return None if rate == 1 else float(rate)


def stored_rate(commit: Commit) -> float | None:
    return checked_rate((commit.notes["trainer"] or {}).get("negative_rate"))


def warn_if_rate_differs(init: Commit, rate: float | None) -> None:
    if init.notes["trainer"] is not None and (earlier := stored_rate(init)) != rate:
        warnings.warn(
            f"--init: the model was trained with --negative-rate {earlier or 1:g}, and this job "
            f"has {rate or 1:g}; its predictions are off until it has learned from the new logs",
            DataWarning,
            stacklevel=2,
        )


def warn_if_unsampled(weighted_copc: float, rate: float | None) -> None:
    """Test files that have all their negatives give about `rate` clicks for each one predicted."""
    if rate is not None and 0 < weighted_copc < math.sqrt(rate) < 0.8:
        warnings.warn(
            "the test files seem to have all their negatives, but their weighted figures take them "
            f"as sampled at --negative-rate {rate:g} too; score such files with boxps predict",
            DataWarning,
            stacklevel=2,
        )


def for_real_traffic(predictions: NDArray[Float], rate: float | None) -> NDArray[Float]:
    if rate is None:
        return predictions
    return scale_odds(predictions, predictions.dtype.type(rate))


def scale_odds(predictions: NDArray[Float], factors: Float | NDArray[Float]) -> NDArray[Float]:
    scaled = predictions * factors
    corrected: NDArray[Float] = scaled / (scaled + (1 - predictions))
    return corrected


def correct_graph(model: Any, output: str, rate: float) -> None:
    """Makes an ONNX model do what `for_real_traffic` does."""
    from onnx import helper, numpy_helper

    sampled, one, kept, scaled, rest, total = (
        f"boxps.{name}" for name in ("sampled", "one", "rate", "scaled", "rest", "total")
    )
    graph = model.graph
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [sampled if name == output else name for name in names]
    constants = {one: 1, kept: rate}
    graph.initializer.extend(
        numpy_helper.from_array(np.array(value, np.float32), name)
        for name, value in constants.items()
    )
    steps = [
        ("Mul", [sampled, kept], scaled),
        ("Sub", [one, sampled], rest),
        ("Add", [scaled, rest], total),
        ("Div", [scaled, total], output),
    ]
    graph.node.extend(helper.make_node(kind, inputs, [result]) for kind, inputs, result in steps)
