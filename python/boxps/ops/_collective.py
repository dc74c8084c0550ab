"""Operations in which every rank of a group takes part."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from boxps.ops import _fields
from boxps.ops._base import Tensors, exactly, run, track
from boxps.ops._call import Call, CollectiveFields
from boxps.ops._modes import TO_ROOT, Mode, as_mode

# These are meant for every training step, so they go without an exchange of headers.
_UNCHECKED = (Mode.ALL_TO_ALL, Mode.ALL_REDUCE_SUM)
_NONLINEAR: dict[Mode, Callable[[Tensor, int], Tensor]] = {
    Mode.ALL_REDUCE_MAX: torch.amax,
    Mode.ALL_REDUCE_MIN: torch.amin,
    Mode.ALL_REDUCE_PROD: torch.prod,
}
_GRADIENT_MODES = {
    Mode.ALL_GATHER: Mode.REDUCE_SCATTER_SUM,
    Mode.REDUCE_SCATTER_SUM: Mode.ALL_GATHER,
    Mode.BROADCAST: Mode.REDUCE_SUM,
    Mode.REDUCE_SUM: Mode.BROADCAST,
    Mode.GATHER: Mode.SCATTER,
    Mode.SCATTER: Mode.GATHER,
    Mode.ALL_TO_ALL: Mode.ALL_TO_ALL,
    Mode.ALL_REDUCE_SUM: Mode.ALL_REDUCE_SUM,
}


@dataclasses.dataclass(slots=True)
class CollectiveComm(CollectiveFields):
    """One tensor in and one out, on each rank. Gathering and scattering go along axis 0.

    Ranks other than the root may pass nothing to BROADCAST and SCATTER, and get an empty tensor
    from REDUCE_SUM and GATHER. In an ALL_TO_ALL, `send_sizes` and `receive_sizes` are the rows
    that go to and come from each rank, if these are not all equal.
    """

    def _run(self, tensors: Tensors) -> Tensors:
        call = Call(self, tensors)
        if call.mode in _UNCHECKED:
            call.check_alone(tensors[0])
        else:
            call.agree()
        if not call.needs_grad:
            return (call.run(),)
        if call.mode in _NONLINEAR:
            # The gradient needs every rank's values: to share it among ties, or to leave out a 0.
            gather = dataclasses.replace(self, mode=Mode.ALL_GATHER)
            (stacked,) = run(gather, (tensors[0].unsqueeze(0),))
            return (_NONLINEAR[call.mode](stacked, 0),)
        result = call.run()
        if not call.is_source:
            return track(self, tensors, (result,), lambda _: map(torch.zeros_like, tensors))
        return track(self, tensors, (result,))

    def _run_backward(self, grads: Tensors) -> Tensors:
        mode = as_mode(self.mode)
        if mode not in _GRADIENT_MODES:
            raise ValueError(f"op must be a linear operator, and mode {mode.name} is not")
        if _fields.flag("local_grad", self.local_grad) and mode not in (*TO_ROOT, Mode.SCATTER):
            (grad,) = exactly(1, self, grads)
            return (Call(self, grads).local_gradient(grad),)
        gradient = dataclasses.replace(
            self,
            mode=_GRADIENT_MODES[mode],
            key=f"{_fields.key(self.key)}:grad",
            local_grad=False,
            send_sizes=self.receive_sizes,
            receive_sizes=self.send_sizes,
        )
        return run(gradient, grads)
