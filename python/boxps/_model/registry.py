"""The ready-made models, by the names that `--model` takes and commits store."""

from boxps._model.builtin import BuiltInSpec
from boxps._model.defaults import DIM
from boxps._model.spec import ModelSpec
from boxps._model.torch_spec import TorchSpec

MODELS: dict[str, ModelSpec] = {
    spec.name: spec
    for spec in (
        BuiltInSpec("lr", "logistic regression", dim=0),
        BuiltInSpec("fm", "factorization machine", DIM),
        TorchSpec("dnn", "DNN", DIM, class_name="DNN"),
        TorchSpec("deepfm", "DeepFM", DIM, class_name="DeepFM"),
        TorchSpec("dcn", "DCN", DIM, class_name="DCN"),
    )
}


def spec_named(name: str) -> ModelSpec:
    if name not in MODELS:
        raise ValueError(f"model must be one of {', '.join(MODELS)}, not {name!r}")
    return MODELS[name]
