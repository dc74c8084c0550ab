"""Follows a population of keys through admission, vectors and ageing, day by day.

Rates are steady, so what happens to a key depends only on the days since it first occurred. One
cohort is simulated from that day on, and each day's totals add up the cohorts that began before it.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxps._plan.popularity import Floats, Population
from boxps.config import Config

DAYS = 30

_SIMULATED_KEYS = 12_000
# A key with more bursts in a day behaves no differently.
_MAX_RATE = 1e9
# The engine compares scores as float32, in which ten times 0.1 reaches 1.
_ROUNDING = 1 + 1e-6


class Course(NamedTuple):
    """A figure for each day."""

    # After the day's shrink.
    keys: Floats
    vectors: Floats
    # The most during the day. Rows include those that are only reserved for a loaded pass.
    peak_rows: Floats
    peak_vectors: Floats
    # In the delta of the day's last full pass.
    delta_keys: Floats
    delta_vectors: Floats
    # The share of the traffic whose key has a row after the day's shrink, and a vector.
    known: Floats
    served: Floats


class Cohort:
    """Some keys that stand for a population, with their shows and clicks on each day."""

    def __init__(
        self, population: Population, day_records: int, pass_records: int, click_rate: float
    ) -> None:
        self._population = population
        self._day_records = day_records
        self._pass_share = min(pass_records / day_records, 1)
        random = np.random.default_rng(0)
        groups, weights = _choose(population, day_records)
        rates = np.minimum(population.rates[groups] * day_records, _MAX_RATE)
        # How many keys like each one first occur on each day.
        self._arrivals = weights * np.exp(-rates * np.arange(DAYS)[:, None]) * -np.expm1(-rates)
        traffic = population.rates[groups] * population.burst[groups]
        self._traffic = traffic / (weights @ traffic)
        self._counted = population.counted[groups]

        shape = DAYS, len(groups)
        first_time = -np.log1p(random.random(len(groups)) * np.expm1(-rates)) / rates
        self._bursts = random.poisson(rates, shape)
        self._bursts[0] = 1 + random.poisson(rates * np.maximum(1 - first_time, 0))
        shows = (self._bursts * population.burst[groups] + random.random(shape)).astype(np.int64)
        self._clicks = random.binomial(shows, click_rate)
        self._others = shows - self._clicks
        self._luck = random.exponential(size=shape)
        self._in_last_pass = 1 - (1 - self._pass_share) ** self._bursts
        self._in_two_passes = 1 - (1 - min(2 * self._pass_share, 1)) ** self._bursts

    def follow(self, config: Config) -> Course:
        by_age = np.array(list(self._states(config)))
        totals = np.zeros((by_age.shape[1], DAYS))
        for age, state in enumerate(by_age):
            totals[:, age:] += state @ self._arrivals[: DAYS - age].T
        keys, vectors, rows, peak_vectors, loaded, delta_keys, delta_vectors, *shares = totals
        two_passes = self._population.distinct(min(2 * self._pass_share, 1) * self._day_records)
        reserved = np.maximum(two_passes - loaded, 0) * (config.admit_probability < 1)
        return Course(
            keys, vectors, rows + reserved, peak_vectors, delta_keys, delta_vectors, *shares
        )

    def _states(self, config: Config) -> Iterator[list[Floats]]:
        """For each day of the cohort's life, each key's part in the totals of `follow`."""
        exists = has_vector = np.zeros(len(self._traffic), np.bool_)
        score = unseen = np.zeros(len(exists))
        with np.errstate(divide="ignore"):
            hazard = -np.log1p(-np.float64(config.admit_probability))
        for age in range(DAYS):
            clicks, others = self._clicks[age], self._others[age]
            turned_away = np.floor(self._luck[age] / max(hazard, 1e-12)) * ~exists
            is_pushed = (clicks > 0) | (others > turned_away)
            gain = config.clk_coeff * clicks + config.nonclk_coeff * np.maximum(
                others - turned_away, 0
            )
            gain = gain * is_pushed * self._counted
            score = score + gain
            exists = exists | is_pushed
            has_vector = has_vector | (is_pushed & (score * _ROUNDING >= config.embedx_threshold))
            unseen = np.where(is_pushed, 0, unseen + 1)

            exported = (
                self._in_last_pass[age] * (score * _ROUNDING >= config.base_threshold) * exists
            )
            if config.delta_threshold:
                exported = np.minimum(exported, self._pass_share * gain / config.delta_threshold)
            before = [exists, has_vector, exists * self._in_two_passes[age]]
            delta = [exported, exported * has_vector]

            score = score * config.show_click_decay_rate
            exists = exists & (score * _ROUNDING >= config.delete_threshold)
            if config.delete_after_unseen_days is not None:
                exists = exists & (unseen <= config.delete_after_unseen_days)
            score, has_vector = score * exists, has_vector & exists
            yield [
                exists,
                has_vector,
                *before,
                *delta,
                exists * self._traffic,
                has_vector * self._traffic,
            ]


def _choose(population: Population, day_records: int) -> tuple[NDArray[np.intp], Floats]:
    """Each simulated key's group, and the keys that it stands for.

    They are spread alike over the first day's keys, the last day's, and the traffic.
    """
    order = np.argsort(population.rates)
    keys, rates = population.keys[order], population.rates[order] * day_records
    parts = [keys * -np.expm1(-rates), keys * -np.expm1(-rates * DAYS), keys * rates]
    shares = np.mean([part / part.sum() for part in parts], axis=0)
    points = (np.arange(_SIMULATED_KEYS) + 0.5) / _SIMULATED_KEYS
    chosen = np.searchsorted(np.cumsum(shares), points)
    return order[chosen], keys[chosen] / (shares[chosen] * _SIMULATED_KEYS)
