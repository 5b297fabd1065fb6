"""An input file as decompressed bytes, or as UTF-8 text in blocks of whole lines."""

import bz2
import codecs
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from contextlib import suppress
from io import BytesIO, IncrementalNewlineDecoder
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from widemargin.io import limits
from widemargin.io.dataset import EmptyFileError, FileError, TruncationError

BLOCK_BYTES = 2**22
# Each block has a per-column overhead, so the blocks of a wide table are merged.
_MIN_BLOCK_LINES = 250
_MAX_MERGED_BLOCKS = 8
_EXPANSION_PROBE_BYTES = 2**18
_CODECS: dict[bytes, tuple[str, Callable[..., Any]]] = {
    rb"\x1f\x8b": ("gzip", gzip.open),
    rb"BZh\d1AY&SY": ("bzip2", bz2.open),
    rb"\xfd7zXZ\0": ("xz", lzma.open),
    # Parallel compressors start with a skippable frame.
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": ("zstd", zstd.open),
}
# Baltic, Thai and Vietnamese code pages are omitted: chardet mistakes Western text for them.
_ENCODINGS = [
    *"utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32".split(),
    *"cp1252 cp1250 cp1254 cp1251 cp1253 cp1255 cp1256 cp932 gb18030 big5hkscs cp949".split(),
]
# Multipliers of chardet's confidence, which has no option for priors. A few Western words often
# score marginally higher in cp1250, where ñ is ń. cp1254 has the same Western letters as cp1252.
_ENCODING_PRIORS = {"cp1252": 1.75, "cp1254": 1.75}
# A run of letters with a non-ASCII byte. The digits are trail bytes of GB 18030.
_NON_ASCII_WORD = re.compile(
    rb"(?<![@-~])[@-~]*+(?=[\x80-\xff])(?:[\x81-\xfe]\d[\x81-\xfe]\d|[@-\xff])++"
)
_ENCODING_ADVICE = "give --encoding or save it as UTF-8"


class Block(NamedTuple):
    """Whole lines of UTF-8, each ending in a line feed, and the number of the first line."""

    text: bytes
    line: int

    @property
    def n_lines(self) -> int:
        return int(np.count_nonzero(np.frombuffer(self.text, np.uint8) == ord("\n")))

    def split_at_line(self, line: int) -> tuple[Block, Block]:
        """Return the block of the lines before `line`, and the block that starts at `line`."""
        *skipped, remainder = self.text.split(b"\n", max(line - self.line, 0))
        before = self.text[: len(self.text) - len(remainder)]
        return Block(before, self.line), Block(remainder, self.line + len(skipped))


def _get_prior(encoding: str | None) -> float:
    return _ENCODING_PRIORS.get(codecs.lookup(encoding).name, 1.0) if encoding else 1.0


def _probe_expansion(path: Path, compressed: bytes, decompress: Callable[..., Any]) -> None:
    """Reject a decompression bomb from its first bytes, before any parsing."""
    with suppress(EOFError), decompress(BytesIO(compressed)) as stream:
        expanded_size = stream.seek(limits.MAX_EXPANSION * _EXPANSION_PROBE_BYTES + 1)
        limits.check_expansion(path, len(compressed), expanded_size)


class Source:
    """A file that is read once, sequentially, so that it may be a pipe."""

    def __init__(
        self, path: Path, *, is_streamed: bool = False, encoding: str | None = None
    ) -> None:
        self.path, self.is_streamed, self.encoding = path, is_streamed, encoding
        # The number of the last line if it has no line ending. Set when the file is exhausted.
        self.unterminated_line: int | None = None
        self.notes: list[str] = []
        self._compression = ""
        self._remaining_bytes = self._read_bytes()
        self.head = next(self._remaining_bytes, b"")
        if not self.head:
            raise EmptyFileError(path, "the file is empty")

    def _read_bytes(self) -> Iterator[bytes]:
        try:
            with self.path.open("rb") as file:
                head = file.peek()
                matches = (entry for magic, entry in _CODECS.items() if re.match(magic, head))
                self._compression, decompress = next(matches, ("", lambda file: file))
                checks_expansion = bool(self._compression) and file.seekable()
                if checks_expansion:
                    _probe_expansion(self.path, file.read(_EXPANSION_PROBE_BYTES), decompress)
                    file.seek(0)
                stream = decompress(file)
                file_size = self.path.stat().st_size
                size = 0
                while data := stream.read(BLOCK_BYTES):
                    size += len(data)
                    if checks_expansion:
                        limits.check_expansion(self.path, file.tell(), size)
                    if not self.is_streamed:
                        limits.check_count(
                            self.path, max(size, file_size), limits.MAX_FILE_BYTES, "bytes"
                        )
                    yield data
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            problem = f"the {self._compression} data is cut off or corrupt ({error})"
            raise FileError(self.path, getattr(error, "strerror", None) or problem) from error

    def iter_bytes(self) -> Iterator[bytes]:
        return chain([self.head], self._remaining_bytes)

    def get_seekable(self) -> Path | BytesIO:
        """Return the path or an in-memory copy, for formats that need random access."""
        if self.path.is_file() and not self._compression:
            return self.path
        self.is_streamed = False
        return BytesIO(b"".join(self.iter_bytes()))

    def _iter_text(self) -> Iterator[str]:
        """Decode the file with universal newlines. Detection waits for the first non-ASCII data."""
        decoder = None
        encoding = "ascii"
        newlines = IncrementalNewlineDecoder(None, translate=True)
        for index, data in enumerate(chain(self.iter_bytes(), [b""])):
            if not decoder and (self.encoding or not data.isascii() or b"\0" in data[:2]):
                encoding = self.encoding or self._detect_encoding(data)
                decoder = codecs.getincrementaldecoder(encoding)()
            try:
                text = decoder.decode(data, final=not data) if decoder else data.decode(encoding)
            except UnicodeDecodeError as error:  # The valid prefix gives the error's line number.
                prefix = error.object[: error.start].decode(encoding, "replace")
                yield newlines.decode(prefix, final=True)
                raise
            yield newlines.decode(text if index else text.removeprefix("\ufeff"), final=not data)

    def _detect_encoding(self, data: bytes) -> str:
        import chardet

        # chardet scores only 16 kB, which in a table is mostly digits. It is given the distinct
        # non-ASCII words, unless NUL bytes indicate UTF-16, UTF-32 or binary data.
        sample = data if b"\0" in data else b"\n".join(dict.fromkeys(_NON_ASCII_WORD.findall(data)))
        candidates = chardet.detect_all(
            sample, ignore_threshold=True, max_bytes=len(sample), include_encodings=_ENCODINGS
        )
        best = max(candidates, key=lambda c: c["confidence"] * _get_prior(c["encoding"]))
        if (encoding := best["encoding"]) is None:
            formats = "ARFF, CSV, Excel, Parquet, LIBSVM or IDX"
            raise FileError(self.path, f"it is not an {formats} file; save it as CSV")
        if not encoding.lower().startswith("utf"):
            advice = f"if its letters look wrong, {_ENCODING_ADVICE}"
            self.notes.append(f"{self.path.name} is read as {encoding}; {advice}.")
        return encoding

    def iter_blocks(self) -> Iterator[Block]:
        """Yield the text in blocks, merging those that have few lines."""
        pending: list[Block] = []
        for block in self._split_at_lines():
            pending.append(block)
            n_lines = block.line + block.n_lines - pending[0].line
            if n_lines >= _MIN_BLOCK_LINES or len(pending) == _MAX_MERGED_BLOCKS:
                yield Block(b"".join(block.text for block in pending), pending[0].line)
                pending = []
        if pending:
            yield Block(b"".join(block.text for block in pending), pending[0].line)

    def _split_at_lines(self) -> Iterator[Block]:
        line = 1
        remainder = b""
        try:
            for text in map(str.encode, self._iter_text()):
                text = remainder + text
                end = text.rfind(b"\n") + 1
                remainder = text[end:]
                if end:
                    yield (block := Block(text[:end], line))
                    line += block.n_lines
                limits.check_count(
                    self.path, len(remainder), limits.MAX_ROW_BYTES, "bytes in one row", line
                )
        except UnicodeError as error:
            encoding = self.encoding or "the detected encoding"
            problem = f"the text is cut off, corrupt or not in {encoding}; {_ENCODING_ADVICE}"
            raise TruncationError(self.path, problem, line) from error
        if last_line := remainder.rstrip(b"\x1a"):  # Ctrl-Z is the DOS end-of-file marker.
            self.unterminated_line = line if last_line == remainder else None
            yield Block(last_line + b"\n", line)
