"""The table's rules written plainly, in NumPy and float64, from their formulas."""

from collections import defaultdict

import numpy as np

from boxps import optim


class Weights:
    def __init__(self, rule, size):
        self.rule, self.steps = rule, 0
        self.w, self.first, self.second = np.zeros((3, size))

    def update(self, g, shows):
        rule, rate = self.rule, self.rule.learning_rate
        self.steps += 1
        if isinstance(rule, optim.AdaGrad | optim.StdAdaGrad):
            u = g / max(shows, 1) if rule.show_scale else g
            w = self.w - rate * np.sqrt(rule.initial_g2sum / (rule.initial_g2sum + self.second)) * u
            self.second += np.mean(u * u) if isinstance(rule, optim.AdaGrad) else u * u
        elif isinstance(rule, optim.RowWiseAdaGrad):
            self.second += np.mean(g * g)
            w = self.w - rate * g / (np.sqrt(self.second) + rule.epsilon)
        elif isinstance(rule, optim.Adam | optim.SharedAdam):
            m = rule.beta1 * self.first + (1 - rule.beta1) * g
            v = rule.beta2 * self.second + (1 - rule.beta2) * g * g
            rate *= np.sqrt(1 - rule.beta2**self.steps) / (1 - rule.beta1**self.steps)
            w = self.w - rate * m / (np.sqrt(v) + rule.epsilon)
            shared = isinstance(rule, optim.SharedAdam)
            self.first, self.second = (m.mean(), v.mean()) if shared else (m, v)
        elif isinstance(rule, optim.Ftrl):
            sigma = (np.sqrt(self.second + g * g) - np.sqrt(self.second)) / rate
            self.first += g - sigma * self.w
            self.second += g * g
            z, curvature = self.first, (rule.beta + np.sqrt(self.second)) / rate + rule.l2
            w = np.where(np.abs(z) <= rule.l1, 0, -(z - np.sign(z) * rule.l1) / curvature)
        else:
            w = self.w - rate * g
        self.w = np.clip(w, *rule.weight_bounds)


class Row:
    def __init__(self, rule):
        self.show = self.click = 0.0
        self.embed = Weights(rule, 1)
        self.vectors = None


class Table:
    """Vectors start at zero, so compare it with a table whose `initial_range` is 0."""

    def __init__(self, embedx_dim, expand_dim, config):
        self.dims, self.config, self.rows = (embedx_dim, expand_dim), config, {}
        self.width = 3 + embedx_dim + expand_dim

    def pull(self, keys):
        pulled = np.zeros((len(keys), self.width))
        for out, key in zip(pulled, keys, strict=True):
            if row := self.rows.get(key):
                values = [[row.show, row.click], row.embed.w, *(v.w for v in row.vectors or ())]
                values = np.concatenate(values)
                out[: len(values)] = values
        return pulled

    def push(self, keys, grads, shows, clicks, count=True):
        config, sums = self.config, defaultdict(float)
        for key, grad, show, click in zip(keys, grads, shows, clicks, strict=True):
            sums[key] = sums[key] + np.array([show, click, *grad], np.float64)
        for key, total in sums.items():
            row = self.rows.setdefault(key, Row(config.optimizer))
            if count:
                row.show += total[0]
                row.click += total[1]
            row.embed.update(total[2:3], total[0])
            score = config.nonclk_coeff * (row.show - row.click) + config.clk_coeff * row.click
            if row.vectors is not None:
                for vector, g in zip(row.vectors, np.split(total[3:], self.dims[:1]), strict=True):
                    if len(g):
                        vector.update(g, total[0])
            elif score >= config.embedx_threshold - 1e-9:
                rule = config.embedx_optimizer or config.optimizer
                row.vectors = [Weights(rule, dim) for dim in self.dims]

    def pull_pooled(self, records):
        return np.array([[self.pull(bag).sum(axis=0) for bag in record] for record in records])

    def push_pooled(self, records, grad, clicks, count=True):
        uses = [
            (key, grad[number, slot, 2:].astype(np.float64) * len(records), 1, clicks[number])
            for number, record in enumerate(records)
            for slot, bag in enumerate(record)
            for key in bag
        ]
        if uses:
            self.push(*zip(*uses, strict=True), count=count)
