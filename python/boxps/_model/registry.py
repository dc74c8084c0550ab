"""The spec of a model that a user names, or that a commit has."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from boxps import _arguments, _saving
from boxps._model.builtin import BuiltInSpec
from boxps._model.defaults import DIM
from boxps._model.network.importing import import_class
from boxps._model.spec import ModelSpec
from boxps._model.torch_spec import TorchSpec
from boxps._saving import Commit
from boxps.errors import CheckpointError

# The ready-made models, by the names that `--model` takes and commits store.
MODELS: dict[str, ModelSpec] = {
    spec.name: spec
    for spec in (
        BuiltInSpec("lr", "logistic regression", dim=0),
        BuiltInSpec("fm", "factorization machine", DIM),
        TorchSpec("dnn", "DNN", DIM, network="DNN"),
        TorchSpec("deepfm", "DeepFM", DIM, network="DeepFM"),
        TorchSpec("dcn", "DCN", DIM, network="DCN"),
    )
}


def spec_named(name: str) -> ModelSpec:
    """A ready-made model. It imports nothing, so the name may be a stored one."""
    if name not in MODELS:
        raise ValueError(
            f"model must be one of {', '.join(MODELS)}, not {name!r}; a network of your own is "
            "named as FILE.py:CLASS"
        )
    return MODELS[name]


def resolve(model: str | type) -> str | type:
    """A ready-made model's name, or a user's class. This runs the file that `model` names."""
    if isinstance(model, str):
        if ":" not in model:
            return spec_named(model).name
        model = import_class(model)
    if not isinstance(model, type):
        raise ValueError(
            f"model must be one of {', '.join(MODELS)}, or a torch class such as DIN, and not a "
            f"{type(model).__name__}; the trainer makes the instance"
        )
    ready_made = vars(sys.modules.get("boxps.torch", sys))
    for spec in MODELS.values():
        if isinstance(spec, TorchSpec) and ready_made.get(str(spec.network)) is model:
            return spec.name
    if model.__name__ in MODELS:
        raise ValueError(f"{model.__name__} is a ready-made model; give your class another name")
    return model


def spec_of(model: str | type, options: Mapping[str, Any] | None) -> ModelSpec:
    """From a user's own words."""
    model = resolve(model)
    if isinstance(model, str):
        spec = spec_named(model)
    else:
        spec = TorchSpec(model.__name__, model.__name__, DIM, model)
    return spec.with_options(plain_options(options)) if options else spec


def network_options(hidden: Sequence[int] | None, dropout: float | None) -> dict[str, Any]:
    """The keywords of a network's class that have options of their own, if they are given."""
    options: dict[str, Any] = {}
    if hidden is not None:
        widths = [hidden] if isinstance(hidden, int) else _arguments.items("hidden", hidden)
        if not widths:
            raise ValueError("hidden needs the width of at least one layer")
        options["hidden"] = [_arguments.integer("each of hidden", width, 1) for width in widths]
    if dropout is not None:
        options["dropout"] = _arguments.share_below_one("dropout", dropout)
    return options


def checked_learning_rate(rate: float | None) -> float | None:
    if rate is None:
        return None
    _arguments.number("learning_rate", rate)
    if not 1e-9 <= rate <= 100:
        raise ValueError(f"learning_rate must be from 1e-9 to 100, such as 0.01, and not {rate}")
    return float(rate)


def with_settings(
    spec: ModelSpec, hidden: Sequence[int] | None, dropout: float | None, rate: float | None
) -> ModelSpec:
    """With those of `Trainer`'s keywords."""
    earlier = spec.stored_options().get("model_options", {})
    for name in (options := network_options(hidden, dropout)):
        if not isinstance(spec, TorchSpec):
            raise ValueError(f"{spec.name} has no layers, so it takes no --{name}; a network does")
        if name == "hidden" and spec.takes_one_width() and not options[name][1:]:
            (options[name],) = options[name]
        if earlier.get(name, options[name]) != options[name]:
            raise ValueError(f"--{name} contradicts --model-option {name}={earlier[name]}")
    spec = spec.with_options(plain_options(earlier | options)) if options else spec
    return replace(spec, learning_rate=checked_learning_rate(rate))


def plain_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """As they come back from a checkpoint, so that a resume builds the very same network."""
    if not isinstance(options, Mapping):
        raise TypeError(f"model_options must be a dict, not {type(options).__name__}")
    names = sorted(_arguments.names("model_options' keys", options))
    text = _saving.to_json("model_options", {name: options[name] for name in names})
    return dict(json.loads(text))


def is_network(notes: Mapping[str, Any]) -> bool:
    """From what a trainer has stored."""
    return not isinstance(MODELS.get(notes["model"]), BuiltInSpec)


def stored_model(commit: Commit, named: str | type | None) -> str | type:
    """What `resolve` gave for the trainer that saved it. Only the user can name a class."""
    notes = commit.notes["trainer"]
    name = notes["model"]
    if named is None and "network" in notes:
        raise CheckpointError(
            f"{commit.path}: the model is the class {name}, and loading never runs code that you "
            f"have not named; pass --model FILE.py:{name}, or Trainer.load(..., model={name})"
        )
    return spec_named(name).name if named is None else named
