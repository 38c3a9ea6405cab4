"""Keeping what the base of a fine-tuning run can draw, by training on the base's own samples too.

A Unet takes them as data, as in DreamBooth (Ruiz et al., 2023). The prior instead matches the base's
predictions on them (Li and Hoiem, 2016), since a few hundred embeddings as data would narrow its variety.
"""

import copy
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dalle2_data import Batch
from dalle2_unet.images import resize
from diffusion_core.errors import CheckpointError

from ..engine import ranks
from ..engine.batches import batch_size, to_device
from ..evaluation.base_samples import REPLAY, read_samples, read_stamped_tensors, write_stamped_tensors
from ..evaluation.batches import cut_up
from ..layout import PRIOR
from .session import Session
from .spec import Recipe

Pool = Mapping[str, Tensor]  # The keywords of a loss, on the host, with a row for each of the base's samples.

# The most noise on an old image embedding, in the deviations of all. Without it, a model can tell the new
# data by any step off the old embeddings' subspace, and takes the prior's small errors for such steps.
JITTER = 0.3
# A distance from the base's predictions is far smaller than the loss on data, which has noise in its target.
PRIOR_WEIGHT = 10


def preserving(recipe: Recipe, stage: str, session: Session) -> Recipe:
    """The recipe with replay, if the run asks for it. A step's seed picks the rows, so it resumes exactly."""
    config = session.config.tuning
    if not (config and config.preserve and stage in session.inherited):
        return recipe
    if not len(samples := read_samples(session.folder, "training")):
        return recipe
    pool = _pool(recipe, samples, session.config.evaluation.batch_size)
    if stage != PRIOR:
        return _with_old_images(recipe, pool, config.ratio)
    net = recipe.trainer.model.net
    teacher = base_of(net, session.folder / REPLAY / f"{stage}.safetensors", stage in session.finished)
    return _with_teacher(recipe, pool, teacher, PRIOR_WEIGHT * config.ratio)


def _with_old_images(recipe: Recipe, pool: Pool, ratio: float) -> Recipe:
    device = recipe.trainer.device

    def joined(batch: Batch) -> dict[str, Any]:
        new = to_device(dict(recipe.training_inputs(batch)), device)
        old = _draw(pool, max(round(ratio * len(batch)), 1), device)
        # A backbone may train a part of itself on a few rows of each batch, which must be of both kinds.
        order = to_device(torch.randperm(len(batch) + batch_size(old.values()), device="cpu"), device)
        return {name: torch.cat([new[name], rows])[order] for name, rows in old.items()}

    return recipe._replace(training_inputs_of=joined)


def _with_teacher(recipe: Recipe, pool: Pool, teacher: nn.Module, weight: float) -> Recipe:
    engine = recipe.trainer.engine
    loss_fn, draw = engine.loss_fn, torch.compiler.disable(_draw)

    def loss(**new: Any) -> Tensor:
        old = draw(pool, batch_size(new.values()), engine.device)
        return loss_fn(**new) + weight * loss_fn(**old, teacher=teacher)

    engine.loss_fn = loss
    return recipe


@torch.no_grad()
def _pool(recipe: Recipe, samples: Batch, size: int) -> Pool:
    engine, chunks = recipe.trainer.engine, []
    for batch in cut_up(samples, size):
        if batch.images is not None and (image_size := recipe.reading.get("image_size")):
            batch = replace(batch, images=resize(batch.images, image_size))
        inputs = dict(recipe.inputs_of(batch))
        if "image_embed" in inputs:  # The prior's own, also where images are embedded on the fly.
            inputs["image_embed"] = batch.image_embed
        if "latents" in recipe.training_reading:
            stage: Any = engine.module
            inputs["latents"] = stage.encode(inputs.pop("images").to(engine.device))
        chunks.append(inputs)
    return {name: torch.cat([chunk[name].cpu() for chunk in chunks]) for name in chunks[0]}


def _draw(pool: Pool, count: int, device: torch.device) -> dict[str, Tensor]:
    rows = torch.randint(batch_size(pool.values()), (count,), device="cpu")
    drawn = {name: column[rows] for name, column in pool.items()}
    if (embed := drawn.get("image_embed")) is not None:
        spread = pool["image_embed"].std(0, correction=0) * JITTER * torch.rand_like(embed[:, :1])
        drawn["image_embed"] = embed + spread * torch.randn_like(embed)
    return to_device(drawn, device)


def base_of(backbone: nn.Module, file: Path, is_tuned: bool) -> nn.Module:
    """A frozen copy with the base's weights. Those that training changes are kept in `file`; under LoRA, few.

    Once the stage has finished, the run's model is the tuned one, and only the file can extend it.
    """
    changing = {name: weight for name, weight in backbone.named_parameters() if weight.requires_grad}

    def keep() -> None:
        if file.exists():
            return
        if is_tuned:
            raise CheckpointError(f"{file}, the base's weights, is missing. Restore it, or give a new --out.")
        write_stamped_tensors(file, changing)

    ranks.on_main(keep)
    ranks.see_files(file.parent, [file])
    shared = {id(weight): weight for weight in backbone.parameters() if not weight.requires_grad}
    teacher = copy.deepcopy(backbone, shared).requires_grad_(False).eval()
    stored, _ = read_stamped_tensors(file)
    for name in changing:
        teacher.get_parameter(name).copy_(stored[name])
    return teacher
