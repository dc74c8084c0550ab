"""`TorchQueue`: the `StepQueue` of a torch model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from boxps._batch import Batch, dense_view, state_of
from boxps._engine import gpu_tensors
from boxps._engine.tape import SweepMode
from boxps._model.network.schedule import Snapshot
from boxps._model.queued import capturable, rollback
from boxps._model.queued.graph import StepGraph
from boxps._model.steps import Model, Scores, SweepContext, Wanted, warn_of_no_graph
from boxps.torch._gate import Gate
from boxps.torch._sparse_step import SparseStep

# Among a step's results: the gate after it, and then its loss if it has one.
_STATUS = ""


class TorchStep(NamedTuple):
    """What a queue needs of a stepper."""

    model: Model
    module: nn.Module
    sparse: SparseStep
    mode: SweepMode
    context: SweepContext
    device: torch.device
    # The forward pass, and in training the backward pass.
    run: Callable[[Batch], dict[str, Any]]


@dataclass
class _Lasting:
    """What a graph has the addresses of. A ready-made network keeps it from sweep to sweep."""

    gate: Gate
    backups: rollback.Backups
    graph: StepGraph | None = None


class _Queued(NamedTuple):
    results: dict[str, Tensor]
    records: int
    pushes_before: int
    optimizer_before: rollback.HostState | None
    schedule_before: Snapshot | None


def has_one_per_record(batch: Batch, outputs: Mapping[str, Any], name: str, device: Any) -> bool:
    """Whether a variable is on the GPU, with one value for each record."""
    if name not in outputs:
        return state_of(batch).native.dense_width(name) == 1
    values = outputs[name]
    is_there = isinstance(values, Tensor) and values.device == device and not values.is_sparse
    return is_there and values.shape in ((len(batch),), (len(batch), 1))


class TorchQueue:
    def __init__(self, step: TorchStep, wanted: Wanted, first: Batch) -> None:
        self._step = step
        self._wanted = wanted
        self._engine = step.sparse.engine
        self._optimizer = step.sparse.dense if step.context.is_training else None
        self._is_gated = rollback.obeys_gate(self._optimizer)
        self._queued: list[_Queued] = []
        # The step that has raised an error, if the latest has.
        self._broken: _Queued | None = None
        self._latest_len = len(first)
        is_ready_made = step.context.is_training and capturable.is_ready_made(
            step.model, self._optimizer
        )
        own = self._engine.lasting.get(step.module) if is_ready_made else None
        if own is None or not own.backups.are_of(self._ungated()):
            own = _Lasting(Gate(step.device), rollback.Backups(self._ungated()))
        if is_ready_made:
            self._engine.lasting[step.module] = own
        self._own: _Lasting = own
        own.gate.flag.zero_()
        requested = step.context.cuda_graph
        self._uses_graph = step.context.is_training and (
            is_ready_made if requested is None else requested
        )
        if self._uses_graph and (cause := self._obstacle(first)):
            self._give_up_graph(cause)
        self._settings = self._uses_graph and self._fixed_settings()

    def add(self, batch: Batch) -> bool:
        if not self._own.backups.are_of(ungated := self._ungated()):
            # The model has replaced a tensor, and the steps so far can only be undone in the old.
            if self._uses_graph:
                self._give_up_graph("it replaces a buffer or the optimizer's state in a step")
            if self._queued:
                return False
            self._own.backups = rollback.Backups(ungated)
        optimizer = None if self._is_gated else self._optimizer
        before = None if optimizer is None else rollback.copy_host_state(optimizer)
        schedule = self._step.context.schedule
        pushes = self._engine.gpu.unconfirmed_pushes()
        queued = self._broken = _Queued(
            {}, len(batch), pushes, before, schedule and schedule.snapshot()
        )
        state = state_of(batch)
        state.device = self._step.device
        self._step.mode.gate = self._own.gate
        try:
            results = self._run(batch)
        finally:
            self._step.mode.gate = state.dense = state.cvm = None
        if results is None:
            return False
        self._queued.append(queued._replace(results=results))
        self._broken = None
        # The host cannot see the gate, so this is undone if the step proves to have failed.
        if schedule is not None:
            schedule.step()
        return True

    def wait(self) -> list[dict[str, Any]]:
        queued, broken = self._queued, self._broken
        self._queued, self._broken = [], None
        statuses = torch.stack([one.results[_STATUS] for one in queued]).tolist() if queued else []
        count = sum(not is_closed for is_closed, *_ in statuses)
        failed = queued[count] if count < len(queued) else broken
        gpu = self._engine.gpu
        # A step that is interrupted after its push has changed the table all the same.
        is_refused = failed is not None and bool(self._own.gate.flag)
        gpu.confirm(failed.pushes_before if failed and is_refused else gpu.unconfirmed_pushes())
        if failed is not None:
            self._undo(failed)
        taken = [{"loss": loss[0]} if loss else {} for _, *loss in statuses[:count]]
        for name in queued[0].results.keys() - {_STATUS} if count else ():
            values = torch.cat([one.results[name] for one in queued[:count]]).cpu()
            parts = values.split([one.records for one in queued[:count]])
            for outputs, part in zip(taken, parts, strict=True):
                outputs[name] = part
        return taken

    def _run(self, batch: Batch) -> dict[str, Tensor] | None:
        """`None` if it has tried a graph and failed, half way through the step."""
        # A graph is not worth making for the short batch at the end.
        is_usual = self._latest_len == len(batch)
        self._latest_len = len(batch)
        if self._uses_graph and is_usual:
            own = self._own
            graph = own.graph = own.graph or StepGraph(self._step.device)
            try:
                results = graph.run(batch, self._take_step, self._settings)
            except BaseException as error:
                if not graph.is_rehearsing:
                    # Nothing of this step has run, so it has not done so itself.
                    own.backups.refresh(own.gate)
                if not isinstance(error, Exception):
                    own.graph = None
                    raise
                self._give_up_graph(str(error).partition("\n")[0])
                return None
            self._step.context.clock.charge("graph")
            if results is not None:
                return results
        return self._take_step(batch)

    def _take_step(self, batch: Batch) -> dict[str, Tensor]:
        step = self._step
        gate = self._own.gate
        self._own.backups.refresh(gate)
        outputs = step.run(batch)
        scores = [self._checked(batch, outputs, names) for names in self._wanted.histograms]
        if step.context.is_training:
            gradients = (it.grad for it in step.sparse.parameters() if it.grad is not None)
            gate.close_unless_finite([outputs["loss"].detach(), *gradients])
            step.context.clock.charge("backward")
            step.sparse.push(gate=gate)
            step.context.clock.charge("push")
            self._step_dense(gate)
            step.context.clock.charge("optimizer")
        for number, tensors in enumerate(scores):
            arrays = map(gpu_tensors.by_address, tensors)
            self._engine.gpu.count_scores(number, next(arrays), next(arrays), gate.flag.data_ptr())
        status = [gate.flag.double()]
        if (loss := outputs.get("loss")) is not None:
            status.append(loss.detach().double().mean())
        kept = {name: outputs[name].detach().clone() for name in self._wanted.kept & outputs.keys()}
        step.context.clock.charge("metrics")
        return kept | {_STATUS: torch.stack(status)}

    def _checked(self, batch: Batch, outputs: Mapping[str, Any], names: Scores) -> list[Tensor]:
        variables = (
            outputs[name] if name in outputs else dense_view(batch, name) for name in names
        )
        predictions, labels = (it.detach().reshape(-1).float().contiguous() for it in variables)
        self._own.gate.close_if_any(predictions.clamp(0, 1) != predictions)
        self._own.gate.close_unless_binary(labels)
        return [predictions, labels]

    def _step_dense(self, gate: Gate) -> None:
        told = vars(self._optimizer) if self._optimizer and self._is_gated else {}
        told["found_inf"] = gate.flag
        try:
            with capturable.allowing_capture(self._optimizer):
                self._step.sparse.step_dense()
        finally:
            del told["found_inf"]
        # Inside a caller's autocast, the next batch would still see casts of the old weights.
        torch.clear_autocast_cache()

    def _ungated(self) -> list[Tensor]:
        """What a step changes on the GPU, even behind a closed gate."""
        if not self._step.context.is_training:
            return []
        values = list(self._step.module.buffers())
        if not self._is_gated:
            values += [*self._step.sparse.parameters(), *rollback.state_of(self._optimizer)]
        return list(filter(rollback.is_on_gpu, values))

    def _undo(self, failed: _Queued) -> None:
        self._engine.tape.take()
        self._own.backups.restore()
        self._own.gate.flag.zero_()
        torch.clear_autocast_cache()
        if self._optimizer and failed.optimizer_before is not None:
            self._optimizer.state.clear()
            self._optimizer.state.update(failed.optimizer_before)
        if failed.schedule_before is not None:
            self._step.context.schedule.go_back(failed.schedule_before)

    def _obstacle(self, batch: Batch) -> str | None:
        if state_of(batch).native.is_of_page_views:
            return "batches of page views differ in size"
        if self._step.context.schedule is not None:
            return "its scheduler changes settings that a graph would fix"
        return capturable.obstacle(self._optimizer)

    def _fixed_settings(self) -> Any:
        step = self._step
        model = capturable.fixed_settings(step.module, self._optimizer)
        return (
            model,
            self._wanted,
            step.context.update_sparse,
            step.context.precision,
            step.sparse.clicks,
        )

    def _give_up_graph(self, cause: str) -> None:
        self._uses_graph = False
        self._own.graph = None
        warn_of_no_graph(cause)
