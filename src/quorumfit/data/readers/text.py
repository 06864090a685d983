"""A text file as blocks of whole rows in UTF-8, each of which can be parsed alone."""

import codecs
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from quorumfit.data.background import one_ahead
from quorumfit.data.readers.base import WHOLE, Part, ReadError, option
from quorumfit.data.readers.header import total_label

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
SEPARATORS = ",;\t| "

_BLOCK_BYTES = 2**23
_HEAD_BYTES = 2**16
_PEEK_BYTES = 2**13
_MAX_LINE_BYTES = 2**26
_USUAL_COMPRESSION = 5
_ENCODINGS = ["utf-8", "cp1252", "utf-16", "utf-16-le", "utf-16-be"]
_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n|$)")


class Text:
    """It pickles, and holds no open handle. Offsets into UTF-16 count its bytes as UTF-8."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        self.separator = SEPARATORS  # Any of them, until the head has been seen.
        self._encoding = encoding
        self._compression = COMPRESSIONS.get(path.suffix.lower())
        self._start = self._n_above = 0
        with self._open() as stream:
            start = stream.read(_HEAD_BYTES)
        if b"\0" in start:
            self._learn_encoding(start)
        self._is_wide = b"\0" in "\n".encode(self._encoding or "ascii")  # UTF-16 or UTF-32
        self.row_bytes = 1.0

    def head(self) -> bytes:
        """Return the first rows as they are stored: at least ten, however long they are."""
        head = b""
        for block in self._stored_blocks(WHOLE, _HEAD_BYTES):
            head += block
            if (n_lines := len(head.splitlines())) > 10:
                break
        self.row_bytes = len(head) / max(n_lines, 1)
        return head

    def skip(self, head: bytes, n_lines: int) -> None:
        """Leave the first lines out of all blocks."""
        self._n_above = n_lines
        self._start = sum(len(line[0]) for line in islice(_LINE.finditer(head), n_lines))
        if not n_lines and head.startswith(codecs.BOM_UTF8):
            self._start = len(codecs.BOM_UTF8)

    def to_utf8(self, block: bytes) -> bytes:
        """Convert stored rows."""
        if self._is_wide or block.isascii():
            return block
        # An encoding shows only in the first bytes past ASCII, which may come late in a file.
        first = next(re.finditer(rb"[\x80-\xff]", block)).start()
        try:
            return block.decode(self._learn_encoding(block[first : first + _HEAD_BYTES])).encode()
        except UnicodeError as error:
            raise self._undecodable(error) from None

    def estimate_rows(self) -> int:
        """Guess the number of rows from the length of the first ones."""
        expansion = _USUAL_COMPRESSION if self._compression else 1
        return int(expansion * self._size() / self.row_bytes)

    def blocks(self, part: Part) -> Iterator[tuple[bytes, int]]:
        """Yield the data rows, each block with its offset."""
        blocks = self._blocks(part, _BLOCK_BYTES)
        return one_ahead(blocks) if self._size() > _BLOCK_BYTES else blocks

    def growing_blocks(self) -> Iterator[tuple[bytes, int]]:
        """Like `blocks`, for a caller who is likely to need only the first rows."""
        return self._blocks(WHOLE, max(_HEAD_BYTES, int(50 * self.row_bytes)))

    def split(self, n_parts: int) -> list[Part]:
        """Cut between rows. Only a pass from the start can tell which line breaks are quoted."""
        if self._is_wide or self._compression:
            return [WHOLE]
        size = self._size()
        starts, offset = [0], self._start
        step = max(min(_BLOCK_BYTES, size // n_parts // 16), 64)
        for block in self._stored_blocks(WHOLE, step):
            if block and offset >= size * len(starts) / n_parts:
                starts.append(offset)
            offset += len(block)
        return [Part(*ends) for ends in zip(starts, [*starts[1:], None], strict=True)]

    def lines_before(self, offset: int) -> int:
        """Count the lines above a block, the header's included."""
        blocks = self._stored_blocks(Part(0, offset), _BLOCK_BYTES)
        return self._n_above + sum(len(block.splitlines()) for block in blocks)

    def _size(self) -> int:
        return self.path.stat().st_size

    def _open(self) -> Any:
        return pa.input_stream(self.path, compression=self._compression)

    def _learn_encoding(self, sample: bytes) -> str:
        if not self._encoding:
            from chardet import detect

            self._encoding = detect(sample, include_encodings=_ENCODINGS)["encoding"] or "utf-8"
        return self._encoding

    def _undecodable(self, error: UnicodeError) -> ReadError:
        return ReadError(
            f"{self.path} is not all {self._encoding} ({error}). Name its encoding, as in "
            f"{option('encoding', 'cp1252')}."
        )

    def _stored_blocks(self, part: Part, size: int, growth: int = 1) -> Iterator[bytes]:
        """Yield whole rows, about `size` bytes at first. UTF-16 comes as UTF-8."""
        start = part.start or self._start
        left = float("inf") if part.stop is None else part.stop - start
        with self._open() as stream:
            if self._is_wide:
                stream = pa.transcoding_input_stream(stream, self._encoding, "utf8")
            try:
                stream.seek(start) if stream.seekable() else stream.read(start)
                begun = b""
                while more := stream.read(min(_to_line_end(stream, size), left)):
                    left -= len(more)
                    size = max(size, min(size * growth, _BLOCK_BYTES))
                    rows, begun = _whole_rows(begun, more, self.separator.encode())
                    if rows:
                        yield rows
                    if len(begun) > _MAX_LINE_BYTES + size:
                        raise ReadError(
                            f"{self.path} has a row over {_MAX_LINE_BYTES >> 20} MB long. Look "
                            "for a quote that is never closed."
                        )
            except UnicodeError as error:
                raise self._undecodable(error) from None
        yield begun

    def _blocks(self, part: Part, size: int) -> Iterator[tuple[bytes, int]]:
        offset = part.start or self._start
        blocks = self._stored_blocks(part, size, growth=2)
        block = next(blocks)
        for following in blocks:
            # The footer is looked for in the last block, so that one must hold some rows.
            if len(following) < size // 8 and len(block) < 2 * size:
                block += following
                continue
            yield self.to_utf8(block), offset
            block, offset = following, offset + len(block)
        block = self.to_utf8(block)
        yield block if part.stop is not None else self._without_footer(block), offset

    def _without_footer(self, block: bytes) -> bytes:
        """Drop the rows of bare separators and the totals that spreadsheets leave at the end."""
        filler, end = b' \t\r\n"\x1a' + self.separator.encode(), len(block)
        while True:
            while end and block[end - 1] in filler:
                end -= 1
            if not end:
                return b""
            start = block.rfind(b"\n", 0, end) + 1
            start = block.rfind(b"\r", start, end) + 1 or start
            last = block[start:end].decode().replace('"', "").split(self.separator)
            label = total_label(last)
            if last != ["```"] and not (label and block.find(label.encode(), 0, start) < 0):
                return block[: next(_LINE.finditer(block, end)).end()].rstrip(b"\x1a")
            end = start


def _to_line_end(stream: Any, size: int) -> int:
    """Lengthen a read to the next line break, which spares `_whole_rows` a copy of the block."""
    if not stream.seekable() or (here := stream.tell()) + size >= stream.size():
        return size
    stream.seek(here + size)
    beyond = stream.read(_PEEK_BYTES)
    stream.seek(here)
    return size + beyond.find(b"\n") + 1


def _whole_rows(begun: bytes, more: bytes, separators: bytes) -> tuple[bytes, bytes]:
    """Join two reads, and cut them after the last whole row. A quoted line break ends no row."""
    end = more.rfind(b"\n") + 1 or more.rfind(b"\r", 0, -1) + 1
    if not end:
        return b"", begun + more
    block, rest = b"".join([begun, memoryview(more)[:end]]) if begun else more[:end], more[end:]
    if b'"' not in block:
        return block, rest
    end = len(block)
    # A quote opens a cell only at the cell's start; elsewhere it is a mark, as in 5" pipe.
    starts = b"[" + re.escape(separators) + rb"\r\n]"
    rows = (
        rb'(?:[^"]++|(?:^|(?<=' + starts + rb'))"(?:[^"]++|"")*+"|(?<!^)(?<!' + starts + rb')")*+'
    )
    while (reached := next(re.compile(rows).finditer(block, 0, end)).end()) < end:
        end = max(block.rfind(b"\n", 0, reached), block.rfind(b"\r", 0, reached)) + 1
    return block[:end], block[end:] + rest
