"""A model's status and metadata, in the JSON of TensorFlow Serving's messages."""

from typing import Any

from boxps.serving._scorer import Column, Signature

_DTYPES = {"id": "DT_STRING", "key": "DT_UINT64", "number": "DT_FLOAT"}
_ANY_SIZE = -1


def status(version: str, warnings: list[str]) -> dict[str, Any]:
    # Strict clients refuse a field that the message does not have.
    no_error = {"error_code": "OK", "error_message": "\n".join(warnings)}
    state = {"version": version, "state": "AVAILABLE", "status": no_error}
    return {"model_version_status": [state]}


def metadata(name: str, signature: Signature) -> dict[str, Any]:
    predict = {
        "inputs": {column.name: _tensor(column) for column in signature.columns},
        "outputs": {label: _tensor(Column(label, "number", 1)) for label in signature.labels},
        "method_name": "tensorflow/serving/predict",
    }
    return {
        "model_spec": {"name": name, "signature_name": "", "version": signature.version},
        "metadata": {"signature_def": {"signature_def": {"serving_default": predict}}},
    }


def _tensor(column: Column) -> dict[str, Any]:
    sizes = [_ANY_SIZE] if column.width == 1 else [_ANY_SIZE, column.width or _ANY_SIZE]
    # Protobuf's JSON has 64-bit integers as text.
    shape = {"dim": [{"size": str(size), "name": ""} for size in sizes], "unknown_rank": False}
    return {"dtype": _DTYPES[column.kind], "tensor_shape": shape, "name": column.name}
