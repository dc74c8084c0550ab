"""One step of a torch model, for the training loop."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from boxps import _arguments
from boxps._batch import Batch, state_of
from boxps._engine import gpu_tensors
from boxps._engine.engine import engine_of
from boxps._engine.pulls import Pull
from boxps._engine.tape import SweepMode
from boxps._model.precision import BF16, warn_if_emulated
from boxps._model.queued.torch_queue import TorchQueue, TorchStep, has_one_per_record
from boxps._model.steps import (
    GRADIENT_SUFFIX,
    Model,
    Scores,
    StepQueue,
    SweepContext,
    Wanted,
    named_outputs,
    prediction_names,
    warn_of_no_graph,
)
from boxps.errors import DataError
from boxps.torch._embedding import Sequences
from boxps.torch._optimizer import SparseOptimizer, sparse_step_of
from boxps.torch._pulling import graph_of
from boxps.wrapper import BoxWrapper

_NEW_KEY_HINT = (
    ". It has new keys, whose vectors read as zeros in their first step; if the model divides by "
    "their norm, set Config(eager_vectors=True)"
)


class TorchStepper:
    mixes_records = False

    def __init__(
        self, model: Model, optimizer: Any, box: BoxWrapper, context: SweepContext
    ) -> None:
        self._model = model
        self._box = box
        self._engine = engine_of(box)
        self._context = context
        self.module = model if isinstance(model, nn.Module) else nn.Module()
        self.mode = SweepMode(
            is_frozen=not (context.update_sparse or context.watched),
            is_watched=bool(context.watched),
            is_evaluating=not context.is_training,
        )
        if not isinstance(optimizer, SparseOptimizer):
            optimizer = SparseOptimizer(box, optimizer)
        self._optimizer = optimizer
        self._sparse = sparse_step_of(optimizer)
        if self._sparse.engine is not self._engine:
            raise ValueError("the SparseOptimizer belongs to another BoxWrapper than the dataset")
        self._trained = self._sparse.parameters()
        self._unchecked_weight = context.weight
        self._may_lack_optimizer = self._sparse.dense is None
        first = next(chain(self.module.parameters(), self.module.buffers(), self._trained), None)
        self.device = None if first is None else first.device
        self._is_bfloat16 = context.precision == BF16
        self._device_type = "cpu" if self.device is None else self.device.type
        if self._is_bfloat16:
            warn_if_emulated(None if self.device is None else self.device.index)

    def step(self, batch: Batch) -> dict[str, Any] | None:
        if not self._context.is_training:
            return self._forward(batch)
        clock = self._context.clock
        self._optimizer.zero_grad()
        outputs, is_finite = self._differentiate(batch)
        if not is_finite:
            pulls = [entry.pull for entry in self._engine.tape.take()]
            _blame_outputs(batch, outputs)
            if self._box.config.skip_bad_gradients:
                return None
            loss = f"is {outputs['loss'].item():g}, and it" if self._box.ranks == 1 else "of a rank"
            hint = _NEW_KEY_HINT if any(map(self._has_read_new_keys, pulls)) else ""
            raise DataError(
                f"the loss {loss} or a dense gradient is not finite; nothing was learned from this "
                f"batch{hint}"
            )
        clock.charge("backward")
        is_applied = self._push(batch)
        clock.charge("push")
        if is_applied:
            self._sparse.step_dense()
            if self._context.schedule is not None:
                self._context.schedule.step()
        # Inside a caller's autocast, the next batch would still see casts of the old weights.
        torch.clear_autocast_cache()
        clock.charge("optimizer")
        return outputs if is_applied else None

    def _differentiate(self, batch: Batch) -> tuple[dict[str, Any], bool]:
        """The outputs, and whether the loss and its dense gradients are finite."""
        outputs = self._forward_and_backward(batch)
        return outputs, self._is_finite(outputs["loss"])

    def can_count(self, batch: Batch, outputs: Mapping[str, Any], scores: Scores) -> bool:
        return all(has_one_per_record(batch, outputs, name, self.device) for name in scores)

    def open_queue(
        self, batch: Batch, outputs: Mapping[str, Any], wanted: Wanted
    ) -> StepQueue | None:
        device = self.device
        tensors = [*self.module.parameters(), *self.module.buffers(), *self._trained]
        tensors += [outputs[name] for name in ({"loss"} | wanted.kept) & outputs.keys()]
        is_there = all(isinstance(it, Tensor) and it.device == device for it in tensors) and all(
            outputs[name].shape[:1] == (len(batch),) for name in wanted.kept & outputs.keys()
        )
        if device is None or not (is_there and gpu_tensors.is_shared(self._engine, device)):
            if self._context.cuda_graph:
                warn_of_no_graph("the model and its outputs are not all on the wrapper's GPU")
            return None
        run = self._zero_and_differentiate if self._context.is_training else self._forward
        step = TorchStep(
            self._model, self.module, self._sparse, self.mode, self._context, device, run
        )
        return TorchQueue(step, wanted, batch)

    def _zero_and_differentiate(self, batch: Batch) -> dict[str, Any]:
        self._optimizer.zero_grad()
        return self._forward_and_backward(batch)

    def _forward_and_backward(self, batch: Batch) -> dict[str, Any]:
        weight, self._unchecked_weight = self._unchecked_weight, None
        read = state_of(batch).read = None if weight is None else set[str]()
        with _sparing_batch_norms(self.module) if len(batch) == 1 else nullcontext():
            outputs = self._forward(batch)
        loss = _loss(outputs)
        if read is not None and weight not in read:
            raise ValueError(
                f"the weight {weight!r} would have no effect, since {type(self._model).__name__} "
                f"computes its own loss and never reads it; multiply each record's loss by "
                f"batch.tensor({weight!r})"
            )
        if self._may_lack_optimizer:
            self._may_lack_optimizer = False
            _check_no_parameters(loss)
        watched = {name: _rows(outputs.get(name)) for name in sorted(self._context.watched)}
        for rows in watched.values():
            if rows is not None and rows.requires_grad:
                rows.retain_grad()
        loss.backward()
        for name, rows in watched.items():
            if rows is not None and rows.requires_grad and rows.grad is not None:
                offsets = getattr(outputs[name], "offsets", None)
                gradient = rows.grad if offsets is None else Sequences(rows.grad, offsets)
                outputs[name + GRADIENT_SUFFIX] = gradient
        if not self._context.update_sparse:
            self._engine.tape.take()
        return outputs

    def _has_read_new_keys(self, pull: Pull) -> bool:
        """Whether some of its keys had a vector of zeros, which eager vectors would change."""
        table = self._engine.settings_for(pull.batch, pull.slots)
        if table.config.eager_vectors or not table.width:
            return False
        is_zero = ~self._engine.native.pull(pull, None, None)[..., -table.width :].any(2)
        has_keys = pull.batch.lengths(pull.slots) > 0 if pull.keys is None else True
        return bool((is_zero & has_keys).any())

    def _push(self, batch: Batch) -> bool:
        return self._sparse.push()

    def parameters(self) -> dict[str, Any]:
        values: dict[str, Any] = dict(self.module.named_buffers())
        for name, parameter in self.module.named_parameters():
            values[name] = parameter
            if parameter.grad is not None and self._context.is_training:
                values[name + GRADIENT_SUFFIX] = parameter.grad
        return values

    def _is_finite(self, loss: Tensor) -> bool:
        """Checks the tensors' sums all at once, so that it waits for a GPU only once."""
        gradients = (parameter.grad for parameter in self._trained if parameter.grad is not None)
        sums = [values.detach().sum(dtype=torch.float32) for values in (loss, *gradients)]
        return bool(torch.stack([total.to(loss.device) for total in sums]).isfinite().all())

    def _forward(self, batch: Batch) -> dict[str, Any]:
        mode = self.mode
        clock = self._context.clock
        mode.pull_seconds = 0.0
        mode.batches = {batch}
        state_of(batch).is_bfloat16 = self._is_bfloat16
        # Disabled, it would also disable a caller's.
        with (
            torch.autocast(self._device_type, torch.bfloat16)
            if self._is_bfloat16
            else nullcontext()
        ):
            outputs = named_outputs(
                self._model(batch if self.device is None else batch.to(self.device))
            )
        if self._context.labels:
            outputs |= _predictions(outputs, len(batch), self._context.labels)
        clock.seconds["pull"] += mode.pull_seconds
        clock.seconds["forward"] -= mode.pull_seconds
        clock.charge("forward")
        return outputs


@contextmanager
def _sparing_batch_norms(model: nn.Module) -> Iterator[None]:
    """A pass may end in a batch of one record, which has no variance: use the running one."""

    def choose_mode(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        norm.train(not inputs or inputs[0].numel() > inputs[0].shape[1])

    kinds = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
    norms = [part for part in model.modules() if isinstance(part, kinds) and part.training]
    with ExitStack() as stack:
        for norm in norms:
            stack.callback(norm.train)
            stack.enter_context(norm.register_forward_pre_hook(choose_mode))
        yield


def _predictions(outputs: dict[str, Any], records: int, labels: Sequence[str]) -> dict[str, Tensor]:
    """With several labels, each one's column as an output of its own, which a metric can read."""
    shape = (records, len(labels))
    pred = outputs.get("pred")
    found = tuple(getattr(pred, "shape", ()))
    if pred is None or not (found == shape or (*found, 1) == shape):
        has = f"only {', '.join(outputs)}" if pred is None else f"one of shape {list(found)}"
        raise ValueError(
            f"the model must return a 'pred' of shape {list(shape)}, with each record's "
            f"probability of {', '.join(labels)}, but it returns {has}"
        )
    if not labels[1:]:
        return {}
    return dict(zip(prediction_names(labels), pred.detach().unbind(1), strict=True))


def _loss(outputs: dict[str, Any]) -> Tensor:
    loss = outputs.get("loss")
    if loss is None:
        known = ", ".join(outputs) or "none"
        raise ValueError(f"to train, a model must return an output named 'loss'; it has: {known}")
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise ValueError("'loss' must be a tensor of one value: the mean over the batch's records")
    if not loss.requires_grad:
        raise ValueError("the loss depends on nothing that this sweep could train")
    return loss


def _check_no_parameters(loss: Tensor) -> None:
    if any(isinstance(getattr(node, "variable", None), nn.Parameter) for node in graph_of(loss)):
        raise ValueError(
            "the model has dense parameters, so it needs an optimizer, such as "
            "torch.optim.Adam(model.parameters()); or freeze them with requires_grad_(False)"
        )


def _rows(output: Any) -> Tensor | None:
    rows = output.values if isinstance(output, Sequences) else output
    return rows if isinstance(rows, Tensor) else None


def _blame_outputs(batch: Batch, outputs: Mapping[str, Any]) -> None:
    """For a torch loss that is not finite: blames the first record with such an output."""
    tensors = (value for value in outputs.values() if hasattr(value, "isfinite"))
    is_bad = np.zeros(len(batch), bool)
    for tensor in tensors:
        if len(batch) and tensor.shape[:1] == (len(batch),) and not tensor.is_sparse:
            is_bad |= ~_arguments.array(tensor.isfinite()).reshape(len(batch), -1).all(1)
    # If all are bad, the cause is the model, or a layer that mixes the records.
    has_culprit = is_bad.any() and (len(batch) == 1 or not is_bad.all())
    state_of(batch).native.blame(int(is_bad.argmax()) if has_culprit else None)
