"""Whether two rates differ by more than a limit, and by more than chance would make them."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

# Standard deviations. Chance goes that far once in three million tries.
CERTAIN = 5.0
_ALIKE = 2.5


class Rate(NamedTuple):
    """Such as clicks among records. Its noise is that of a Poisson count."""

    events: float
    among: float

    @property
    def value(self) -> float:
        return self.events / self.among

    def times(self, factor: float) -> "Rate":
        return Rate(self.events, self.among / factor)

    def upper_bound(self) -> float:
        """A small sample has a high one, so it is not taken for the lowest of several."""
        return (math.sqrt(self.events) + 1.5) ** 2 / self.among

    def lower_bound(self) -> float:
        return max(math.sqrt(self.events) - 1.5, 0) ** 2 / self.among


class Excess(NamedTuple):
    """The usual value that is nearest to the figure, and the limit that the figure is beyond."""

    usual: float
    limit: float


def pooled(rates: Iterable[Rate]) -> Rate:
    counts, among = zip(*rates, strict=True)
    return Rate(math.fsum(counts), math.fsum(among))


def product(*factors: tuple[Rate, float]) -> Rate:
    """Of rates, each raised to a power, with the noise of all. None may be 0."""
    events = 1 / math.fsum(power**2 / rate.events for rate, power in factors)
    return Rate(events, events / math.prod(rate.value**power for rate, power in factors))


def steadied(rate: Rate, steadier: Rate) -> Rate:
    """The less noisy estimate, unless the other clearly differs from it."""
    return steadier if deviations(rate, steadier) < _ALIKE else rate


def deviations(one: Rate, other: Rate) -> float:
    """How far apart they are, by the likelihood ratio, which also holds for a count of 0."""
    both = pooled([one, other]).value
    terms = (it.events * math.log(it.value / both) for it in (one, other) if it.events)
    return math.sqrt(max(2 * sum(terms), 0))


def differ(
    share: float, among: float, other: float, other_among: float, limit: float = CERTAIN
) -> bool:
    """Two shares, each of so many. The rarer outcome is the one whose count is nearly Poisson."""
    return any(
        deviations(Rate(one * among, among), Rate(two * other_among, other_among)) > limit
        for one, two in ((share, other), (1 - share, 1 - other))
    )


def below(rate: Rate, usual: Rate, limit: float, slack: float = 0.5) -> Excess | None:
    """Real traffic may explain `limit**slack`, and chance must not explain the rest."""
    if rate.value * limit < usual.value and _is_certain(rate, usual.times(limit**-slack)):
        return Excess(usual.value, usual.value / limit)
    return None


def above(rate: Rate, usual: Rate, limit: float, slack: float = 0.5) -> Excess | None:
    if rate.value / limit > usual.value and _is_certain(rate, usual.times(limit**slack)):
        return Excess(usual.value, usual.value * limit)
    return None


def outside(rate: Rate, usual: Sequence[Rate], limit: float, slack: float = 0.5) -> Excess | None:
    """Whether it is below all of the usual rates, or above all."""
    for side in (below, above):
        excesses = [excess for one in usual if (excess := side(rate, one, limit, slack))]
        if excesses and len(excesses) == len(usual):
            return min(excesses, key=lambda excess: abs(excess.usual - rate.value))
    return None


def _is_certain(one: Rate, other: Rate) -> bool:
    return deviations(one, other) > CERTAIN


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"
