"""Embeddings with autograd, PaddleBox's layers, and ready-made networks, for PyTorch."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as _error:
    raise ModuleNotFoundError(
        "this part of boxps needs PyTorch, from `pip install 'boxps[torch]'` or, without the "
        f"export of graphs, `pip install torch`: {_error}",
        name=_error.name,
    ) from None

from boxps.torch._cvm import continuous_value_model, fused_seqpool_cvm
from boxps.torch._data_norm import DataNorm, data_norm
from boxps.torch._embedding import Embedding, Sequences
from boxps.torch._export.attach import attach_graph
from boxps.torch._layers import BatchFC, RankAttention, batch_fc, rank_attention
from boxps.torch._models import DCN, DNN, DeepFM
from boxps.torch._optimizer import SparseOptimizer
from boxps.torch._paddlebox import pull_box_extended_sparse, pull_box_sparse, sequence_pool
from boxps.torch._state import load_state, state_tensors

__all__ = [
    "DCN",
    "DNN",
    "BatchFC",
    "DataNorm",
    "DeepFM",
    "Embedding",
    "RankAttention",
    "Sequences",
    "SparseOptimizer",
    "attach_graph",
    "batch_fc",
    "continuous_value_model",
    "data_norm",
    "fused_seqpool_cvm",
    "load_state",
    "pull_box_extended_sparse",
    "pull_box_sparse",
    "rank_attention",
    "sequence_pool",
    "state_tensors",
]
