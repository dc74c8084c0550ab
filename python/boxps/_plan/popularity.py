"""Estimates from a sample how many keys there are at each rate, unseen ones included.

Each key is taken to occur at a steady rate of its own. That of a frequent key is its count. The
others' show only in how many keys occur once, twice and so on. These numbers are fitted with
power laws that may be cut off at either end, which covers long tails, small vocabularies, uniform
ids and row ids alike. The laws are averaged by their likelihood, and a few steps of EM then take up
what none of them fits.
"""

from collections.abc import Iterable
from functools import cache, lru_cache
from math import comb
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]

# A session repeats its user, so a key counts once in a stretch of the sample. It has about so many.
_STRETCHES = 256
# In gaps.
_LONGEST_BURST = 8
# Keys with more bursts than this are frequent.
_RARE = 8
# The rates, in occurrences in the sample, are 20 to each power of ten.
_RATES = 10 ** np.arange(-8, 1.5, 0.05)
_EXPONENTS = np.arange(-0.5, 1.3, 0.05)
# How many of the rates a law spans, and its prior. The last has no upper end.
_SPANS = {1: 0.1, 6: 0.04, 12: 0.04, 20: 0.04, 30: 0.04, 50: 0.04, len(_RATES): 0.7}
_LOWEST_RATES = np.r_[0, 40:80:4, 80:180:2]
_PRIOR_OF_NO_LOWER_END = 0.25
_PRIOR_OF_ONE_OFFS = 0.005
# No real column follows a law more closely than this, however large the sample.
_MISFIT = 0.005
_EM_STEPS = 30
_FREQUENT_BINS_PER_DOUBLING = 8


class Population(NamedTuple):
    """Groups of keys that are alike."""

    keys: Floats
    # How many bursts of occurrences each has in a record.
    rates: Floats
    # The occurrences in a burst.
    burst: Floats
    # The share of its occurrences that count shows and clicks.
    counted: Floats

    @property
    def traffic(self) -> float:
        """The occurrences in a record."""
        return float(self.keys @ (self.rates * self.burst))

    def distinct(self, records: float) -> float:
        """The keys that so many records have."""
        return float(self.keys @ -np.expm1(-self.rates * records))

    @classmethod
    def joined(cls, parts: Iterable["Population"]) -> "Population":
        none = cls(*[np.empty(0)] * len(cls._fields))
        return cls(*map(np.concatenate, zip(none, *parts, strict=True)))


def estimate(
    keys: NDArray[np.uint64], record_of: NDArray[np.int32], records: int, counted: float = 1
) -> Population:
    """`record_of` has the number of each key's record, among the sample's `records`."""
    if not len(keys):
        return Population.joined([])
    gap = records // (2 * _STRETCHES)
    occurrences, bursts = _count(keys, record_of, gap)
    # Two occurrences are as likely to be one burst as to fall in one of this many stretches.
    stretches = max(records // (2 * gap + 1), 2 * _RARE)
    is_rare = bursts <= _RARE
    spectrum = np.bincount(bursts[is_rare], minlength=_RARE + 1)[1:].astype(np.float64)
    rare = _fit(spectrum, stretches)
    burst = occurrences[is_rare].sum() / max(bursts[is_rare].sum(), 1)

    frequent = occurrences[~is_rare]
    _, bins, sizes = np.unique(
        np.floor(np.log2(frequent) * _FREQUENT_BINS_PER_DOUBLING),
        return_inverse=True,
        return_counts=True,
    )
    counts = np.concatenate([rare, sizes.astype(np.float64)])
    rates = np.concatenate([_RATES, np.bincount(bins, frequent, len(sizes)) / sizes]) / records
    lengths = np.concatenate([np.full(len(rare), max(burst, 1)), np.ones(len(sizes))])
    return Population(counts, rates, lengths, np.full(len(counts), counted))


def _count(
    keys: NDArray[np.uint64], record_of: NDArray[np.int32], gap: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For each distinct key, its occurrences and its bursts. More than `gap` records end one."""
    _, numbers, occurrences = np.unique(keys, return_inverse=True, return_counts=True)
    places = np.sort(numbers.astype(np.int64) << 32 | record_of)
    is_first = np.diff(places, prepend=-1 << 32) > gap
    firsts, lasts = places[is_first], places[np.roll(is_first, -1)]
    # A frequent key never pauses, so a long burst counts as several.
    weights = 1 + (lasts - firsts) // (_LONGEST_BURST * max(gap, 1))
    return occurrences, np.bincount(firsts >> 32, weights).astype(np.int64)


def _fit(spectrum: Floats, stretches: int) -> Floats:
    """The keys at each of the rates that are not frequent, from those with 1, 2, ... bursts."""
    keys = np.zeros(len(_RATES))
    if not spectrum[1:].any():
        # Nothing suggests that such a key will ever come back.
        keys[0] = spectrum[0] / _RATES[0]
        return keys
    laws, log_priors = _laws()
    chances, unseen, shapes = _chances(stretches)
    scales = spectrum.sum() / shapes.sum(axis=1)
    plain = log_priors - _deviances(spectrum, scales[:, None] * shapes)
    # Each law again, beside any number of keys that never come back, as where cookies are refused.
    beside = spectrum[1:].sum() / shapes[:, 1:].sum(axis=1)
    one_offs = spectrum[0] - beside * shapes[:, 0]
    mixed = log_priors - _deviances(spectrum[1:], beside[:, None] * shapes[:, 1:])
    mixed += np.log(_PRIOR_OF_ONE_OFFS / np.sqrt(spectrum[0] + 1))
    mixed[one_offs <= 0] = -np.inf
    weights = np.exp(np.array([plain, mixed]) - max(plain.max(), mixed.max()))
    plain, mixed = weights / weights.sum()
    keys = (plain * scales + mixed * beside) @ laws
    keys[0] += mixed @ one_offs / _RATES[0]
    # EM cannot make something of nothing.
    keys += 1e-4 * spectrum.sum() / (len(_RATES) * -np.expm1(-_RATES))
    for _ in range(_EM_STEPS):
        keys *= chances @ (spectrum / (keys @ chances)) / chances.sum(axis=1)
    return np.asarray(keys * (unseen + chances.sum(axis=1)))


def _deviances(spectrum: Floats, expected: Floats) -> Floats:
    """Each law's loss of log likelihood, against one that expects exactly these numbers."""
    ratios = np.log(np.maximum(spectrum, 1) / (expected + 1e-12))
    terms = (spectrum * ratios - spectrum + expected) / (1 + _MISFIT**2 * spectrum)
    return np.asarray(terms.sum(axis=1))


@cache
def _laws() -> tuple[Floats, Floats]:
    """The keys at each rate under each law, up to a factor; and the laws' log priors."""
    at = np.arange(len(_RATES))
    laws, priors = [], []
    for span, prior in _SPANS.items():
        exponents = _EXPONENTS if span > len(_RATES) // 10 else np.zeros(1)
        for lowest in _LOWEST_RATES:
            laws.append(_RATES ** -exponents[:, None] * ((lowest <= at) & (at < lowest + span)))
            share = (1 - _PRIOR_OF_NO_LOWER_END) / len(_LOWEST_RATES)
            share = share if lowest else _PRIOR_OF_NO_LOWER_END
            priors += [prior * share / len(exponents)] * len(exponents)
    return np.concatenate(laws), np.log(priors)


@lru_cache(1)
def _chances(stretches: int) -> tuple[Floats, Floats, Floats]:
    """For each rate, that of being in 1, 2, ... stretches, and in none; and each law's sums."""
    hit = -np.expm1(-_RATES / stretches)[:, None]
    counts = np.arange(1, _RARE + 1)
    ways = np.array([comb(stretches, count) for count in counts], np.float64)
    chances = ways * hit**counts * (1 - hit) ** (stretches - counts)
    return chances, np.exp(-_RATES), _laws()[0] @ chances
