"""One rank of a converted model under DDP, which checks itself against one plain process."""

import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import boxps
from boxps.nn import convert, wrapper_of
from boxps.torch import SparseOptimizer
from rankers import (
    IDS,
    SGD,
    Ranker,
    assert_same_state,
    assert_same_weights,
    batches,
    sgd,
    train,
    twins,
)


def converted():
    """Only the first rank has the right weights, as when it alone has read a checkpoint."""
    torch.manual_seed(int(os.environ["RANK"]))
    return convert(Ranker(), config=SGD)


# One is converted before the process group starts, and one after.
plain, early = twins()[0], converted()
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
data = batches(6, ids=IDS)
own = [[tensor.chunk(ranks)[rank] for tensor in batch] for batch in data]
joined = [list(map(torch.cat, zip(*data[at : at + 2], strict=True))) for at in (0, 2, 4)]
train(plain, sgd(plain), joined)

for model in (early, converted()):
    ddp = DistributedDataParallel(model)
    optimizer = SparseOptimizer(ddp, sgd(ddp))
    scaler = torch.amp.GradScaler("cpu")

    # An overflow in one rank's table makes all skip.
    overflow = model.user(own[0][0]).sum() * (1e37 if rank == 1 else 0)
    scaler.scale(ddp(*own[0]) + overflow).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2**15

    for first, second in zip(own[::2], own[1::2], strict=True):
        optimizer.zero_grad()
        with ddp.no_sync():
            scaler.scale(ddp(*first) / 2).backward()
        scaler.scale(ddp(*second) / 2).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_same_weights(model, plain)
    table = wrapper_of(ddp).tables["user"]
    assert 0 < len(table) < table.total_len() == IDS
    shows = torch.cat([batch[0] for batch in data]).bincount(minlength=IDS)
    assert model.state_dict()["user.show"].tolist() == shows.tolist()

# A rank may have no ids, and a bad gradient on one is an error on all.
model.user(own[0][0][:rank]).sum().mul(1e12).backward()
with pytest.raises(boxps.DataError, match="'user'"):
    optimizer.step()

wrapper_of(model).save(sys.argv[1])
loaded, saved = twins()[1], twins()[1]
loaded.load_state_dict(model.state_dict())
wrapper_of(saved).load(sys.argv[1])
assert_same_state(loaded, model)
assert_same_state(saved.item, model.item)
print("same")
dist.destroy_process_group()
