"""`Gate`: the flag on a GPU that turns a bad step, and all behind it, into no-ops."""

from collections.abc import Iterable

import torch
from torch import Tensor


class Gate:
    """Its `flag` is 0 while it is open. Torch's fused optimizers take that as `found_inf`."""

    def __init__(self, device: torch.device) -> None:
        self.flag = torch.zeros((), dtype=torch.float32, device=device)
        self._one = torch.ones_like(self.flag)

    def close_if_any(self, is_bad: Tensor) -> None:
        torch.maximum(self.flag, is_bad.any(), out=self.flag)

    def close_unless_binary(self, labels: Tensor) -> None:
        self.close_if_any(labels != (labels > 0))

    def close_unless_finite(self, tensors: Iterable[Tensor]) -> None:
        plain = []
        for tensor in tensors:
            if tensor.dtype == torch.float32 and tensor.layout == torch.strided:
                plain.append(tensor)
            else:
                self.close_if_any(~tensor.sum(dtype=torch.float32).isfinite())
        if plain:
            # GradScaler's check, which takes one launch for all. A scale of 1 changes nothing.
            torch._amp_foreach_non_finite_check_and_unscale_(plain, self.flag, self._one)
