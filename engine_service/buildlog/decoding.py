"""Raw bytes to text, as a stream: gzip, UTF-16, byte-order marks, line endings and stray bytes."""

import codecs
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain

from engine_service.errors import ServiceError

MAX_TEXT_BYTES = 4 << 30
BLOCK_BYTES = 1 << 18

_GZIP_MAGIC = b"\x1f\x8b\x08"
# Build logs shrink 10 to 50 times, and one line repeated about 300 times. Deflate's ceiling is about 1,030.
_MAX_EXPANSION = 500
_EXPANSION_GRACE_BYTES = 1 << 20


def decode(chunks: Iterable[bytes], *, max_text_bytes: int = MAX_TEXT_BYTES) -> Iterator[str]:
    """The text of a log, in pieces that do not depend on how `chunks` was split.

    Every `line` in a report counts the "\\n" characters of this text. Undecodable bytes become U+FFFD, and NULs go.
    """
    first, blocks = _peek(_blocks(chunks))
    if first.startswith(_GZIP_MAGIC):
        first, blocks = _peek(_blocks(_gunzip(blocks, max_text_bytes)))
    decoder = codecs.getincrementaldecoder(_encoding(first))("replace")
    # Elsewhere a bare CR redraws a progress bar, and `grep -n` does not count it as a line.
    only_carriage_returns = b"\r" in first and b"\n" not in first
    held = ""
    for block in chain(blocks, [b""]):
        text = held + decoder.decode(block, final=not block).replace("\0", "").replace("\ufeff", "")
        text = text.replace("\xa0", " ")  # as web pages and chat programs write spaces
        held = "\r" if block and text.endswith("\r") else ""
        if "\r" in text:
            text = text.removesuffix(held).replace("\r\n", "\n")
            if only_carriage_returns:
                text = text.replace("\r", "\n")
        if text:
            yield text


def _blocks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    pending = bytearray()
    for chunk in chunks:
        for start in range(0, len(chunk), BLOCK_BYTES):
            pending += chunk[start : start + BLOCK_BYTES]
            if len(pending) >= BLOCK_BYTES:
                yield bytes(pending[:BLOCK_BYTES])
                del pending[:BLOCK_BYTES]
    if pending:
        yield bytes(pending)


def _peek(blocks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    first = next(blocks, b"")
    return first, chain([first] if first else [], blocks)


def _encoding(head: bytes) -> str:
    if head.startswith(codecs.BOM_UTF16_LE):
        return "utf-16-le"
    if head.startswith(codecs.BOM_UTF16_BE):
        return "utf-16-be"
    sample = head[:4096]
    even_nuls, odd_nuls = sample[::2].count(0), sample[1::2].count(0)
    if abs(even_nuls - odd_nuls) > len(sample) // 4:
        return "utf-16-le" if odd_nuls > even_nuls else "utf-16-be"
    return "utf-8"


def _gunzip(blocks: Iterable[bytes], max_text_bytes: int) -> Iterator[bytes]:
    """Inflates every member, and refuses an archive that is damaged or cut off."""
    inflater = zlib.decompressobj(wbits=31)
    packed_bytes = text_bytes = 0
    is_in_member = False
    for block in blocks:
        while True:
            if not is_in_member and not (block := block.lstrip(b"\0")):  # tapes and some tools pad with zeros
                break
            try:
                text, is_in_member = inflater.decompress(block, 1 << 16), not inflater.eof
            except zlib.error as error:
                raise _damaged("its data is corrupt") from error
            rest = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            packed_bytes += len(block) - len(rest)
            text_bytes += len(text)
            if text_bytes > min(max_text_bytes, _EXPANSION_GRACE_BYTES + packed_bytes * _MAX_EXPANSION):
                raise ServiceError(
                    "log-too-large",
                    f"The first {packed_bytes:,} bytes of this gzip file expand to {text_bytes:,}, "
                    "more than is accepted for a build log.",
                    "Check that it is the right file. If it is, unpack it and send the part that holds the build.",
                    status=413,
                )
            yield text
            if inflater.eof:
                inflater = zlib.decompressobj(wbits=31)
            block = rest
            if not (block or text):
                break
    if is_in_member:
        raise _damaged("it is cut off")


def _damaged(how: str) -> ServiceError:
    hint = "Copy it again. Failing that, `gzip -dc FILE > part.log` saves the text before the damage."
    return ServiceError("log-damaged", f"This gzip file is damaged: {how}. That says nothing about the build.", hint)
