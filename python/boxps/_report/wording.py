"""Numbers, dates and names as the page shows them."""

import math

MISSING = "n/a"


def name(text: object) -> str:
    """Control characters, and bytes that are not text, are spelled out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def date(digits: str) -> str:
    return f"{digits[:4]}-{digits[4:6]}-{digits[6:]}" if digits.isdigit() else name(digits)


def figure(value: float, form: str = ".4f") -> str:
    return MISSING if math.isnan(value) else format(value, form)


def count(value: float) -> str:
    return figure(value, ",.0f")


def percent(share: float) -> str:
    return MISSING if math.isnan(share) else f"{100 * share:.3g}%"


def short(value: float) -> str:
    return _scaled(value, 1000, ("", "k", "M", "B", "T"))


def size(value: float) -> str:
    return _scaled(value, 1024, (" B", " KiB", " MiB", " GiB", " TiB", " PiB"))


def seconds(value: float) -> str:
    if 0 < value < 1:
        return _scaled(1000 * value, 1000, (" ms", " s"))
    return _scaled(value, 60, (" s", " min", " h"))


def passes(first: int, last: int) -> str:
    return f"pass {last:,}" if first == last else f"passes {first:,} to {last:,}"


def _scaled(value: float, step: int, units: tuple[str, ...]) -> str:
    if math.isnan(value):
        return MISSING
    power = sum(abs(value) >= step**power for power in range(1, len(units)))
    return f"{float(f'{value / step**power:.3g}'):g}{units[power]}"
