"""Passes a Python object through a torch graph, as a tensor that keeps it alive."""

import weakref
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor


class _Token(np.ndarray[Any, Any]):
    value: Any


_numbers = count(1)
_tokens: weakref.WeakValueDictionary[int, _Token] = weakref.WeakValueDictionary()


def token_for(value: object) -> Tensor:
    token = _Token((1,), np.int64)
    token[0] = number = next(_numbers)
    token.value = value
    _tokens[number] = token
    return torch.from_numpy(token)


def blank_token() -> Tensor:
    return torch.zeros(1, dtype=torch.int64, device="cpu")


def save_token(ctx: Any, token: Tensor) -> None:
    ctx.save_for_backward(token)
    # A hook that offloads saved tensors keeps only a copy. A traced token has no value to keep.
    ctx.original = token if type(token) is Tensor else None


def value_of(token: Tensor) -> Any:
    return _tokens[int(token)].value
