"""A model in plain torch, and the loops that its converted twin is held against."""

import copy
import dataclasses

import torch
from torch import nn

import boxps

SGD = boxps.Config(eager_vectors=True, optimizer=boxps.optim.SGD(learning_rate=0.1))
IDS = 50


def default_config(**changes):
    rule = boxps.optim.RowWiseAdaGrad(learning_rate=0.05, epsilon=1e-8)
    return dataclasses.replace(boxps.Config(eager_vectors=True, optimizer=rule), **changes)


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.user = nn.Embedding(IDS, 8)
        self.item = nn.Embedding(IDS, 5, padding_idx=0)
        self.history = nn.EmbeddingBag(IDS, 5, padding_idx=0)
        self.history.weight = self.item.weight
        self.head = nn.Linear(18, 1)

    def forward(self, user, item, history, label):
        rows = torch.cat([self.user(user), self.item(item), self.history(history)], 1)
        logits = self.head(rows.tanh())[:, 0]
        return nn.functional.binary_cross_entropy_with_logits(logits, label.to(logits.dtype))


def batches(count, size=12, seed=0, ids=IDS):
    random = torch.Generator().manual_seed(seed)

    def draw(high, *shape):
        return torch.randint(high, (size, *shape), generator=random)

    return [(draw(ids), draw(ids), draw(ids, 4), draw(2)) for _ in range(count)]


def twins(config=SGD):
    torch.manual_seed(0)
    plain = Ranker()
    return plain, boxps.nn.convert(copy.deepcopy(plain), config=config)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def train(model, optimizer, data):
    for batch in data:
        optimizer.zero_grad()
        model(*batch).backward()
        optimizer.step()


def assert_same_weights(ours, plain, atol=1e-6):
    state = ours.state_dict()
    for name, weight in plain.state_dict().items():
        torch.testing.assert_close(state[name], weight, rtol=0, atol=atol)


def assert_same_state(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)
