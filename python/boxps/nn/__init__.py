"""Embedding modules that take tensors, as torch's and TorchRec's do, but any int64 as an id."""

# First, since it says what to install if torch is missing.
import boxps.torch as _torch  # noqa: F401
from boxps.nn._collection import EmbeddingBagCollection
from boxps.nn._convert import convert, wrapper_of
from boxps.nn._modules import Embedding, EmbeddingBag

__all__ = ["Embedding", "EmbeddingBag", "EmbeddingBagCollection", "convert", "wrapper_of"]
