"""`attach_graph`, for a training loop of one's own."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from boxps import _arguments
from boxps._dataset.loader import loader_of
from boxps._engine import checkpoints
from boxps._saving import Extras
from boxps.dataset import BoxPSDataset
from boxps.torch._export.batch import Layout
from boxps.torch._export.keeper import GraphKeeper
from boxps.torch._models import labels_of
from boxps.torch._state import MODEL_PREFIX, state_tensors


def attach_graph(
    model: nn.Module, dataset: BoxPSDataset, *, label: str | Sequence[str] | None = None
) -> None:
    """Exports the model, and makes each later save of the dataset's wrapper carry it.

    `save`, `save_base` and `save_delta` then store its graph and its weights of that moment, so
    that `boxps predict` and a server can score the folder. A second call replaces the first. All
    ranks must call it. `docs/reference/stored-graph.md` says what can be exported.

    Args:
        model: It takes a batch, and returns a dict with `pred`, which is [B, labels].
        dataset: It gives the wrapper and the slots, and need not be loaded.
        label: The slot that `pred` predicts, or a list of them. By default a ready-made network's
            or the dataset's labels, or else `label`.

    Raises:
        ValueError: It cannot be exported. The message says why, and nothing has changed.
    """
    name = type(_arguments.instance("model", model, nn.Module)).__name__
    for place, part in model.named_modules():
        if any(kind.__module__.startswith("boxps.nn.") for kind in type(part).__mro__):
            raise ValueError(
                f"{name} cannot be exported: {place or 'it'} is of boxps.nn, which looks up ids "
                "and not a batch's slots; use boxps.torch.Embedding(dataset.box)"
            )
    loader = loader_of(_arguments.instance("dataset", dataset, BoxPSDataset))
    loader.bind()
    engine, settings = loader.engine, loader.read_settings()
    label = label or labels_of(model) or settings.labels or "label"
    labels = [label] if isinstance(label, str) else _arguments.names("label", label)
    layout = Layout.of(settings, engine, labels)
    if unknown := [it for it in labels if it not in layout.slots]:
        raise ValueError(f"the dataset has no slot {unknown[0]!r}; name the model's with label=")
    keeper = GraphKeeper(model, layout)
    if reason := keeper.try_version({}).no_graph:
        raise ValueError(f"{name} cannot be exported: {reason}")

    def extras(tensors: Mapping[str, Any] | None, metadata: Mapping[str, Any] | None) -> Extras:
        if not isinstance(tensors, Mapping | None):
            raise TypeError(f"tensors must be a dict, not {type(tensors).__name__}")
        tensors = dict(tensors or {})
        # More names among those of another model would make `load_state` refuse them.
        if not any(str(key).startswith(MODEL_PREFIX) for key in tensors):
            tensors |= state_tensors(model)
        schema = engine.schema.current or settings
        plain = checkpoints.extras_for(engine, tensors, metadata, schema=schema)
        return plain._replace(graph=keeper.version(tensors, schema).graph)

    engine.attached_extras = extras
