"""Where the samples of a shard keep their captions."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import IO, Any

from ..files.names import base_name, extension_of, may_hold_captions, without_suffix
from ..folders.side_files import TEXT_EXTENSIONS
from ..layouts.columns import (
    OTHER_WORDS,
    SURE_COLUMNS,
    Unclear,
    find_caption_key,
    known_columns,
    texts_in_record,
)
from ..layouts.words import words_in
from ..problems import BadSample, Problems
from ..reading import UNUSED, Reading
from .tars import CAPTION_FIELDS, Entry, Tar, decode_member, first_of

SAMPLES_TRIED = 16


class ShardCaptions:
    """Text members, or one key of a JSON member. `fields` is empty if the samples have no captions."""

    def __init__(self, fields: Collection[str], tar: Tar, reading: Reading) -> None:
        """`fields` are the members that occur in any shard, and `tar` is the first with samples."""
        self._reading = reading
        self._refusal = ""
        self.fields, self.key = self._find(sorted(fields), tar) if reading.captions == "auto" else ([], None)

    def _find(self, fields: list[str], tar: Tar) -> tuple[list[str], str | None]:
        wanted = self._reading.caption_column
        if not wanted and (field := first_of(CAPTION_FIELDS, fields)):
            return [field], None
        if self._reading.rules == 1:
            has_captions = any(self._in_record(record, "caption") for record in _first(tar, "json"))
            return (["json"], "caption") if has_captions else ([], None)
        texts = [field for field in fields if extension_of(field) in TEXT_EXTENSIONS]
        if wanted:
            texts = [field for field in texts if wanted.lstrip(".") in (field, without_suffix(field))]
            if texts:
                return texts, None
        else:
            texts = [field for field in texts if OTHER_WORDS.isdisjoint(words_in(field))]
        for field in (field for field in fields if extension_of(field) == "json"):
            try:
                key = find_caption_key(_first(tar, field), wanted, f"The .{field} member")
            except Unclear as error:
                key, self._refusal = None, str(error)
            if key and (not texts or known_columns([key], SURE_COLUMNS)):
                return [field], key
        if wanted:
            members = ", ".join(fields[:8])
            raise Unclear(self._refusal or f"The shards have no text called {wanted!r}, only {members}.")
        return texts, None

    def _in_record(self, record: Any, key: str) -> list[str]:
        if self._reading.rules > 1:
            texts = texts_in_record(record, key)
        else:
            texts = [record[key]] if isinstance(record, dict) and isinstance(record.get(key), str) else []
        return [caption for text in texts for caption in self._reading.captions_in(text)]

    def read(self, file: IO[bytes], entry: Entry) -> list[str]:
        captions = []
        for field in [field for field in self.fields if field in entry.fields] or self.fields[:1]:
            content = decode_member(field, entry.read(file, field), as_text=self.key is None)
            captions += self._in_record(content, self.key) if self.key else self._reading.captions_in(content)
        if not captions:
            raise BadSample(f"has no caption in its .{self.fields[0]} member")
        return list(dict.fromkeys(captions))

    def counts(self, tar: Tar, entries: Sequence[Entry]) -> list[int]:
        """The samples that each entry gives. An unusable one keeps its place, to be named when it is read."""

        def count(file: IO[bytes], entry: Entry) -> int:
            with suppress(BadSample):
                return len(self.read(file, entry))
            return 1

        with tar.blob.open() as file:
            return [count(file, entry) for entry in entries]

    def are_several(self, tar: Tar) -> bool:
        if not self.fields:
            return False
        first = tar.entries[: SAMPLES_TRIED**2]
        return self._reading.caption_lines == "each" or max(self.counts(tar, first)) > 1

    def note_unused(self, fields: Collection[str], tar: Tar, problems: Problems) -> None:
        shard, reason = (
            base_name(tar.blob.url),
            f"{UNUSED} ({self._refusal})" if self._refusal else UNUSED,
        )
        # `pack` and img2dataset record that a picture has no caption.
        is_blank = all(
            isinstance(each, dict) and each.get("caption", 1) is None for each in _first(tar, "json")
        )
        for field in sorted(fields):
            if may_hold_captions(field) and not (field == "json" and is_blank and not self._refusal):
                problems.warn(f"{shard}: each .{field} member", reason)
        for name in tar.strays:
            problems.warn(f"{shard}: {name}", UNUSED)


def _first(tar: Tar, field: str) -> list[Any]:
    contents = []
    with tar.blob.open() as file:
        for entry in tar.entries[:SAMPLES_TRIED]:
            with suppress(BadSample):
                contents.append(decode_member(field, entry.read(file, field)))
    return contents
