"""The shards that a decoder config names, as one brace pattern."""

import glob
import re
from itertools import groupby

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
        found = find("*".join(map(glob.escape, around) if is_local(url) else around))
        labels = {
            name.removesuffix(after).rpartition("/")[2].removeprefix(before.rpartition("/")[2])
            for name in found
        }
        wanted = (label for label in labels if label.isdecimal() and label == _label(int(label), data))
        present = sorted(number for number in map(int, wanted) if number in numbers)
        if not present:
            raise ConfigError(
                f"There is no shard from {before}{_label(numbers[0], data)}{after} on. "
                "Check data.webdataset_base_url, start_shard and shard_width."
            )
        if len(present) < len(numbers) and "end_shard" in data.model_fields_set:
            notices.append(f"Of the {len(numbers):,} shards up to data.end_shard, {len(present):,} exist.")
    return before + _braces([_label(number, data) for number in present]) + after


def _label(number: int, data: DecoderData) -> str:
    return str(number).zfill(data.shard_width)


def _braces(labels: list[str]) -> str:
    stretches = groupby(enumerate(labels), lambda item: (int(item[1]) - item[0], len(item[1])))
    runs = ([label for _, label in stretch] for _, stretch in stretches)
    parts = [f"{{{run[0]}..{run[-1]}}}" if run[1:] else run[0] for run in runs]
    return "{" + ",".join(parts) + "}" if parts[1:] else parts[0]
