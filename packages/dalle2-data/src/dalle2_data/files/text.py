"""Text as editors and spreadsheets save it."""

import json
import re
import unicodedata

MAX_CAPTION_BYTES = 1 << 20
# Western words have few accents in a row, while the code pages of other alphabets have little else.
OTHER_CODE_PAGE = re.compile(rb"[\x80-\xff]{5}|[\x81\x8d\x8f\x90\x9d]|(?:[\x81-\x84][\x40-\xfc]){3}")
# UTF-16 that is read as another encoding is full of these.
CONTROL_CHARACTER = re.compile(r"[\0-\x06\x0e]")


def decode_text(data: bytes) -> str:
    """Decode UTF-8, UTF-16, UTF-32 or Windows-1252. Text that would come out garbled raises ValueError."""
    from bs4 import UnicodeDammit

    if not data:  # It would log that it cannot decode this.
        return ""

    # It tries the encodings in order. Statistical detectors misread text as short as a caption.
    decoded = UnicodeDammit(data, user_encodings=[json.detect_encoding(data), "cp1252", "latin-1"])
    text, is_unicode = decoded.unicode_markup or "", str(decoded.original_encoding).startswith("utf")
    if not is_unicode and len(lines := data.splitlines(keepends=True)) > 1:
        return "".join(map(decode_text, lines))  # A table may have been joined from files in two encodings.
    is_garbled = 8 * len(CONTROL_CHARACTER.findall(text[:4096])) > len(text[:4096])
    if is_garbled or (not is_unicode and OTHER_CODE_PAGE.search(data)):
        raise ValueError("its encoding is not recognised; save it as UTF-8")
    return text


def tidy_caption(text: str) -> str:
    """One line, with single spaces, composed accents and no invisible marks."""
    if not (text.isascii() and text.isprintable()):
        text = unicodedata.normalize("NFC", re.sub("[\ufeff\u200b\x00\x1a]", "", text))
    return " ".join(text.split())


def storable(text: str) -> str:
    """File names need not be valid Unicode, but what Parquet and SQLite keep must."""
    return text.encode(errors="backslashreplace").decode()
