"""The images that the base of a fine-tuning run generated: some to train on, others to compare with."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import safe_open
from torch import Tensor

from dalle2_data import Batch
from diffusion_core.errors import CheckpointError
from diffusion_core.files import atomic_path
from diffusion_core.pretrained import read_tensors, write_tensors
from diffusion_core.versions import check_stamp, stamp

from ..engine.runtime import Runtime
from ..pipeline.dalle2 import DALLE2
from .batches import Results, embedded, gathered, generators, own_share, take
from .sampling import from_text

FORMAT_VERSION = 1
REPLAY = "replay"

Purpose = Literal["training", "evaluation"]


def draw_samples(
    pipeline: DALLE2, prompts: Sequence[str], purpose: Purpose, size: int, runtime: Runtime, **options: Any
) -> Batch:
    """An image for each prompt, in order, with its embeddings. Its place and `purpose` seed it.

    For training, the image embedding is the prior's, with the errors that the decoder meets in use.
    """
    wanted, results = _unmade(prompts, purpose), []
    for batch in own_share(wanted, size, runtime):
        seeds = generators(batch, purpose)
        images, conditions = from_text(pipeline, batch.captions, len(batch), generator=seeds, **options)
        images = images.nan_to_num()
        drawn = embedded(replace(batch, images=images), pipeline.clip)
        if purpose == "training":
            drawn = replace(drawn, image_embed=conditions["image_embed"].float().cpu())
        results.append(Results(drawn, {"pixels": (images * 255).round().to(torch.uint8)}))
    if (everyone := gathered(results)) is None:
        return wanted
    row_of = {key: row for row, key in enumerate(everyone.samples.keys)}
    samples = replace(everyone.samples, images=everyone.columns["pixels"] / 255)
    return take(samples, [row_of[key] for key in wanted.keys])


def samples_file(run: Path, purpose: Purpose) -> Path:
    return run / REPLAY / f"{purpose}-samples.safetensors"


def write_samples(run: Path, purpose: Purpose, samples: Batch) -> None:
    tensors = {}
    if samples.images is not None and samples.image_embed is not None and samples.text_embed is not None:
        tensors = {"image_embed": samples.image_embed, "text_embed": samples.text_embed}
        tensors["pixels"] = (samples.images * 255).round().to(torch.uint8)
    write_stamped_tensors(samples_file(run, purpose), tensors, prompts=samples.captions)


def read_samples(run: Path, purpose: Purpose) -> Batch:
    tensors, record = read_stamped_tensors(samples_file(run, purpose))
    images = tensors.pop("pixels") / 255 if tensors else None
    return replace(_unmade(record["prompts"], purpose), images=images, **tensors)


def write_stamped_tensors(file: Path, tensors: Mapping[str, Tensor], **record: Any) -> None:
    with atomic_path(file) as draft:
        write_tensors(draft, tensors, {"record": json.dumps(stamp(FORMAT_VERSION, "dalle2_train") | record)})


def read_stamped_tensors(file: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    if not file.exists():
        raise CheckpointError(
            f"{file}, which came from the base, is missing. Restore it, or give a new --out."
        )
    tensors = read_tensors(file)
    with safe_open(file, "pt") as opened:
        record = json.loads((opened.metadata() or {}).get("record", "{}"))
    check_stamp(record, FORMAT_VERSION, file)
    return tensors, record


def _unmade(prompts: Sequence[str], purpose: Purpose) -> Batch:
    keys = [f"{REPLAY}/{purpose}/{number}" for number in range(len(prompts))]
    return Batch(images=None, captions=list(prompts), image_embed=None, text_embed=None, keys=keys)
