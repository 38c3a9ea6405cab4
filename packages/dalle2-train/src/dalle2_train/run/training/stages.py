"""Training each model of a run, and saving it into the run's folder."""

import shutil
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, TypeVar

import torch

from dalle2_clip_adapters import CLIP
from dalle2_data import Batch
from dalle2_prior import DiffusionPrior
from dalle2_unet import Decoder
from diffusion_core.pretrained import WEIGHTS_FILE, Pretrained, load_weights, read_tensors

from ...engine import ranks
from ...evaluation.validators import clip_validator, prior_validator, stage_validator
from ..config import ClipSection, DecoderSection, PriorSection, VqganSection
from .batch_embeddings import Conditions
from .job import Job

Model = TypeVar("Model", bound=Pretrained)


def train_clip(job: Job, section: ClipSection) -> None:
    clip = _build(job, CLIP, section.model)
    engine, reading = (
        job.engine("clip", clip),
        {"image_size": clip.image_size, "channels": clip.image_channels},
    )

    def inputs_of(batch: Batch) -> dict[str, Any]:
        # The compiler takes strings for constants, and would start anew for each batch of them.
        text = clip.tokenize(batch.captions or []) if engine.config.compile else batch.captions
        return {"text": text, "images": batch.images, "return_loss": True}

    validate = clip_validator(engine, job.held_out_batches(**reading), inputs_of, job.config.evaluation)
    job.fit(
        "clip", clip, engine, inputs_of, reading, validate, partial(clip.save_pretrained, job.folder.clip)
    )


def train_prior(job: Job, section: PriorSection, conditions: Conditions) -> None:
    inherited = job.folder.prior if job.config.init_from else None
    prior = _build(job, DiffusionPrior, section.model, inherited, conditions)
    encodings = prior.config.reads_text_encodings

    def inputs_of(batch: Batch) -> dict[str, Any]:
        return {"image_embed": conditions.image_embed(batch)} | conditions.text(batch, encodings)

    if prior.config.standardize_embeds and not inherited:
        parts = conditions.image_embed, lambda batch: conditions.text(batch, False)["text_embed"]
        prior.fit_embed_statistics(*conditions.sample(job.train, *parts))
    engine, reading = job.engine("prior", prior), conditions.reading()
    validate = prior_validator(engine, job.held_out_batches(**reading), inputs_of, job.config.evaluation)
    save = partial(prior.save_pretrained, job.folder.prior)
    job.fit("prior", prior, engine, inputs_of, reading, validate, save)


def train_vqgan(job: Job, section: VqganSection) -> None:
    from dalle2_unet import VQGanVAE

    vae = _build(job, VQGanVAE, section.model).to(job.accelerator.device)
    engine = job.engine("vqgan", vae.autoencoder_loss())
    partners = {}
    if vae.discriminator is not None:
        partners["discriminator"] = job.engine("vqgan", vae.discriminator_loss(), use_ema=False)
    reading = {"image_size": vae.image_size, "channels": vae.channels}
    save = partial(vae.save_pretrained, job.folder.vqgan)
    job.fit("vqgan", vae, engine, lambda batch: {"images": batch.images}, reading, None, save, partners)


def train_unet(job: Job, section: DecoderSection, conditions: Conditions, number: int) -> None:
    name, folder = f"unet{number}", job.folder
    # The cascade waits among the checkpoints until every Unet has been trained once.
    draft = folder.checkpoints / "decoder"
    places = folder.decoder, draft
    found = ranks.on_main(lambda: [(place / WEIGHTS_FILE).exists() for place in places])
    saved = next(compress(places, found), None)
    decoder = _decoder(job, section, conditions, saved)
    stage = decoder.stages[number - 1]

    def inputs_of(batch: Batch) -> dict[str, Any]:
        inputs = {"images": batch.images}
        if not decoder.config.auto_normalize_img and batch.images is not None:
            inputs["images"] = batch.images * 2 - 1
        if stage.unet.config.cond_on_image_embeds:
            inputs["image_embed"] = conditions.image_embed(batch)
        if stage.unet.config.cond_on_text_encodings:
            inputs["text_encodings"] = conditions.text(batch, True)["text_encodings"]
        return inputs

    def save() -> None:
        waiting = {f"unet{n}" for n in range(1, len(section.train) + 1)} - {name, *folder.finished}
        if waiting and saved != folder.decoder:
            decoder.save_pretrained(draft)
        else:
            decoder.save_pretrained(folder.decoder)
            shutil.rmtree(draft, ignore_errors=True)

    engine = job.engine(name, stage)
    reading = conditions.reading(stage.plan.size) | {"channels": decoder.config.channels}
    batches = job.held_out_batches(**reading)
    validate = stage_validator(
        engine, batches, inputs_of, job.config.evaluation, samples=folder.samples / name, clip=conditions.clip
    )
    job.fit(name, decoder, engine, inputs_of, reading, validate, save)


def _decoder(job: Job, section: DecoderSection, conditions: Conditions, saved: Path | None) -> Decoder:
    parts = {}
    if vqgan := job.config.vqgan:
        from dalle2_unet import VQGanVAE

        vae = VQGanVAE.from_pretrained(job.folder.vqgan)
        parts["vae"] = [vae if n in vqgan.unets else None for n in range(1, len(section.train) + 1)]
    decoder = _build(job, Decoder, section.model, saved, conditions, **parts)
    if decoder.config.standardize_embeds and not saved:
        decoder.fit_embed_statistics(*conditions.sample(job.train, conditions.image_embed))
    return decoder


def _build(
    job: Job,
    kind: type[Model],
    config: Any,
    saved: Path | None = None,
    conditions: Conditions | None = None,
    **parts: Any,
) -> Model:
    """The model with its first weights: those in `saved`, or else seeded ones."""
    if conditions and not getattr(config, "unconditional", False):
        identity = conditions.clip.identity if conditions.clip else job.train.clip_identity
        config = config.replace(clip_identity=identity or config.clip_identity)
    torch.manual_seed(job.config.seed)
    model = kind.from_config(config, **parts)
    if saved:
        load_weights(model, read_tensors(saved / WEIGHTS_FILE), saved)
    return model
