"""Atomic writes, and JSON."""

import json
import os
import secrets
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .errors import CheckpointError

PathLike = str | os.PathLike[str]


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield a hidden sibling of `path` to write a file, or a folder that does not exist yet, into.

    It takes the place of `path` once it is whole and on disk; on any failure `path` is untouched.
    """
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".partial-{secrets.token_hex(4)}{target.suffix}")
    try:
        yield draft
        for file in draft.rglob("*") if draft.is_dir() else [draft]:
            if file.is_file():
                with file.open("rb+") as written:
                    os.fsync(written.fileno())
        draft.replace(target)
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        draft.unlink(missing_ok=True)


def write_json(path: PathLike, content: Any) -> None:
    with atomic_path(path) as draft:
        draft.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def read_json(path: PathLike) -> dict[str, Any]:
    """Read a JSON object in UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        content = json.loads(Path(path).read_bytes(), object_pairs_hook=_once_each)
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}. Mend it or restore it.") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} should hold a JSON object in braces, not {type(content).__name__}.")
    return content


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Of a repeated key, `json` would keep the last value without a word."""
    if len(content := dict(pairs)) < len(pairs):
        raise ValueError(f"it gives {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} twice")
    return content
