"""Text as editors and spreadsheets save it."""

import codecs
import re
import unicodedata

MAX_CAPTION_BYTES = 1 << 20
# UTF-32 first: its little-endian mark begins with UTF-16's.
BYTE_ORDER_MARKS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}


def decode_text(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32 with or without a byte order mark, or else Windows-1252."""
    for marks, encoding in BYTE_ORDER_MARKS.items():
        if data.startswith(marks):
            return data.decode(encoding, errors="replace")
    head = data[:4096]
    if head.count(0) * 8 > len(head):
        little_endian = head[1::2].count(0) >= head[::2].count(0)
        return data.decode("utf-16-le" if little_endian else "utf-16-be", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:  # Line by line, so that a table joined from two files keeps every row.
        return "".join(map(_decode_line, data.splitlines(keepends=True)))


def _decode_line(line: bytes) -> str:
    try:
        return line.decode("utf-8-sig")
    except UnicodeDecodeError:
        # Western words have few accents in a row; other alphabets' code pages have little else.
        if re.search(rb"[\x80-\xff]{5}|[\x81\x8d\x8f\x90\x9d]|(?:[\x81-\x84][\x40-\xfc]){3}", line):
            raise ValueError("its encoding is neither Unicode nor Windows-1252; save it as UTF-8") from None
        return line.decode("cp1252")


def tidy_caption(text: str) -> str:
    """One line, with single spaces, composed accents and no invisible marks."""
    if not (text.isascii() and text.isprintable()):
        text = unicodedata.normalize("NFC", re.sub("[\ufeff\u200b\x00\x1a]", "", text))
    return " ".join(text.split())


def storable(text: str) -> str:
    """File names need not be valid Unicode, but what Parquet and SQLite keep must."""
    return text.encode(errors="backslashreplace").decode()
