"""Trains TorchRec's DLRM on Parquet files and saves it, or scores a file with a saved one."""

import argparse
import os
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow.parquet as pq
import torch
from torch import Tensor, nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.models.dlrm import DLRM
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

from workload import DENSE, DENSE_COLUMNS, ID_COLUMNS, SLOTS, VOCABULARIES

JOB = tomllib.loads(Path(__file__).with_name("dlrm.toml").read_text())
BATCH, DIM, LAYERS = JOB["batch_size"], JOB["dim"], JOB["model_options"]
INITIAL_RANGE = JOB["config"]["initial_range"]
# boxps adds its 1e-8 to the gradient of the summed loss, and this is the same for the mean.
ROW_OPTIMIZER = {"lr": JOB["config"]["embedx_optimizer"]["learning_rate"], "eps": 1e-8 / BATCH}


def table(name: str, rows: int) -> EmbeddingBagConfig:
    limits = {"weight_init_min": -INITIAL_RANGE, "weight_init_max": INITIAL_RANGE}
    return EmbeddingBagConfig(rows, DIM, name, feature_names=[name], **limits)


def unsharded(rows: list[int]) -> DLRM:
    tables = list(map(table, ID_COLUMNS, rows))
    bags = EmbeddingBagCollection(tables, device=torch.device("meta"))
    return DLRM(bags, DENSE, [*LAYERS["bottom"], DIM], [*LAYERS["hidden"], 1], torch.device("cpu"))


class Stock:
    """As TorchRec's example sets it up: a table for each column, which sharding fuses."""

    def __init__(self, rows: int, scratch: str) -> None:
        # Under Zipf's law, the ids that occur grow more slowly than the vocabulary.
        shares = np.sqrt(VOCABULARIES)
        self.rows = (rows * shares // shares.sum()).astype(int).tolist()
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group("gloo", f"file://{scratch}/group", None, 1, 0)
        self.dlrm = unsharded(self.rows)
        tables = self.dlrm.sparse_arch.parameters()
        _apply_optimizer_in_backward(RowWiseAdagrad, tables, ROW_OPTIMIZER)
        # One rank has no gradients to average.
        self.model = DistributedModelParallel(self.dlrm, init_data_parallel=False)

    def features(self, ids: np.ndarray, lengths: Tensor) -> KeyedJaggedTensor:
        size = ids.shape[1]
        values = torch.from_numpy(ids.ravel())
        known = {"stride": size, "length_per_key": [size] * SLOTS}
        return KeyedJaggedTensor(ID_COLUMNS, values, lengths=lengths, **known)


class OneFeature(nn.Module):
    """All columns in one table and one feature, so that the rows arrive as DLRM needs them."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.bags = FusedEmbeddingBagCollection([table("ids", rows)], RowWiseAdagrad, ROW_OPTIMIZER)

    def forward(self, features: KeyedJaggedTensor) -> Tensor:
        return self.bags(features).values().view(-1, SLOTS, DIM)


class Products(nn.Module):
    """The interaction as `examples/dlrm.py` writes it, which is faster than TorchRec's own."""

    def __init__(self) -> None:
        super().__init__()
        first, second = torch.triu_indices(SLOTS + 1, SLOTS + 1, 1)
        self.pairs = first * (SLOTS + 1) + second

    def forward(self, dense_features: Tensor, sparse_features: Tensor) -> Tensor:
        vectors = torch.cat([dense_features[:, None], sparse_features.to(dense_features.dtype)], 1)
        products = (vectors @ vectors.transpose(1, 2)).flatten(1)
        pairs = products.gather(1, self.pairs.expand(len(products), -1))
        return torch.cat([dense_features, pairs], 1)


class Tuned:
    """The fastest form that was found."""

    def __init__(self, rows: int, scratch: str) -> None:
        self.rows = [rows] * SLOTS
        self.model = self.dlrm = unsharded([1] * SLOTS)
        self.dlrm.sparse_arch = OneFeature(rows)
        self.dlrm.inter_arch = Products()
        # The checksum would take most of the save's time.
        torch.serialization.set_crc32_options(False)
        for part in self.dlrm.modules():
            if hasattr(part, "_activation_fn"):
                part._activation_fn = torch.relu_  # noqa: SLF001

    def features(self, ids: np.ndarray, lengths: Tensor) -> KeyedJaggedTensor:
        return KeyedJaggedTensor(["ids"], torch.from_numpy(ids.T.ravel()), lengths=lengths)


def logits_and_labels(
    form: Stock | Tuned, files: list[Path], precision: str
) -> Iterator[tuple[Tensor, Tensor]]:
    ones = torch.ones(SLOTS * BATCH, dtype=torch.int32)
    for file in files:
        columns = pq.ParquetFile(file).read()
        dense = torch.from_numpy(np.stack([columns[it].to_numpy() for it in DENSE_COLUMNS], 1))
        labels = torch.from_numpy(columns["label"].to_numpy().astype(np.float32))
        # The ids are hashes already, so the remainder is a fair row.
        ids = np.empty((SLOTS, len(labels)), np.int32)
        for own, name, rows in zip(ids, ID_COLUMNS, form.rows, strict=True):
            own[:] = columns[name].to_numpy().view(np.uint64) % rows
        for start in range(0, len(labels), BATCH):
            part = slice(start, start + BATCH)
            features = form.features(ids[:, part], ones[: ids[:, part].size])
            with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
                logits = form.model(dense[part], features)
            yield logits[:, 0].float(), labels[part]


def train(form: Stock | Tuned, files: list[Path], precision: str, path: Path) -> None:
    dense = [*form.dlrm.dense_arch.parameters(), *form.dlrm.over_arch.parameters()]
    optimizer = torch.optim.Adam(dense, fused=True)
    for logits, labels in logits_and_labels(form, files, precision):
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
        optimizer.step()
    with path.open("wb") as file:
        torch.save(form.model.state_dict(), file)
        file.flush()
        os.fsync(file.fileno())


def score(form: Stock | Tuned, files: list[Path], path: Path) -> None:
    form.model.load_state_dict(torch.load(path, weights_only=False))
    with torch.no_grad():
        scores = [logits.sigmoid() for logits, _ in logits_and_labels(form, files, "fp32")]
    np.savetxt(sys.stdout, torch.cat(scores).numpy())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("train", "score"))
    parser.add_argument("form", choices=("stock", "tuned"))
    parser.add_argument("model", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    # Half as many cost 0.001 of AUC.
    parser.add_argument("--rows", type=int, default=1 << 24, help="of all tables together")
    options = parser.parse_args()
    torch.manual_seed(0)
    with TemporaryDirectory() as scratch:
        form = {"stock": Stock, "tuned": Tuned}[options.form](options.rows, scratch)
        if options.action == "train":
            train(form, options.files, options.precision, options.model)
        else:
            score(form, options.files, options.model)


if __name__ == "__main__":
    main()
