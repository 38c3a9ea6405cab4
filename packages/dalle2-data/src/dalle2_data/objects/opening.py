"""Choosing how to read a data set that is a Python object. `datasets` is known by its attributes alone."""

import copy
import random
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
import webdataset as wds
from torch.utils.data import IterableDataset, Subset

from diffusion_core.errors import InputError

from ..problems import Problems, logger
from ..store import Store
from .items import ClassNames, ItemReader
from .stores import ONE_PASS, Copied, Indexed

PROBES = 64


def open_object(data: Any, with_captions: bool, problems: Problems) -> Store:
    data = _training_split(data) if isinstance(data, Mapping) else data
    class_names, data = _class_names(data), _undecoded(data)

    def reader_for(examples: list[Any]) -> ItemReader:
        if not examples:
            raise InputError("Found no readable items in the data set. Check it.")
        return ItemReader(examples, class_names, with_captions)

    if hasattr(data, "__len__") and hasattr(data, "__getitem__") and not isinstance(data, IterableDataset):
        probes = np.linspace(0, len(data) - 1, min(PROBES, len(data))).astype(np.int64)
        with _fixed_seeds():
            untouched = _random_numbers()
        with _fixed_seeds():
            reader = reader_for(
                [item for item in _items(data, probes.tolist()) if not isinstance(item, OSError)]
            )
            if not reader.has_caption_lists:
                store = Indexed(data, reader, problems, probes)
                if store.take_fingerprint() == store.fingerprint and _random_numbers() == untouched:
                    return store
                logger.warning(
                    "The data set has random transforms. Each item is read once and kept, so that it matches "
                    "its embedding. For random crops and flips, use the augmentation options."
                )
            return Copied(_items(data, range(len(data))), reader, problems)
    if not isinstance(data, Iterable):
        raise InputError(f"{data!r:.40} is not data. Give a path, or a data set of (image, caption).")
    with _fixed_seeds():
        items = iter(_whole_pass(data) if isinstance(data, wds.DataPipeline) else data)
        examples = list(islice(items, PROBES))
        return Copied(chain(examples, items), reader_for(examples), problems)


def _items(data: Any, rows: Iterable[int]) -> Iterator[Any]:
    """An item whose file cannot be read is replaced by the error."""
    for row in rows:
        try:
            yield data[row]
        except OSError as error:
            yield error


def _training_split(splits: Mapping[str, Any]) -> Any:
    name = "train" if "train" in splits or len(splits) != 1 else next(iter(splits))
    if name not in splits:
        raise InputError(f"The data has no 'train' split among {list(splits)[:8]}. Give one of the splits.")
    return splits[name]


def _class_names(data: Any) -> ClassNames:
    """From Hugging Face's ClassLabel columns, or from the `classes` of a torchvision data set."""
    while isinstance(data, Subset):
        data = data.dataset
    if isinstance(features := getattr(data, "features", None), Mapping):
        labels: dict[Any, Any] = {name: getattr(each, "feature", each) for name, each in features.items()}
        return {column: label.names for column, label in labels.items() if hasattr(label, "names")}
    if getattr(data, "target_transform", None):  # The numbers may no longer index the classes.
        return {}
    classes = getattr(data, "classes", ())
    return {1: [str(names[0] if isinstance(names, tuple) else names) for names in classes]}


def _undecoded(data: Any) -> Any:
    """A Hugging Face Dataset gives its files' bytes, which decode faster here and in several threads."""
    if hasattr(data, "cast_column") and hasattr(data, "format") and data.format["type"] != "custom":
        data = data.with_format(None, columns=data.format["columns"])
        for column, feature in data.features.items():
            if type(feature).__name__ == "Image":
                data = data.cast_column(column, type(feature)(decode=False))
    return data


def _whole_pass(pipeline: wds.DataPipeline) -> wds.DataPipeline:
    """Every rank reads the whole pipeline, because the stream shares the samples out later."""
    is_resampled = any(isinstance(stage, wds.ResampledShards) for stage in pipeline.pipeline)
    if pipeline.nsamples <= 0 and (pipeline.repetitions == sys.maxsize or is_resampled):
        raise InputError(f"The pipeline is endless, because it is resampled or repeated. {ONE_PASS}")
    whole = copy.copy(pipeline)
    whole.pipeline = [s for s in pipeline.pipeline if s not in (wds.split_by_node, wds.single_node_only)]
    return whole


@contextmanager
def _fixed_seeds() -> Iterator[None]:
    """Random transforms give the same result in every process, and the caller's generators are restored."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def _random_numbers() -> tuple[float, ...]:
    return random.random(), np.random.random(), torch.rand((), device="cpu").item()
