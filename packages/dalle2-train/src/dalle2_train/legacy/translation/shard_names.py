"""The shards that a decoder config names, as one brace pattern."""

import glob
import re

from dalle2_data.files.names import as_url, is_local, is_pipe
from dalle2_data.files.storage import find
from dalle2_data.shards.finding import MAX_SHARDS
from diffusion_core.errors import ConfigError

from ..configs.training import DecoderData

_SLOT = re.compile(r"\{0?\}")


def shard_pattern(data: DecoderData, notices: list[str]) -> str:
    """Where the shards can be listed, only those that exist: `end_shard` is often just a large number."""
    url, numbers = as_url(data.webdataset_base_url), range(data.start_shard, data.end_shard + 1)
    if len(around := _SLOT.split(url)) != 2:
        raise ConfigError(
            f"data.webdataset_base_url is {url}, but should have one {{}} for the shard's number."
        )
    before, after = around
    if is_pipe(url) or url.startswith(("http://", "https://")):
        if len(numbers) > MAX_SHARDS:
            raise ConfigError(
                f"The shards at {url} cannot be listed. Set data.end_shard to the last one's number."
            )
        present = list(numbers)
    else:
        present = sorted(number for number in _listed(before, after, data) if number in numbers)
        if not present:
            raise ConfigError(
                f"There is no shard from {before}{_label(numbers[0], data)}{after} on. "
                "Check data.webdataset_base_url, start_shard and shard_width."
            )
        if len(present) < len(numbers) and "end_shard" in data.model_fields_set:
            notices.append(f"Of the {len(numbers):,} shards up to data.end_shard, {len(present):,} exist.")
    return before + _braces([_label(number, data) for number in present]) + after


def _listed(before: str, after: str, data: DecoderData) -> set[int]:
    """The numbers of the shards that exist, and are padded as the config says."""
    pattern = f"{glob.escape(before)}*{glob.escape(after)}" if is_local(before) else f"{before}*{after}"
    prefix = before.rpartition("/")[2]
    labels = (name.removesuffix(after).rpartition("/")[2].removeprefix(prefix) for name in find(pattern))
    return {int(label) for label in labels if label.isdecimal() and label == _label(int(label), data)}


def _label(number: int, data: DecoderData) -> str:
    return str(number).zfill(data.shard_width)


def _braces(labels: list[str]) -> str:
    """Consecutive numbers of one width become a range."""
    runs: list[list[str]] = []
    for label in labels:
        if runs and int(label) == int(runs[-1][-1]) + 1 and len(label) == len(runs[-1][-1]):
            runs[-1].append(label)
        else:
            runs.append([label])
    parts = [f"{{{run[0]}..{run[-1]}}}" if len(run) > 1 else run[0] for run in runs]
    return "{" + ",".join(parts) + "}" if len(parts) > 1 else parts[0]
