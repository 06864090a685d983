"""A text file as blocks of whole rows in UTF-8, each of which can be parsed alone.

Arrow's `open_csv` cannot start in the middle of a file, and on two cores it takes twice as long
as `read_csv` does on these blocks.
"""

import codecs
import io
import lzma
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import pyarrow as pa

from quorumfit.data.background import one_ahead
from quorumfit.data.options import ReadError, option
from quorumfit.data.readers.base import WHOLE, Part
from quorumfit.data.readers.quotes import Quotes, StrayQuote

COMPRESSIONS = (".gz", ".bz2", ".zst", ".xz", ".zip")
MAX_ROW_BYTES = 2**26

_BLOCK_BYTES = 2**23
_HEAD_BYTES = 2**16
_HEAD_LINES = 10
_PEEK_BYTES = 2**13
_USUAL_COMPRESSION = 5
_ARROW_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_ENCODINGS = ["utf-8", "cp1252", "utf-16", "utf-16-le", "utf-16-be"]
LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n|$)")


class Text:
    """It pickles, and holds no open handle. Offsets into UTF-16 count its bytes as UTF-8."""

    def __init__(self, path: Path, encoding: str | None, label: str) -> None:
        self.row_bytes = 1.0
        self._path, self._encoding, self._label = path, encoding, label
        self._start = 0
        self._n_lines = {0: 0}  # above some offsets
        self._quotes: Quotes | None = None
        with self._open() as stream:
            start = stream.read(_HEAD_BYTES)
        self._is_wide = b"\0" in start and b"\0" in "\n".encode(self._encoding_of(start))

    def head(self) -> bytes:
        """Return the first lines as they are stored: at least ten, however long they are."""
        head = b""
        for block in self._stored_blocks(WHOLE, _HEAD_BYTES):
            head += block
            if (n_lines := len(head.splitlines())) > _HEAD_LINES:
                break
        self.row_bytes = len(head) / max(n_lines, 1)
        return head

    def skip(self, head: bytes, n_lines: int, quotes: Quotes | None = None) -> None:
        """Leave the first lines out of all blocks, and from now on heed quotes."""
        above = b"".join(line[0] for line in islice(LINE.finditer(head), n_lines))
        self._quotes = quotes
        self._cut(above.removeprefix(codecs.BOM_UTF8), 0, is_last=True)  # Are they all header?
        self._start = len(above) or len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
        self._n_lines = {self._start: n_lines}

    def to_utf8(self, block: bytes) -> bytes:
        """Convert stored rows."""
        if self._is_wide or block.isascii():
            return block
        try:
            return block.decode(self._encoding_of(block)).encode()
        except UnicodeError as error:
            raise self._undecodable(error) from None

    @contextmanager
    def copying(self, stream: BinaryIO) -> Iterator[tuple[TextIO, TextIO]]:
        """Open the whole text, and a copy on `stream` that is encoded and compressed as it is."""
        with self._open() as stored:
            start = stored.read(4)
        # Named so that a byte-order mark is a character like any other, and stays as it is.
        codec = codecs.lookup(self._encoding or "utf-8").name.removesuffix("-sig")
        if codec in ("utf-16", "utf-32"):
            codec += "-be" if start.startswith("\ufeff".encode(f"{codec}-be")) else "-le"
        # An encoding that is yet to be detected has ASCII's marks, and the escapes keep its bytes.
        as_text = partial(io.TextIOWrapper, encoding=codec, errors="surrogateescape", newline="")
        with as_text(self._open()) as text, self._packed(stream) as packed, as_text(packed) as copy:
            yield text, copy

    def estimate_rows(self) -> int:
        """Guess the number of rows from the length of the first ones."""
        expansion = _USUAL_COMPRESSION if self._is_compressed else 1
        return int(expansion * self._path.stat().st_size / self.row_bytes)

    def blocks(self, part: Part) -> Iterator[tuple[bytes, int, bool]]:
        """Yield the data rows, each block with its offset and whether it ends the file."""
        blocks = self._blocks(part, _BLOCK_BYTES)
        return one_ahead(blocks) if self._path.stat().st_size > _BLOCK_BYTES else blocks

    def growing_blocks(self) -> Iterator[tuple[bytes, int, bool]]:
        """Like `blocks`, for a caller who is likely to need only the first rows."""
        return self._blocks(WHOLE, min(max(_HEAD_BYTES, int(50 * self.row_bytes)), _BLOCK_BYTES))

    def split(self, n_parts: int) -> list[Part]:
        """Cut between rows. Only a pass from the start can tell which line breaks are quoted."""
        if self._is_wide or self._is_compressed:
            return [WHOLE]
        size = self._path.stat().st_size
        starts, offset = [0], self._start
        step = max(min(_BLOCK_BYTES, size // n_parts // 16), 64)
        for block in self._stored_blocks(WHOLE, step):
            if block and offset >= size * len(starts) / n_parts:
                starts.append(offset)
            offset += len(block)
        return [Part(*ends) for ends in zip(starts, [*starts[1:], None], strict=True)]

    def lines_before(self, offset: int) -> int:
        """Count the lines above a block, the header's included."""
        # From the nearest place counted before, or a file full of stray words takes quadratic time.
        start = max(known for known in [*self._n_lines] if known <= offset)
        blocks = self._stored_blocks(Part(start, offset), _BLOCK_BYTES)
        n_lines = self._n_lines[start] + sum(len(block.splitlines()) for block in blocks)
        return self._n_lines.setdefault(offset, n_lines)

    @property
    def _is_compressed(self) -> bool:
        return self._path.suffix.lower() in COMPRESSIONS

    def _open(self) -> Any:
        suffix = self._path.suffix.lower()
        if suffix == ".xz":
            return pa.PythonFile(lzma.open(self._path))  # Closed with its wrapper.
        if suffix != ".zip":
            return pa.input_stream(self._path, compression=_ARROW_CODECS.get(suffix))
        with zipfile.ZipFile(self._path) as archive:  # Its file stays open for the member.
            return pa.PythonFile(archive.open(self._member(archive)), "r")

    def _member(self, archive: zipfile.ZipFile) -> str:
        names = [n for n in archive.namelist() if not re.search(r"/$|(^|/)(\.|__MACOSX)", n)]
        if len(names) != 1:
            raise ReadError(f"{self._label} holds {len(names)} files, not one. Unpack it.")
        return names[0]

    @contextmanager
    def _packed(self, stream: BinaryIO) -> Iterator[Any]:
        """Compress as the file is compressed. Closing the result leaves `stream` open."""
        suffix = self._path.suffix.lower()
        with open(stream.fileno(), "wb", closefd=False) as raw:
            if suffix == ".zip":
                with zipfile.ZipFile(self._path) as archive:
                    name = self._member(archive)
                with zipfile.ZipFile(raw, "w", zipfile.ZIP_DEFLATED) as archive:
                    yield archive.open(name, "w", force_zip64=True)
            elif suffix == ".xz":
                with lzma.LZMAFile(raw, "w") as packed:
                    yield packed
            elif codec := _ARROW_CODECS.get(suffix):
                yield pa.CompressedOutputStream(pa.PythonFile(raw, "w"), codec)
            else:
                yield raw

    def _encoding_of(self, sample: bytes) -> str:
        """Detect it once, on the first block that is not plain ASCII.

        An earlier block tells nothing, and the first accent may come a million rows down. Most
        files never need the detector, which takes 80 ms to load and 1 ms a megabyte.
        """
        if not self._encoding:
            from chardet import detect

            found = detect(sample, include_encodings=_ENCODINGS, max_bytes=len(sample))
            self._encoding = found["encoding"]
        return self._encoding or "utf-8"

    def _undecodable(self, error: UnicodeError) -> ReadError:
        return ReadError(
            f"{self._label} is not all {self._encoding} ({error}). Name its encoding, as in "
            f"{option('encoding', 'cp1252')}."
        )

    def _stored_blocks(self, part: Part, size: int, growth: int = 1) -> Iterator[bytes]:
        """Yield whole rows, about `size` bytes at first. UTF-16 comes as UTF-8."""
        offset = part.start or self._start
        left = float("inf") if part.stop is None else part.stop - offset
        with self._open() as stream:
            if self._is_wide:
                stream = pa.transcoding_input_stream(stream, self._encoding, "utf8")
            can_seek = not (self._is_wide or self._is_compressed)
            try:
                stream.seek(offset) if can_seek else stream.read(offset)
                begun, more = b"", b"\n"
                while more:
                    # Doubling keeps the time that one endless row takes linear in its length.
                    wanted = max(size, min(len(begun), MAX_ROW_BYTES + 1 - len(begun)))
                    more = stream.read(
                        min(_to_line_end(stream, wanted) if can_seek else wanted, left)
                    )
                    left -= len(more)
                    size = max(size, min(size * growth, _BLOCK_BYTES))
                    rows, begun = self._cut(begun + more, offset, is_last=not more)
                    if rows or not more:
                        yield rows
                    offset += len(rows)
            except UnicodeError as error:
                raise self._undecodable(error) from None

    def _cut(self, block: bytes, offset: int, is_last: bool) -> tuple[bytes, bytes]:
        """Part the whole rows from the one that has only begun."""
        end = len(block) if is_last else block.rfind(b"\n") + 1 or block.rfind(b"\r", 0, -1) + 1
        try:
            if self._quotes:
                end = self._quotes.end_of_rows(block[:end], is_last)
        except StrayQuote as stray:
            line = self.lines_before(offset) + len(block[: stray.args[0] + 1].splitlines())
            raise ReadError(
                f"{self._label}: line {line} opens a quote that it does not close, which would "
                "turn the rows after it into one cell. Close the quote, or remove it."
            ) from None
        if len(block) - end > MAX_ROW_BYTES:
            raise ReadError(
                f"{self._label}: the row on line {self.lines_before(offset + end) + 1} is over "
                f"{MAX_ROW_BYTES >> 20} MB long. Look for a quote that is never closed."
            )
        return block[:end], block[end:]

    def _blocks(self, part: Part, size: int) -> Iterator[tuple[bytes, int, bool]]:
        offset = part.start or self._start
        blocks = self._stored_blocks(part, size, growth=2)
        block = next(blocks)
        for following in blocks:
            # A footer is looked for in the last block, so that one must hold some rows.
            if len(following) < size // 8 and len(block) < 2 * size:
                block += following
                continue
            yield self.to_utf8(block), offset, False
            block, offset = following, offset + len(block)
        yield self.to_utf8(block), offset, part.stop is None


def _to_line_end(stream: Any, size: int) -> int:
    """Lengthen a read to the next line break, which spares `_cut` a copy of the block."""
    if (here := stream.tell()) + size >= stream.size():
        return size
    stream.seek(here + size)
    beyond = stream.read(_PEEK_BYTES)
    stream.seek(here)
    return size + beyond.find(b"\n") + 1
