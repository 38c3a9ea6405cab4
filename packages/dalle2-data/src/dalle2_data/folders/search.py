"""Looking for captions in a folder: any text that can be matched to one image by its name or path."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import PurePosixPath

from diffusion_core.errors import InputError

from ..files.names import extension_of, is_notice, without_suffix
from ..layouts.columns import Certainty, Unclear
from ..layouts.helpers import find_helpers
from ..layouts.splits import choose_splits, splits_of_files, splits_of_folders
from ..problems import Problems
from ..reading import UNUSED, Reading
from . import side_files, tables
from .side_files import RECORD_EXTENSIONS, TABLE_EXTENSIONS, TEXT_EXTENSIONS, Owners
from .store import Found, Listing
from .table_captions import Tables


class Search:
    """Goes through the sources of captions, best first. Each image takes the first that has any for it."""

    def __init__(self, listing: Listing, reading: Reading, problems: Problems, table: str | None) -> None:
        """With `table`, no other text is looked at."""
        self._listing, self._reading, self._problems, self._table = listing, reading, problems, table
        self.helpers = find_helpers(listing.images)
        self.folder_splits = splits_of_folders(listing.images, reading.split)
        files = sorted([*listing.sidecars, *listing.tables, *listing.others])
        stems = set(map(without_suffix, listing.images))
        files = [name for name in files if without_suffix(name) in stems or not is_notice(name)]
        self._files = [table] if table else files
        # The name of a file beside its image says nothing of splits, and there may be millions.
        beside = [name for name in self._files if without_suffix(name) in stems and not table]
        self._file_splits = splits_of_folders(beside, reading.split)
        self._file_splits |= splits_of_files(set(self._files).difference(beside), reading.split)
        self._tables = Tables(listing, self.helpers, reading, problems)
        self._owners: Owners = {}

    def run(self) -> Found:
        found, counts = Found(), Counter(self.folder_splits.values())
        kept = counts.keys() if self._reading.split else choose_splits(counts, None, "")
        lacking = {i for i, split in self.folder_splits.items() if split in kept and i not in self.helpers}
        for source in self._sources(found) if self._reading.captions == "auto" else ():
            found.fill(source)
            lacking.difference_update(source.captions)
            if found.captions and not lacking:
                break
        # Lists such as test.txt may have no captions, and still say which images are held out.
        lists = [name for name in self._table_names() if self._file_splits[name] and name not in found.files]
        lists = [name for name in lists if extension_of(name) != "json" or not found.captions]
        found.splits = self._from_tables(lists).splits | found.splits
        found.refusals |= self._tables.refusals
        return found

    def _sources(self, found: Found) -> Iterator[Found]:
        if self._table:
            yield self._from_tables([self._table])
            return
        root, reading, certainty = self._listing.root, self._reading, self._tables.certainty
        texts, records = self._ending_in(TEXT_EXTENSIONS), self._ending_in(RECORD_EXTENSIONS)
        self._owners = beside = side_files.owners_beside(self._listing.images, texts + records)
        names = filter(_is_metadata, self._table_names())
        yield self._from_tables(name for name in names if certainty(name) == Certainty.NAME)
        with_texts = not (reading.caption_column or reading.image_column)
        if with_texts:
            yield side_files.from_texts(root, _among(beside, texts), reading, are_beside=True)

        images = [image for image in self._listing.images if image not in self.helpers]
        strays = [name for name in texts + records if name not in beside and not _is_metadata(name)]
        elsewhere = side_files.owners_elsewhere(images, strays, beside)
        self._owners = beside | elsewhere
        names_left = [name for name in self._table_names() if name not in found.files]
        sure = Certainty.NAME, Certainty.PROSE
        yield (named := self._from_tables(n for n in names_left if _is_meant(n) and certainty(n) in sure))
        if not named.captions:  # Otherwise the other tables stay unread: COCO's are very large.
            yield self._from_tables(name for name in names_left if certainty(name) == Certainty.NAME)
        if with_texts:
            yield side_files.from_texts(root, _among(elsewhere, texts), reading, are_beside=False)
        if not reading.image_column:
            yield side_files.from_records(root, _among(self._owners, records), reading)
        if not found.captions and not found.faults:
            # Columns with no telling name. Of two versions of a table, the original has the shorter name.
            levels = {name: level for name in sorted(names_left, key=len) if (level := certainty(name))}
            best = min(levels.values(), default=None)
            yield from (self._from_tables([name]) for name, level in levels.items() if level == best)

    def _from_tables(self, names: Iterable[str]) -> Found:
        return self._tables.found(names, self._file_splits, self.folder_splits)

    def _ending_in(self, extensions: Collection[str]) -> list[str]:
        return [name for name in self._files if extension_of(name) in extensions]

    def _table_names(self) -> list[str]:
        names, orphans = (name for name in self._files if name not in self._owners), self._orphans()
        return [name for name in names if tables.kind_of(name) in TABLE_EXTENSIONS and name not in orphans]

    def _orphans(self) -> set[str]:
        """Files that lie among side files of their kind, but have no image."""
        others = [name for name in self._files if name not in self._owners and not _is_meant(name)]
        crowds = {(name.rpartition("/")[0], extension_of(name)) for name in self._owners} if others else ()
        return {name for name in others if (name.rpartition("/")[0], extension_of(name)) in crowds}

    def raise_if_refused(self, found: Found, is_bare: bool) -> None:
        """Some images have no caption, or all if `is_bare`. A table meant for them is not passed over."""
        is_chosen = self._reading.image_column or self._reading.caption_column
        for name, error in found.refusals.items():
            # Tools leave JSON and text of all kinds, so those get more leniency than a spreadsheet.
            is_json = extension_of(name) == "json"
            is_meant = name == self._table or (_is_meant(name) and not (is_json and _is_metadata(name)))
            if isinstance(error, Unclear):
                is_fatal = is_bare and (is_meant or is_chosen)
            else:
                is_sheet = extension_of(name) in tables.EXTENSIONS and not is_json and name.count("/") < 2
                is_fatal = _is_metadata(name) or (is_bare and (is_meant or is_sheet))
            if is_fatal:
                raise error
        if self._table and is_bare and not found.files:
            raise InputError(
                f"{self._listing.root / self._table} needs a column that names the pictures and one of "
                "captions. Name them file_name and caption."
            )

    def note_unused(self, found: Found, lacking: Collection[str], kept: Collection[str | None]) -> None:
        """`lacking` are the images with no caption of their own, and `kept` the splits that are read."""
        settled = {without_suffix(image) for image in self._listing.images if image not in lacking}
        orphans = self._orphans()
        for name in self._files:
            if name in found.files or self._file_splits[name] not in (None, *kept):
                continue
            owners = self._owners.get(name)
            is_spare = (
                all(owner not in lacking for owner in owners) if owners else without_suffix(name) in settled
            )
            if lacking and not is_spare:
                error = found.refusals.get(name)
                self._problems.warn(name, f"{UNUSED} ({error})" if error else UNUSED)
            elif name in orphans and extension_of(name) in TEXT_EXTENSIONS:
                self._problems.note(name, "is the caption of no picture")


def _among(owners: Owners, names: list[str]) -> Owners:
    return {name: owners[name] for name in names if name in owners}


def _is_metadata(name: str) -> bool:
    return PurePosixPath(name).stem.lower() == "metadata"


def _is_meant(name: str) -> bool:
    """Whether a table's name says that it holds the captions."""
    return _is_metadata(name) or "caption" in name.rpartition("/")[2].lower()
