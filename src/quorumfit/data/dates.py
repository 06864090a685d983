"""Dates as people write them."""

from datetime import date

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from quorumfit.data.numerals import Convention, Evidence, try_cast
from quorumfit.data.options import Doubt

_CLOCK = r"([ T,]+\d{1,2}:\d\d.*)?$"
_DATE = (
    r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d|\d{4})"
    r"|\d\d?[- ][A-Za-z]{3,9}[- ](\d\d|\d{4})|[A-Za-z]{3,9} \d\d?,? \d{4})" + _CLOCK
)
_DAY_AND_MONTH = r"^(?P<first>\d\d?)(?P<gap>[-/.])(?P<second>\d\d?)[-/.]"
_SHORT_YEAR = r"^(?P<day>\d\d? \w+ )(?P<year>\d\d)(?P<clock>\D.*|$)"
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_NAMED_MONTHS = ("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_NUMBERED_MONTHS = {"dmy": ("%d %m %Y",), "mdy": ("%m %d %Y",), None: ()}
_TRIED = 16
#: Records are of the past or the near future, so a two-digit year is at most this far ahead.
_YEARS_AHEAD = 10
#: Years on both sides of that limit are one run, unless a gap of a generation parts them.
_GENERATION = 25


def is_date(cells: pa.Array) -> pa.Array:
    """Flag the cells that have the shape of a date."""
    return pc.match_substring_regex(cells, _DATE)


def order_evidence(cells: pa.Array) -> Evidence:
    """Find whether the day comes first: 31/01/2024 reveals it, and 01/02/2024 does not."""
    cells = cells.filter(pc.match_substring_regex(cells, _DAY_AND_MONTH))
    first, gap, second = pc.extract_regex(cells, _DAY_AND_MONTH).flatten()
    first, second = first.cast(pa.int8()), second.cast(pa.int8())
    days_first, days_second = (pc.greater(field, 12).true_count for field in (first, second))
    if days_first != days_second:
        return Evidence("dmy" if days_first > days_second else "mdy")
    if pc.equal(gap, ".").true_count:
        return Evidence("dmy")  # Dotted dates are written day first wherever they are in use.
    return Evidence.of_doubt(cells, pc.not_equal(first, second))


def to_dates(cells: pa.Array, convention: Convention, latest_year: int | None) -> pa.Array:
    """Read tidied cells as times in UTC. Any that is no date becomes null."""
    for zone in (None, "UTC"):
        if (values := try_cast(cells, pa.timestamp("us", zone))) is not None:
            return values.cast(pa.timestamp("us"))
    encoded = pc.dictionary_encode(cells)
    texts = pc.if_else(is_date(encoded.dictionary), encoded.dictionary, None)
    numbered = pc.any(pc.match_substring_regex(texts, _DAY_AND_MONTH)).as_py()
    order = (convention() or "dmy") if numbered else None
    spaced = pc.replace_substring_regex(texts, r"^(\w+)[-/., ]+(\w+)[-/., ]+(\d+),?", r"\1 \2 \3")
    spaced = _with_centuries(spaced, texts, latest_year)
    days = (*_NUMBERED_MONTHS[order], *_NAMED_MONTHS, "%Y %m %d")
    attempts = [(texts, "ISO8601"), *((spaced, day + clock) for day in days for clock in _CLOCKS)]
    # A format is slow to fail, so the one that reads the first cells goes first.
    attempts.insert(0, next((a for a in attempts if _reads_some(*a)), attempts[0]))
    stamps = np.full(len(texts), np.datetime64("NaT", "us"))
    for source, spelling in attempts:
        unread = np.isnat(stamps)
        if not unread.any():
            break
        stamps[unread] = _parse(source.filter(unread), spelling)
    return pa.array(stamps).take(encoded.indices)


def _with_centuries(spaced: pa.Array, texts: pa.Array, latest_year: int | None) -> pa.Array:
    """Write two-digit years in full. Ask if that would tear a run of years a century apart."""
    day, short, clock = pc.extract_regex(spaced, _SHORT_YEAR).flatten()
    if short.null_count == len(short):
        return spaced
    latest = latest_year or date.today().year + _YEARS_AHEAD
    years = latest - (latest - short.cast(pa.int64()).fill_null(0).to_numpy()) % 100
    is_short = short.is_valid().to_numpy(zero_copy_only=False)
    found = np.unique(years[is_short])
    *inner, across = np.diff(found, append=found[0] + 100)
    if latest_year is None and across <= min(max(inner, default=0), _GENERATION):
        last = int(found[-1])
        cell = texts.filter(is_short & (years == last))[0].as_py()
        choices = date.today().year, date.today().year + 50
        raise Doubt(cell, f"be in {last - 100} or {last}", "latest_year", choices)
    full = pc.binary_join_element_wise(day, pa.array(years).cast(pa.string()), clock, "")
    return pc.coalesce(full, spaced)


def _reads_some(texts: pa.Array, spelling: str) -> bool:
    return not np.isnat(_parse(texts[:_TRIED], spelling)).all()


def _parse(texts: pa.Array, spelling: str) -> np.ndarray:
    cells = texts.to_numpy(zero_copy_only=False)
    read = pd.to_datetime(cells, format=spelling, errors="coerce", utc=True, cache=False)
    return read.tz_localize(None).to_numpy("datetime64[us]")
