"""Named splits, such as `train/` and `test-00000.parquet`, and which of them are read."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from diffusion_core.errors import InputError

from .words import PLAIN_WORDS, words_in

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
HELD_OUT = frozenset({"validation", "test"})

Splits = dict[str, str | None]


def split_named(name: str) -> str:
    return SPLIT_WORDS.get(name.strip().lower(), name.strip().lower())


def splits_of_folders(paths: Collection[str], wanted: str | None = None) -> Splits:
    """The split of each file, by the outermost folder that names one."""
    folders = {folder: folder.split("/") for folder in {path.rpartition("/")[0] for path in paths}}
    named = _splits_of_names({name for names in folders.values() for name in names}, wanted, of_files=False)
    splits = {folder: next(filter(None, map(named.get, names)), None) for folder, names in folders.items()}
    return {path: splits[path.rpartition("/")[0]] for path in paths}


def splits_of_files(paths: Collection[str], wanted: str | None = None) -> Splits:
    """For tables and shards, whose own names count too."""
    stems = {path: path.rpartition("/")[2].removesuffix(".gz").rpartition(".")[0] for path in paths}
    named = _splits_of_names(set(stems.values()), wanted, of_files=True)
    return {path: split or named.get(stems[path]) for path, split in splits_of_folders(paths, wanted).items()}


def _splits_of_names(names: Collection[str], wanted: str | None, of_files: bool) -> dict[str, str]:
    """`seg_test` is a split beside `seg_train`, but `test tube` is none beside `bullet train`."""
    found = {}
    for name in names:
        words = words_in(name)
        if len(splits := {SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS}) == 1:
            rest = tuple(word for word in words if word not in SPLIT_WORDS and word not in PLAIN_WORDS)
            found[name] = splits.pop(), ("",) if rest and of_files else rest
    pairs = set(found.values())
    shared = {rest for split, rest in pairs if split != "train" and ("train", rest) in pairs}
    named = {name: split for name, (split, rest) in found.items() if not rest or rest in shared}
    if wanted and wanted != "all" and wanted.lower() not in SPLIT_WORDS:
        pattern = re.compile(rf"(?i)(?<![a-z\d]){re.escape(wanted)}(?![a-z\d])")
        named |= dict.fromkeys(filter(pattern.search, names), split_named(wanted))
    return named


def choose_splits(counts: Mapping[str | None, int], wanted: str | None, location: str) -> set[str | None]:
    """The splits to read, given the size of each. None stands for what belongs to no split."""
    found = set(counts)
    if wanted is None:
        # With no training split, a large held-out one is what the user downloaded to train on.
        held = sum(counts[split] for split in found if split in HELD_OUT)
        if "train" in found or sum(counts.values()) >= 2 * held:
            return found - HELD_OUT
        return found - {"test"} if "validation" in found else found
    if wanted == "all":
        return found
    if split_named(wanted) in found:
        return {split_named(wanted)}
    if split_named(wanted) == "train" and None in found:
        return {None}
    names = ", ".join(sorted(filter(None, found))[:8])
    remedy = f"Choose from {names} or all" if names else "It names no splits, so leave that option out"
    raise InputError(f"{location} has no split {wanted!r}. {remedy}.")


def keep_split(splits: Splits, wanted: str | None, location: str) -> tuple[list[str], str]:
    """The files to read, and the end of a summary that says what is left out."""
    counts = Counter(splits.values())
    kept = choose_splits(counts, wanted, location)
    return [path for path, split in splits.items() if split in kept], leaving_out(counts.keys() - kept)


def leaving_out(splits: Iterable[str | None]) -> str:
    names = sorted(split or "unnamed" for split in splits)[:8]
    if not names:
        return ""
    return f", without the {' and '.join(names)} split{'s' if names[1:] else ''} (see --split)"
