"""The tables that a JSON or JSON Lines file can be read as."""

import json
import re
from collections.abc import Iterator
from typing import Any

from ..layouts.columns import MAX_COLUMNS, Table, flatten, numbered_table, table_of
from ..layouts.splits import SPLIT_WORDS

KEY_COLUMN = "(key)"


def parse_json(text: str) -> Any:
    """The value in a JSON file, or the list of those in JSON Lines."""
    decoder, space = json.JSONDecoder(strict=False), re.compile(r"[\s\ufeff\x1a]*")
    position, values = 0, []
    while (gap := space.match(text, position)) and gap.end() < len(text):
        value, position = decoder.raw_decode(text, gap.end())
        values.append(value)
    return values[0] if len(values) == 1 else values


def is_coco(document: Any) -> bool:
    return isinstance(document, dict) and {"images", "annotations"} <= document.keys()


def are_records(values: Any) -> bool:
    return isinstance(values, list) and all(isinstance(value, dict) for value in values)


def coco_table(coco: dict[str, Any]) -> Table:
    try:
        if not any("caption" in note for note in coco["annotations"]):
            return {}
        names = {str(image["id"]): image["file_name"] for image in coco["images"]}
        if len(names) < len({(str(image["id"]), image["file_name"]) for image in coco["images"]}):
            raise ValueError("two of its images have the same id")
        files = [names.get(str(note["image_id"])) for note in coco["annotations"]]
        return {"file_name": files, "caption": [note.get("caption") for note in coco["annotations"]]}
    except (KeyError, TypeError) as error:
        raise ValueError(f"an entry lacks the COCO field {error}") from None


def tables_in(document: Any, depth: int = 2) -> Iterator[Table]:
    """Each way to see a table in `document`. The right one is that with a column of the images' names."""
    if are_records(document):
        if all(len(record) == 1 for record in document):
            yield _keyed([item for record in document for item in record.items()])
        yield table_of(list(map(flatten, document)))
    elif isinstance(document, list):
        yield numbered_table([row for row in document if isinstance(row, list)])
    elif is_coco(document) and are_records(document["images"]) and _has_file_names(document):
        yield coco_table(document)
    elif isinstance(document, dict):
        yield from _tables_in_mapping(document, depth)


def _has_file_names(coco: dict[str, Any]) -> bool:
    return any("file_name" in image for image in coco["images"])


def _tables_in_mapping(document: dict[str, Any], depth: int) -> Iterator[Table]:
    yield _keyed(list(document.items()))
    values = list(document.values())
    if records := [
        flatten(record) | ({"split": name} if name in SPLIT_WORDS else {})
        for name, value in document.items()
        if are_records(value)
        for record in value
    ]:
        yield table_of(records)
    # The next three are what pandas writes.
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        rows = (row for row in document["data"] if isinstance(row, list))
        yield table_of([dict(zip(map(str, document["columns"]), row, strict=False)) for row in rows])
    if all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        yield document
    if values and are_records(values):
        if len(values) <= MAX_COLUMNS and all(value.keys() == values[0].keys() for value in values):
            yield {name: [column[row] for row in values[0]] for name, column in document.items()}
        if document.keys() <= SPLIT_WORDS.keys():
            entries = ((split, key, value) for split in document for key, value in document[split].items())
            yield table_of([_record(key, value) | {"split": split} for split, key, value in entries])
    for value in values[:MAX_COLUMNS] if depth else []:
        if isinstance(value, dict):
            yield from _tables_in_mapping(value, depth - 1)


def _keyed(items: list[tuple[str, Any]]) -> Table:
    return table_of([_record(key, value) for key, value in items])


def _record(key: str, value: Any) -> dict[str, Any]:
    return {KEY_COLUMN: key} | (flatten(value) if isinstance(value, dict) else {"value": value})
