"""Against TorchRec and FBGEMM, which need a torch of their own: `make test-torchrec` has one."""

import copy
import re
import tomllib
import warnings
from pathlib import Path

import pyarrow as pa
import pytest
import torch

import boxps
from boxps.torch import SparseOptimizer
from boxps.trainer import Trainer

with warnings.catch_warnings(action="ignore"):
    torchrec = pytest.importorskip("torchrec", reason="`make test-torchrec` runs these")
    from torchrec.models.dlrm import DLRM
    from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
    from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore")]

FEATURES = ["user", "item", "history", "tags"]


def tables(*widths, shared=()):
    sum_, mean = torchrec.PoolingType.SUM, torchrec.PoolingType.MEAN
    specs = [
        ("users", ["user", *shared], sum_),
        ("goods", ["item", "history"], sum_),
        ("tags", ["tags"], sum_ if shared else mean),
    ]
    return [
        torchrec.EmbeddingBagConfig(200, width, name, feature_names=features, pooling=pooling)
        for width, (name, features, pooling) in zip(widths, specs, strict=True)
    ]


def features(size, is_weighted=False, **options):
    lengths = torch.randint(4, (len(FEATURES) * size,))
    ids = torch.randint(200, (int(lengths.sum()),))
    weights = torch.rand(len(ids)) if is_weighted else None
    return torchrec.KeyedJaggedTensor(FEATURES, ids, weights, lengths.int(), **options)


def test_a_converted_dlrm_takes_the_steps_of_fbgemm_s_exact_row_wise_adagrad():
    torch.manual_seed(0)
    ours = DLRM(torchrec.EmbeddingBagCollection(tables(16, 16, 16)), 13, [32, 16], [32, 1])
    theirs = copy.deepcopy(ours)
    fused = FusedEmbeddingBagCollection(
        tables(16, 16, 16), RowWiseAdagrad, {"lr": 0.05, "eps": 1e-8}, device=torch.device("cpu")
    )
    first = copy.deepcopy(ours.sparse_arch.embedding_bag_collection.state_dict())
    with torch.no_grad():
        for name, weight in fused.state_dict().items():
            weight.copy_(first[name])
    theirs.sparse_arch.embedding_bag_collection = fused
    dense = [one for name, one in theirs.named_parameters() if "sparse_arch" not in name]

    ours = boxps.nn.convert(ours)
    assert type(ours.sparse_arch.embedding_bag_collection) is boxps.nn.EmbeddingBagCollection
    optimizers = (
        SparseOptimizer(ours, torch.optim.SGD(ours.parameters(), 0.1)),
        torch.optim.SGD(dense, 0.1),
    )
    for _ in range(20):
        inputs, labels = (torch.randn(64, 13), features(64)), torch.randint(2, (64, 1)).float()
        logits = [model(*inputs) for model in (ours, theirs)]
        torch.testing.assert_close(*logits, rtol=0, atol=1e-5)
        for own, optimizer in zip(logits, optimizers, strict=True):
            optimizer.zero_grad()
            torch.nn.functional.binary_cross_entropy_with_logits(own, labels).backward()
            optimizer.step()
    state = ours.sparse_arch.embedding_bag_collection.state_dict()
    for name, weight in fused.state_dict().items():
        torch.testing.assert_close(state[name], weight, rtol=0, atol=1e-5)
        assert (weight - first[name]).abs().mean() > 0.01


@pytest.mark.parametrize("is_weighted", [False, True])
def test_a_collection_gives_torchrec_s_keys_and_values(is_weighted):
    theirs = torchrec.EmbeddingBagCollection(tables(4, 8, 3, shared=["item"]), is_weighted)
    made = boxps.nn.EmbeddingBagCollection(tables(4, 8, 3, shared=["item"]), is_weighted)
    made.load_state_dict(theirs.state_dict())
    inverse = FEATURES, torch.randint(5, (len(FEATURES), 9))
    deduplicated = features(5, True, stride_per_key_per_rank=[[5]] * 4, inverse_indices=inverse)
    for ours in (made, boxps.nn.convert(copy.deepcopy(theirs))):
        for inputs in (features(7, True), deduplicated):
            got, wanted = ours(inputs), theirs(inputs)
            assert (got.keys(), got.length_per_key()) == (wanted.keys(), wanted.length_per_key())
            torch.testing.assert_close(got.values(), wanted.values())


def test_the_unpooled_collection_converts_and_a_fused_one_is_refused():
    table = torchrec.EmbeddingConfig(200, 4, "all", feature_names=FEATURES)
    theirs = torchrec.EmbeddingCollection([table])
    ours, inputs = boxps.nn.convert(copy.deepcopy(theirs)), features(6)
    assert torch.equal(ours(inputs)["tags"].values(), theirs(inputs)["tags"].values())
    fused = FusedEmbeddingBagCollection(tables(4, 4, 4), torch.optim.SGD, {"lr": 1})
    with pytest.raises(ValueError, match="keeps its rows to itself"):
        boxps.nn.convert(fused)


def test_the_manual_s_dlrm_for_the_job_learns_what_only_a_pair_of_ids_tells(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "guide" / "from-pytorch.md").read_text()
    code, job = re.findall(r"```(?:python title=\S+|toml)\n(.*?)```", page, re.DOTALL)
    (tmp_path / "ported.py").write_text(code)
    user, item = torch.randint(20, (2, 20_000), generator=torch.manual_seed(0)).numpy()
    frame = pa.table({"click": user % 2 == item % 2, "user": user, "item": item})
    frame = frame.append_column("price", pa.array([1.5] * len(user)))
    config = tomllib.loads(job)["config"]
    trainer = Trainer(f"{tmp_path}/ported.py:Ported", label="click", dim=16, config=config)
    trainer.fit(frame[:19_000])
    assert trainer.evaluate(frame[19_000:]).auc > 0.99
