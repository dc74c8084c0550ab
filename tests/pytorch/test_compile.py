"""A network that takes a `Batch`, under `torch.compile`."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import boxps
from boxps.torch import Embedding
from helpers import multislot_text, random_records
from mixed_tables import fingerprints

pytestmark = pytest.mark.cpu_only

SLOTS = [boxps.Slot("label", "float32", dense=1), boxps.Slot("a"), boxps.Slot("b", table="wide")]


class TwoPulls(nn.Module):
    def __init__(self, box):
        super().__init__()
        self.a = Embedding(box)
        self.b = Embedding(box, ["b"], pooling="mean")
        self.head = nn.Linear(4 + 7, 1)

    def forward(self, batch):
        rows = torch.cat([self.a(batch), self.b(batch)], 2).view(len(batch), -1)
        pred = self.head(rows).sigmoid()
        assert "label" in batch
        return {"pred": pred, "loss": (pred - batch.tensor("label")).square().mean()}


def opened(dataset):
    box = boxps.BoxWrapper(3, tables={"wide": boxps.TableSpec(6)})
    lines = multislot_text(random_records(0, 230, keys=40)).splitlines()
    text = "".join(f"1 {number % 2} {line}\n" for number, line in enumerate(lines))
    (data := dataset(box, text, SLOTS, batch_size=10)).begin_pass()
    torch.manual_seed(0)
    return box, data, TwoPulls(box)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_graph_pulls_bfloat16_only_in_a_sweep_of_that_precision(dataset):
    torch.compiler.reset()
    results, seen = [], set()
    for is_compiled in (False, True):
        box, data, model = opened(dataset)

        def step(batch, model=model):
            rows = torch.cat([model.a(batch), model.b(batch)], 2)
            return {"rows": rows, "loss": (rows.float() - 1).square().mean()}

        run = torch.compile(step, backend="aot_eager", fullgraph=True) if is_compiled else step
        for precision, dtype in [("bf16", torch.bfloat16), ("fp32", torch.float32)]:
            boxps.train_from_dataset(
                run, data, precision=precision, on_batch=lambda _, it: seen.add(it["rows"].dtype)
            )
            assert (seen.pop(), seen) == (dtype, set())
        data.end_pass()
        results.append(fingerprints(box))
    assert results[0] == results[1]


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_two_pulls_are_one_graph_that_takes_the_same_steps(dataset, backend):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    results = []
    for is_compiled in (False, True):
        box, data, model = opened(dataset)
        if is_compiled:
            model = torch.compile(model, backend=counter, fullgraph=True)
        dense = torch.optim.SGD(model.parameters(), 0.5)
        boxps.train_from_dataset(model, data, dense)
        assert counter.frame_count == is_compiled
        # Other sizes of batch make one more graph, for any size. Inductor may make two.
        for size in (17, 23):
            boxps.train_from_dataset(model, data, dense, batch_size=size, update_sparse=size == 17)
        assert counter.frame_count <= 2 + (backend == "inductor")
        data.end_pass()
        rows = [torch.from_numpy(table.pull(range(40))) for table in box.tables.values()]
        results.append([*rows, *model.parameters()])
    torch.testing.assert_close(*results)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_compiled_network_refuses_another_wrapper_s_batch(dataset):
    (_, _, model), (_, data, _) = opened(dataset), opened(dataset)
    with pytest.raises(boxps.StateError, match="another BoxWrapper"):
        torch.compile(model, backend="eager", fullgraph=True)(next(iter(data)))
