"""Names and numbers, as they stand in a sentence or on a plot."""

from collections.abc import Sequence
from typing import Any

_MAX_LABEL, _MAX_NAMED = 24, 5


def shortened(name: Any, limit: int = _MAX_LABEL) -> str:
    """Return a name as one printable line, without its middle if it is long."""
    text, half = str(name), (limit - 1) // 2
    if len(text) > limit:
        text = f"{text[:half]}…{text[-half:]}"
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def named(name: Any) -> str:
    return shortened(name, 60)


def listed(names: Sequence[Any], limit: int = 60) -> str:
    n_named = len(names) if len(names) <= _MAX_NAMED + 1 else _MAX_NAMED  # Never "1 more".
    texts = [shortened(name, limit) for name in names[:n_named]]
    if len(names) > n_named:
        texts.append(f"{len(names) - n_named:,} more")
    return " and ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))


def number(value: float, digits: int = 3) -> str:
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value + 0.0:.{digits}g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def percent(share: Any) -> str:
    if 0 < min(share, 1 - share) < 0.001:
        return "under 0.1%" if share < 0.5 else "over 99.9%"
    return f"{share:.1%}".replace(".0%", "%")
