"""What each column of a Parquet data set is for."""

from itertools import islice
from typing import Any

from diffusion_core.errors import InputError

from ..files.names import base_name
from ..layouts import columns
from ..layouts.columns import Certainty, LazyTable, known_columns, listed, text_of, texts_of
from ..layouts.splits import split_named
from ..problems import Problems
from ..reading import UNUSED, Reading
from .files import ROWS_TRIED, Footer, image_columns, rows_of, with_parquet

Row = dict[str, Any]


class Columns:
    """Chosen by the first file."""

    def __init__(self, url: str, footer: Footer, reading: Reading, problems: Problems) -> None:
        self._url, self._footer, self._reading = url, footer, reading
        if not (images := image_columns(url, footer)):
            raise InputError(
                f"{url} holds no pictures; its columns are {listed(footer.types)}. Download the pictures "
                "into a local folder with the table, or into shards with img2dataset."
            )
        if reading.image_column:
            self.image = columns.column_named(images, reading.image_column, url)
        else:
            self.image = columns.choose_image_column(images, url)
        others = [name for name in footer.types if name not in images]
        table = LazyTable(others, self._first_cells)
        self.caption = self._find_caption(table) if reading.captions == "auto" else None
        for name in others if reading.captions == "auto" and not self.caption else ():
            problems.warn(f"{base_name(url)}: the column {name!r}", UNUSED)

        self.split = next(iter(known_columns(others, ["split"])), None)
        self.status = "status" if {"status", "error_message"} <= set(others) else None  # img2dataset's.
        self.has_several = self.caption is not None and (
            reading.caption_lines == "each"
            or "list" in footer.types[self.caption]
            or any(texts_of(cell, self.caption)[1:] for cell in table[self.caption])
        )

    def _first_cells(self, name: str) -> list[Any]:
        count = ROWS_TRIED if "string" in self._footer.types[name] else columns.SAMPLED_CELLS
        rows = with_parquet(self._url, lambda parquet: list(islice(rows_of(parquet, [name]), count)))
        return [self._named(name, row[name]) for row in rows]

    def _named(self, column: str, cell: Any) -> Any:
        """A class's name in place of its number. A test split has -1."""
        if not (names := self._footer.class_names.get(column)):
            return cell
        if isinstance(cell, list):
            return [self._named(column, each) for each in cell]
        return names[cell] if isinstance(cell, int) and 0 <= cell < len(names) else None

    def _find_caption(self, table: LazyTable) -> str | None:
        classes = self._footer.class_names
        found = columns.find_caption_column(table, self._reading.caption_column, self._url, classes)
        return found.name if found and (found.certainty < Certainty.NUMBER or found.name in classes) else None

    @property
    def small(self) -> list[str]:
        """The columns that are read, apart from the images."""
        return list(dict.fromkeys(filter(None, [self.caption, self.split, self.status])))

    def check(self, url: str, footer: Footer) -> None:
        classes = (each.class_names.get(self.caption or "") for each in (footer, self._footer))
        if not {self.image, *self.small} <= footer.types.keys() or next(classes) != next(classes):
            raise InputError(
                f"{url} has other columns or classes than {self._url}. Give the folder of one data set, "
                "or a pattern such as 'data/train-*.parquet'."
            )

    def split_of(self, row: Row) -> str | None:
        return split_named(text_of(self._named(self.split, row[self.split]))) or None if self.split else None

    def captions(self, row: Row) -> list[str]:
        """One for each sample of the row. It is empty where there is no caption."""
        if self.status and row[self.status] != "success":
            return []
        texts = texts_of(self._named(self.caption, row[self.caption]), self.caption) if self.caption else []
        captions = list(dict.fromkeys(each for text in texts for each in self._reading.captions_in(text)))
        return captions[: None if self.has_several else 1] or [""]
