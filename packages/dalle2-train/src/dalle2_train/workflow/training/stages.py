"""Each stage of a run: its model, what that is fed, how it is validated and where it is saved."""

import shutil
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from dalle2_clip_adapters import CLIP
from dalle2_data import Batch
from dalle2_prior import DiffusionPrior
from dalle2_unet import Decoder
from diffusion_core.model_folder import WEIGHTS_FILE
from diffusion_core.pretrained import Pretrained
from diffusion_core.weights import load_weights, read_tensors

from ... import layout
from ...engine import ranks
from ...evaluation.validators import clip_validator, prior_validator, stage_validator, vqgan_validator
from .job import Job, Task

Model = TypeVar("Model", bound=Pretrained)


def train_stages(job: Job) -> None:
    for stage in job.plan.stages:
        if job.needs(stage):
            job.carry_out(stage, _task(job, stage))


def _task(job: Job, stage: str) -> Task:
    if number := layout.unet_number(stage):
        return _unet(job, number)
    return {layout.CLIP: _clip, layout.PRIOR: _prior, layout.VQGAN: _vqgan}[stage](job)


def _clip(job: Job) -> Task:
    assert job.config.clip
    clip = _build(job, CLIP, job.config.clip.model)

    def inputs_of(batch: Batch) -> dict[str, Any]:
        # The compiler takes strings for constants, and would start anew for each batch of them.
        text = clip.tokenize(batch.captions or []) if job.config.compile else batch.captions
        return {"text": text, "images": batch.images, "return_loss": True}

    return Task(
        model=clip,
        loss=clip,
        reading={"image_size": clip.image_size, "channels": clip.image_channels},
        inputs_of=inputs_of,
        validator=clip_validator,
        save=partial(clip.save_pretrained, job.folder.clip),
    )


def _prior(job: Job) -> Task:
    assert job.config.prior
    conditions = job.conditions
    inherited = job.folder.prior if job.config.init_from else None
    prior = _build(job, DiffusionPrior, _bound_to_clip(job, job.config.prior.model), inherited)
    if prior.config.standardize_embeds and not inherited:
        prior.fit_embed_statistics(
            *conditions.sample(job.train, conditions.image_embed, conditions.text_embed)
        )

    def inputs_of(batch: Batch) -> dict[str, Any]:
        inputs = {"image_embed": conditions.image_embed(batch)}
        if prior.config.reads_text_encodings:
            inputs["text_embed"], inputs["text_encodings"] = conditions.text(batch)
        else:
            inputs["text_embed"] = conditions.text_embed(batch)
        return inputs

    return Task(
        model=prior,
        loss=prior,
        reading=conditions.reading(),
        inputs_of=inputs_of,
        validator=prior_validator,
        save=partial(prior.save_pretrained, job.folder.prior),
    )


def _vqgan(job: Job) -> Task:
    from dalle2_unet import VQGanVAE

    assert job.config.vqgan
    vae = _build(job, VQGanVAE, job.config.vqgan.model).to(job.accelerator.device)
    return Task(
        model=vae,
        loss=vae.autoencoder_loss(),
        discriminator_loss=None if vae.discriminator is None else vae.discriminator_loss(),
        reading={"image_size": vae.image_size, "channels": vae.channels},
        inputs_of=lambda batch: {"images": batch.images},
        validator=partial(vqgan_validator, samples=job.folder.samples / layout.VQGAN),
        save=partial(vae.save_pretrained, job.folder.vqgan),
    )


def _unet(job: Job, number: int) -> Task:
    name, folder, conditions = layout.unet_stage(number), job.folder, job.conditions
    decoder = _decoder(job)
    stage = decoder.stages[number - 1]

    def inputs_of(batch: Batch) -> dict[str, Any]:
        inputs = {"images": batch.images}
        if not decoder.config.auto_normalize_img and batch.images is not None:
            inputs["images"] = batch.images * 2 - 1
        if stage.unet.config.cond_on_image_embeds:
            inputs["image_embed"] = conditions.image_embed(batch)
        if stage.unet.config.cond_on_text_encodings:
            inputs["text_encodings"] = conditions.text(batch).text_encodings
        return inputs

    def save() -> None:
        untrained = job.config.stages.keys() - {name, *job.finished}
        if any(map(layout.unet_number, untrained)) and not layout.holds(folder.path, layout.DECODER):
            decoder.save_pretrained(folder.unfinished_decoder)
        else:
            decoder.save_pretrained(folder.decoder)
            shutil.rmtree(folder.unfinished_decoder, ignore_errors=True)

    return Task(
        model=decoder,
        loss=stage,
        reading=conditions.reading(stage.plan.size) | {"channels": decoder.config.channels},
        inputs_of=inputs_of,
        validator=partial(stage_validator, samples=folder.samples / name, clip=conditions.clip),
        save=save,
    )


def _decoder(job: Job) -> Decoder:
    """The cascade, with the Unets that earlier stages or commands have trained."""
    assert job.config.decoder
    config, parts = job.config.decoder.model, {}
    if not config.unconditional:
        config = _bound_to_clip(job, config)
    if vqgan := job.config.vqgan:
        from dalle2_unet import VQGanVAE

        parts["vae"] = vqgan.for_each_unet(VQGanVAE.from_pretrained(job.folder.vqgan), len(config.unets))
    places = job.folder.decoder, job.folder.unfinished_decoder
    found = ranks.on_main(lambda: [i for i, place in enumerate(places) if (place / WEIGHTS_FILE).exists()])
    decoder = _build(job, Decoder, config, places[found[0]] if found else None, **parts)
    if config.standardize_embeds and not found:
        decoder.fit_embed_statistics(*job.conditions.sample(job.train, job.conditions.image_embed))
    return decoder


def _bound_to_clip(job: Job, config: Any) -> Any:
    """A prior's or decoder's config, with the identity of the CLIP that makes its embeddings."""
    clip = job.conditions.clip
    identity = clip.identity if clip else job.train.clip_identity
    return config.replace(clip_identity=identity or config.clip_identity)


def _build(job: Job, kind: type[Model], config: Any, saved: Path | None = None, **parts: Any) -> Model:
    """The model with its first weights: those in `saved`, or else seeded ones."""
    torch.manual_seed(job.config.seed)
    model = kind.from_config(config, **parts)
    if saved:
        load_weights(model, read_tensors(saved / WEIGHTS_FILE), saved)
    return model
