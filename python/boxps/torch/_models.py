"""Ready-made networks. `docs/guide/training.md` gives the reasons for their settings."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any, cast

import torch
from torch import Tensor, nn

from boxps import _arguments
from boxps._batch import Batch, dense_view, state_of
from boxps._data.variables import read_floats
from boxps._dataset.dense_fit import DenseFit
from boxps._dataset.loader import loader_of
from boxps._distributed.operations import Op
from boxps._distributed.ranks import Ranks
from boxps._slot import DEFAULT_TABLE
from boxps.dataset import BoxPSDataset
from boxps.errors import DataError
from boxps.torch._curves import Curves
from boxps.torch._dense import Standardize
from boxps.torch._embedding import Embedding, pull_joined
from boxps.torch._export.batch import GraphBatch, is_in_export
from boxps.torch._joined import aligned, factorization_machine, from_joined, to_joined, write_dense
from boxps.torch._pulling import wants_bfloat16


def _check_labels(batch: Batch, names: list[str]) -> None:
    for name in filter(batch.__contains__, names):
        if (gate := state_of(batch).engine.tape.mode_for(batch).gate) is not None:
            gate.close_unless_binary(dense_view(batch, name))
            continue
        labels = read_floats(batch, name)
        if len(bad := labels[(labels != 0) & (labels != 1)]):
            raise DataError(f"a label must be 0 or 1, not {bad[0]:g}")


class DNN(nn.Module):
    """A multilayer perceptron on every embedded slot's pooled row, and on the dense floats.

    The slots may be in tables of different widths. It returns `logit`, `pred` and, if the records
    have their label, `loss`. Several labels get a head each, and the loss is the sum of theirs.

    Args:
        dataset: It gives the wrapper and the slots, and need not be loaded.
        label: The name of a slot with `dense=1` that holds 0 or 1, or a list of them. By default
            the dataset's labels, or else `label`.
        hidden: The widths of the hidden layers.
        dropout: The share of the pooled rows' values that each training step sets to zero.
    """

    def __init__(
        self,
        dataset: BoxPSDataset,
        *,
        label: str | Sequence[str] | None = None,
        hidden: Sequence[int] = (256, 128),
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        loader = loader_of(_arguments.instance("dataset", dataset, BoxPSDataset))
        settings = loader.read_settings()
        slots = settings.used_slots()
        self._weight = settings.weight
        label = label or settings.labels or "label"
        labels = [label] if isinstance(label, str) else _arguments.names("label", label)
        for name in labels:
            if [slot.dense for slot in slots if slot.name == name] != [1]:
                raise ValueError(f"the label needs a slot {name!r} with dense=1")
        # A label that it does not predict is still not known when it scores.
        targets = {*labels, self._weight, *(settings.labels if settings.more_labels else ())}
        embedded = {
            table: names
            for table in loader.engine.settings
            if (names := [slot.name for slot in slots if slot.is_embedded and slot.table == table])
        } or {DEFAULT_TABLE: []}
        floats = [slot for slot in slots if slot.dtype == "float32" and slot.name not in targets]
        self._labels = labels
        self._dropout = _arguments.share_below_one("dropout", dropout)
        self._dense = [slot.name for slot in floats if slot.dense]
        box = loader.bind()
        self._embeddings = nn.ModuleList(Embedding(box, names) for names in embedded.values())
        # For each table, its slots and the columns of a row.
        self._shapes = [
            (len(names), 1 + loader.engine.settings[table].width)
            for table, names in embedded.items()
        ]
        self._sparse_widths = [slots * columns for slots, columns in self._shapes]
        self._dense_widths = [slot.dense for slot in floats if slot.dense]
        self._dense_width = sum(self._dense_widths)
        self._curves: Curves | None = None
        self.standardize = Standardize(self._dense_width)
        widths = [_arguments.integer("each of hidden", width, 1) for width in hidden]
        inputs = sum(self._sparse_widths) + self._dense_width
        if not widths or not inputs:
            raise ValueError("a network needs a hidden layer, and a slot besides the label")
        self.first = nn.Linear(inputs, widths[0])
        self.hidden = nn.ModuleList(nn.Linear(*shape) for shape in pairwise(widths))
        self.last = nn.Linear(widths[-1], len(labels))
        self._is_started = False
        loader.engine.has_network = True

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """`logit` and `pred` are [B, labels], and `loss` is the mean over the batch."""
        if isinstance(batch, GraphBatch):
            return self._score_inputs([embedding(batch) for embedding in self._embeddings], batch)
        rows = self._pull(batch)
        if self._dropout and self.training:
            rows = [nn.functional.dropout(part, self._dropout) for part in rows]
        ranks = state_of(batch).engine.ranks
        # Other ranks wait for this one's collective calls, so there the labels are checked last.
        if ranks.is_alone:
            _check_labels(batch, self._labels)
        curves = self._curves if self.training and torch.is_grad_enabled() else None
        if curves is not None:
            curves.follow_pass(batch, self._dense, self.standardize)
        floats = [dense_view(batch, name) for name in self._dense]
        dense = (
            torch.cat(floats, 1)
            if floats
            else rows[0].new_empty(len(batch), 0, dtype=torch.float32)
        )
        logit, passed = self._logit_of_floats(rows, dense, batch)
        outputs = {"logit": logit, "pred": logit.detach().sigmoid()}
        if all(name in batch for name in self._labels):
            if (state := state_of(batch)).label not in batch:
                # The dataset knows of no label, so this one counts the clicks.
                state.label = self._labels[0]
            columns = [dense_view(batch, name) for name in self._labels]
            labels = torch.cat(columns, 1) if columns[1:] else columns[0]
            weights = (
                dense_view(batch, self._weight).to(logit)
                if self._weight and self._weight in batch
                else None
            )
            loss = nn.functional.binary_cross_entropy_with_logits(logit, labels.to(logit), weights)
            outputs["loss"] = loss * len(columns) if columns[1:] else loss
            if curves is not None and passed is not None and self._is_started:
                errors = outputs["pred"] - labels.to(logit)
                curves.learn_spikes(passed, errors if weights is None else errors * weights, ranks)
            self._start_from(labels, ranks)
        if not ranks.is_alone:
            _check_labels(batch, self._labels)
        return outputs

    def _pull(self, batch: Batch) -> list[Tensor]:
        """Each table's pooled rows. In bfloat16 they are one matrix, with room for the floats."""
        if not (isinstance(batch, Batch) and wants_bfloat16(batch)):
            return [embedding(batch) for embedding in self._embeddings]
        starts = accumulate(self._sparse_widths, initial=0)
        embeddings: dict[int, Any] = dict(zip(starts, self._embeddings, strict=False))
        return [pull_joined(embeddings, batch, aligned(self.first.in_features))]

    def _score_inputs(self, rows: list[Tensor], batch: GraphBatch) -> dict[str, Tensor]:
        """All dense slots are one input, since each input costs a server time."""
        dense = rows[0].new_zeros(len(batch), 0)
        if self._dense:
            dense = batch.read("dense", self._dense)
        logit, _ = self._logit_of_floats(rows, dense, batch)
        return {"logit": logit, "pred": logit.sigmoid()}

    def _logit_of_floats(
        self, rows: list[Tensor], dense: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor | None]:
        """From the floats as they were read. Also returns where they lie on any curves."""
        passed = None
        if self._curves is not None:
            dense, passed = self._curves(dense, self.standardize, batch)
        elif self._dense:
            dense = self.standardize(dense, batch)
        if rows[0].ndim == 2:
            logit = self._logit_of_joined(write_dense(rows[0], dense, sum(self._sparse_widths)))
        else:
            # Under autocast, half precision would leave too few different predictions.
            logit = self._logit(rows, dense).to(rows[0].dtype)
        if self._curves is not None and passed is not None:
            logit = logit + self._curves.spike_logits(passed)
        return logit, passed

    def _logit(self, rows: list[Tensor], dense: Tensor) -> Tensor:
        """[B, labels], from each table's pooled rows [B, S, 1 + D + E] and floats [B, n]."""
        # A product each, because joining the inputs would copy the rows, and then their gradient.
        *weights, dense_weight = self.first.weight.split(
            [*self._sparse_widths, self._dense_width], 1
        )
        values = torch.addmm(self.first.bias, rows[0].flatten(1), weights[0].T)
        for part, weight in zip([*rows[1:], dense], [*weights[1:], dense_weight], strict=True):
            if part is dense and not self._dense and is_in_export():
                continue
            # Autocast leaves a call that works in place alone.
            values = values.addmm_(part.flatten(1).to(values.dtype), weight.T.to(values.dtype))
        values = values.relu_()
        for layer in self.hidden:
            values = layer(values).relu_()
        logit: Tensor = self.last(values)
        return logit

    def _logit_of_joined(self, joined: Tensor) -> Tensor:
        """As `_logit`, from bfloat16 to float32."""
        values = from_joined(self.first, joined).relu_()
        for layer in self.hidden:
            values = layer(values).relu_()
        # Near a rare label's logit, the next bfloat16 has 3% more clicks.
        return nn.functional.linear(values, self.last.weight).float() + self.last.bias

    def get_extra_state(self) -> Tensor:
        """For `state_dict`: whether the last bias has been set from the first batch's clicks."""
        return torch.tensor(self._is_started)

    def set_extra_state(self, state: Tensor) -> None:
        """For `load_state_dict`."""
        self._is_started = bool(state)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        # The tensors say whether it has curves, whoever has built it.
        named = {name: it for name, it in state.items() if name.startswith(f"{prefix}_curves.")}
        arrays = {name: _arguments.array(tensor) for name, tensor in named.items()}
        fit = DenseFit.from_tensors(arrays, f"{prefix}_curves.")
        if fit is None and f"{prefix}standardize.mean" in state:
            self._curves = None
        elif fit is not None and self._curves is None:
            add_curves(self, fit)
        super()._load_from_state_dict(state, prefix, *others)

    def _start_from(self, labels: Tensor, ranks: Ranks) -> None:
        """Where clicks are rare, small steps would take thousands of batches to find their rate."""
        if self.training and torch.is_grad_enabled() and not self._is_started:
            self._is_started = True
            counts = torch.tensor([*map(float, (labels == 1).sum(0).tolist()), len(labels)])
            if not ranks.is_alone:
                counts = ranks.transport.all_reduce(Op.BASE_RATE, counts)
            self.last.bias.data.copy_(((counts[:-1] + 0.5) / (counts[-1] + 1)).logit())


class DeepFM(DNN):
    """`DNN`, plus a factorization machine on the same rows (Guo et al., 2017).

    With several tables, each slot's row is first projected to the greatest width by a learned
    matrix, which starts as the identity (as in mixed-dimension embeddings; Ginart et al., 2019).
    """

    def __init__(
        self,
        dataset: BoxPSDataset,
        *,
        label: str | Sequence[str] | None = None,
        hidden: Sequence[int] = (256, 128),
        dropout: float = 0.0,
    ) -> None:
        super().__init__(dataset, label=label, hidden=hidden, dropout=dropout)
        # With several labels, each learns how much the factorization machine says of it.
        heads = len(self._labels)
        self.scales = nn.Parameter(torch.ones(heads)) if heads > 1 else None
        self.projections = nn.ParameterList()
        if len(self._shapes) > 1:
            self._project(0)

    def _project(self, least_width: int) -> None:
        target = max(1 + least_width, *(columns for _, columns in self._shapes))
        self.projections = nn.ParameterList(
            torch.eye(columns, target).repeat(slots, 1, 1) for slots, columns in self._shapes
        )

    def _logit(self, rows: list[Tensor], dense: Tensor) -> Tensor:
        # The difference of squares needs more precision than autocast's.
        alike = self._alike(rows).to(rows[0].dtype)
        sums = alike.sum(1)
        pairs = sums[:, 1:].square().sum(1) - alike[..., 1:].square().sum((1, 2))
        return super()._logit(rows, dense) + self._for_heads(sums[:, 0] + pairs / 2)

    def _logit_of_joined(self, joined: Tensor) -> Tensor:
        widths = [*self._sparse_widths, joined.shape[1] - sum(self._sparse_widths)]
        parts = zip(joined.split(widths, 1), self._shapes, strict=False)
        alike = self._alike([part.view(len(joined), *shape) for part, shape in parts])
        return super()._logit_of_joined(joined) + self._for_heads(factorization_machine(alike))

    def _alike(self, rows: list[Tensor]) -> Tensor:
        """All slots' rows, at one width."""
        if not self.projections:
            return rows[0]
        parts = zip(rows, self.projections, strict=True)
        return torch.cat([torch.einsum("bsc,scw->bsw", *part) for part in parts], 1)

    def _for_heads(self, machine: Tensor) -> Tensor:
        return machine[:, None] if self.scales is None else machine[:, None] * self.scales


class DCN(DNN):
    """`DNN` beside a cross network with low-rank matrices (DCN V2; Wang et al., 2021).

    Args:
        crosses: The cross layers.
        rank: The rank of each one's matrix.
    """

    def __init__(
        self,
        dataset: BoxPSDataset,
        *,
        label: str | Sequence[str] | None = None,
        hidden: Sequence[int] = (256, 128),
        dropout: float = 0.0,
        crosses: int = 2,
        rank: int = 32,
    ) -> None:
        super().__init__(dataset, label=label, hidden=hidden, dropout=dropout)
        width = self.first.in_features
        rank = _arguments.integer("rank", rank, 1)
        self.crosses = nn.ModuleList(
            nn.Sequential(nn.Linear(width, rank, bias=False), nn.Linear(rank, width))
            for _ in range(_arguments.integer("crosses", crosses, 1))
        )
        self.crossed = nn.Linear(width, len(self._labels), bias=False)

    def _logit(self, rows: list[Tensor], dense: Tensor) -> Tensor:
        inputs = values = torch.cat([*(part.flatten(1) for part in rows), dense], 1)
        for cross in self.crosses:
            values = torch.addcmul(values, inputs, cross(values))
        logit: Tensor = super()._logit(rows, dense) + self.crossed(values)
        return logit

    def _logit_of_joined(self, joined: Tensor) -> Tensor:
        values = joined
        for narrowing, widening in cast(Iterable[Any], self.crosses):
            crossed = to_joined(widening, from_joined(narrowing, values))
            # The backward pass of `addcmul` takes twice as many products.
            values = (joined * crossed).add_(values)
        return super()._logit_of_joined(joined) + from_joined(self.crossed, values)


def project(model: nn.Module, least_width: int) -> None:
    """Gives a DeepFM projections to at least that width, whatever its tables."""
    if isinstance(model, DeepFM):
        model._project(least_width)  # noqa: SLF001  It is not public.


def add_curves(model: nn.Module, fit: DenseFit | None) -> None:
    """Gives a ready-made network's dense floats fences and curves: new ones, or of that shape."""
    if isinstance(model, DNN) and (widths := model._dense_widths):  # noqa: SLF001  It is not public.
        curves = Curves(fit or DenseFit.new(widths), len(labels_of(model)))
        model._curves = curves.to(model.last.bias.device).train(model.training)  # noqa: SLF001


def labels_of(model: nn.Module) -> list[str]:
    """Those that a ready-made network predicts. Nothing is known of another's."""
    return model._labels if isinstance(model, DNN) else []  # noqa: SLF001  It is not public.
