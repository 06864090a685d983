"""Finds where rows of delimited text end. A line break inside quotes ends none.

Arrow takes a quote that is never closed for one long cell, and loses the rows after it silently.
"""

import re

_NUMBER = re.compile(rb'[\s"]*[-+]?[.,]?\d[\d.,]*(?:[eE][-+]?\d+)?[\s"]*')
_REST_OF_LINE = re.compile(rb"[^\r\n]*")
_FEWEST_CELLS = 6  # Two lines of two cells can too easily be an address.


class StrayQuote(Exception):
    """The quote at this offset would swallow rows."""


class Quotes:
    """The quoting of a table with this separator and this many columns."""

    def __init__(self, separator: str, width: int) -> None:
        self._separator = separator.encode()
        parts = {b"mark": re.escape(self._separator), b"most": b"%d" % max(width - 2, 0)}
        parts[b"inside"] = rb"[^%(mark)b\r\n]" % parts
        parts[b"words"] = rb'(?:[^"%(mark)b]++|"")*+' % parts
        self._harmless = re.compile(
            rb'(?:[^"]++'
            rb'|(?<=%(inside)b)"'  # Within a cell it is a mark, as in 5" pipe.
            rb'|"%(words)b(?:%(mark)b%(words)b){0,%(most)b}+"(?!%(inside)b)'  # Too short for a row.
            rb'|"(?:[^"\r\n]++|"")*+"'
            rb")*+" % parts
        )
        self._cell = re.compile(
            rb'"(?:[^"]++|"")*+"(?:(?=%(inside)b)[ \t])*+(?P<rest>%(inside)b)?' % parts
        )

    def end_of_rows(self, block: bytes, is_last: bool) -> int:
        """Return the length of the whole rows in a block of whole lines that begins with a row."""
        at, end = 0, len(block)
        if b'"' not in block:
            return end
        while (opening := next(self._harmless.finditer(block, at, end)).end()) < end:
            line = line_start(block, opening)
            cell = self._cell.match(block, opening, end)
            if cell is None and not is_last:
                at, end = 0, line  # That line may itself begin inside a cell.
            elif cell is None or cell["rest"] or self._spans_rows(block, line, cell.end()):
                raise StrayQuote(opening)
            else:
                at = cell.end()
        return end

    def _spans_rows(self, block: bytes, start: int, closed: int) -> bool:
        """Say whether two stray quotes have paired up: their lines are all shaped as rows."""
        end = next(_REST_OF_LINE.finditer(block, closed)).end()
        lines = [line.split(self._separator) for line in block[start:end].splitlines() if line]
        if len(set(map(len, lines))) > 1 or len(lines) * len(lines[0]) < _FEWEST_CELLS:
            return False
        return any(all(map(_NUMBER.fullmatch, column)) for column in zip(*lines, strict=True))


def line_start(block: bytes, at: int) -> int:
    """Return where the line with this offset begins."""
    start = block.rfind(b"\n", 0, at) + 1
    return block.rfind(b"\r", start, at) + 1 or start
