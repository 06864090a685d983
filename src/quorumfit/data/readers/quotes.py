"""Finds where rows of delimited text end. A line break inside quotes ends none.

Arrow takes a quote that is never closed for one long cell, and loses the rows after it silently.
"""

import re
from functools import cache

_NUMBER = re.compile(rb'[\s"]*[-+]?[.,]?\d[\d.,]*(?:[eE][-+]?\d+)?[\s"]*')


class StrayQuote(Exception):
    """The quote at this offset would swallow rows."""


def end_of_rows(block: bytes, separator: bytes, is_last: bool) -> int:
    """Return the length of the whole rows in a block of whole lines that begins with a row."""
    if b'"' not in block:
        return len(block)
    within_lines, across_lines = _patterns(separator)
    row_start = at = 0
    while (opening := next(within_lines.finditer(block, at)).end()) < len(block):
        row_start = _line_start(block, at, opening) or row_start
        cell = across_lines.match(block, opening)
        if cell is None and not is_last:
            return row_start
        if cell is None or cell["rest"] or _spans_rows(block, row_start, cell, separator):
            raise StrayQuote(opening)
        at = cell.end()
    return len(block)


@cache
def _patterns(separator: bytes) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    # A quote opens a cell only at the cell's start; elsewhere it is a mark, as in 5" pipe.
    inside = b"[^" + re.escape(separator) + rb"\r\n]"
    within_lines = rb'(?:[^"]++|(?<=%b)"|"(?:[^"\r\n]++|"")*+")*+' % inside
    across_lines = rb'"(?:[^"]++|"")*+"(?:(?=%b)[ \t])*+(?P<rest>%b)?' % (inside, inside)
    return re.compile(within_lines), re.compile(across_lines)


def _line_start(block: bytes, start: int, end: int) -> int:
    return max(block.rfind(b"\n", start, end), block.rfind(b"\r", start, end)) + 1


def _spans_rows(block: bytes, row_start: int, cell: re.Match[bytes], separator: bytes) -> bool:
    """Say whether two stray quotes have paired up: the lines between them are shaped as rows."""
    if separator not in cell[0]:
        return False
    end = next(re.compile(rb"[^\r\n]*").finditer(block, cell.end())).end()
    lines = [line.split(separator) for line in block[row_start:end].splitlines() if line]
    if len(set(map(len, lines))) > 1 or len(lines) * len(lines[0]) < 6:
        return False
    return any(all(map(_NUMBER.fullmatch, column)) for column in zip(*lines, strict=True))
