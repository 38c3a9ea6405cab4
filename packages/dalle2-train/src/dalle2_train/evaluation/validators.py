"""Quick scores during training, for `fit(validate=...)`.

`batches` yields this process's share of the held-out data, which may be empty. Every process must call the
validator, and each gets the scores over the samples of all.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from dalle2_clip_adapters.base import ClipModel
from dalle2_data import Batch
from dalle2_unet.images import resize
from diffusion_core.files import PathLike, atomic_path

from ..engine.batches import to_device
from ..engine.engine import Engine
from ..engine.ranks import mean_over_samples
from ..engine.validation import Validate
from .availability import load_metrics
from .batches import Results, cut_up, gathered, generators, joined, mixed_order, take
from .config import EvaluationConfig
from .images import draw_stage, embed_pictures, strip, to_unit_range
from .metrics.matching import Pairs, clip_score
from .metrics.networks import NetworkMetric, score_features
from .record import PREVIEWS, REAL_PREVIEW, Scores

Batches = Callable[[], Iterable[Batch]]
InputsOf = Callable[[Batch], Mapping[str, Any]]
Redraw = Callable[[Any, Batch, dict[str, Any]], tuple[Tensor, Tensor]]

PREVIEW_PICTURES = 8
QUICK_STEPS = 12


def clip_validator(
    engine: Engine, batches: Batches, inputs_of: InputsOf, config: EvaluationConfig
) -> Validate:
    """Loss, retrieval recall and the match rate."""
    held_out = _HeldOut(engine, batches, inputs_of, config)

    def embed(clip: Any, batch: Batch, inputs: dict[str, Any]) -> dict[str, Tensor]:
        image, text = clip.embed_image(inputs["images"]), clip.embed_text(inputs["text"])
        return {"image_embed": image.image_embed, "text_embed": text.text_embed}

    def validate(clip: nn.Module) -> Scores:
        loss, pairs, _ = held_out.embedded(clip, embed)
        return (loss | pairs.retrieval() | pairs.match(pairs.image_embed)) if pairs else {}

    return validate


def prior_validator(
    engine: Engine, batches: Batches, inputs_of: InputsOf, config: EvaluationConfig
) -> Validate:
    """Loss, and the cosines of embeddings drawn in a few steps."""
    held_out = _HeldOut(engine, batches, inputs_of, config)

    def draw(prior: Any, batch: Batch, inputs: dict[str, Any]) -> dict[str, Tensor]:
        draws = prior.sample(
            text_embed=inputs["text_embed"],
            text_encodings=inputs.get("text_encodings"),
            num_samples_per_batch=1,
            timesteps=min(QUICK_STEPS, prior.config.timesteps),
            generator=generators(batch, "validation"),
        )
        return {"image_embed": inputs["image_embed"], "text_embed": inputs["text_embed"], "draws": draws}

    def validate(prior: nn.Module) -> Scores:
        loss, pairs, columns = held_out.embedded(prior, draw)
        return (loss | pairs.similarities(columns["draws"])) if pairs else {}

    return validate


def stage_validator(
    engine: Engine,
    batches: Batches,
    inputs_of: InputsOf,
    config: EvaluationConfig,
    samples: PathLike | None = None,
    clip: ClipModel | None = None,
) -> Validate:
    """Loss; and if `config` turns on any picture metrics, those that can be had and `clip`'s CLIP score.

    The averaged weights also leave a row of pictures in the folder `samples`, named by the step.
    """
    held_out = _HeldOut(engine, batches, inputs_of, config)
    metrics, _ = load_metrics(config, engine.device)
    judge = clip if config.downloaded_metrics else None

    def validate(stage: nn.Module) -> Scores:
        scores = held_out.previewed(stage, _redraw, samples)
        if metrics or judge:
            scores |= _picture_scores(held_out, stage, metrics, judge)
        return scores

    return validate


def vqgan_validator(
    engine: Engine,
    batches: Batches,
    inputs_of: InputsOf,
    config: EvaluationConfig,
    samples: PathLike | None = None,
) -> Validate:
    """The autoencoder's loss without its adversarial term, and reconstructions in the folder `samples`."""
    held_out = _HeldOut(engine, batches, inputs_of, config)

    def reconstruct(loss: Any, _: Batch, inputs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        return loss.with_reconstructions(**inputs)[1].float(), inputs["images"]

    return lambda loss: held_out.previewed(loss, reconstruct, samples)


@dataclass(frozen=True)
class _HeldOut:
    engine: Engine
    batches: Batches
    inputs_of: InputsOf
    config: EvaluationConfig

    @property
    def batch_size(self) -> int:
        return min(self.config.batch_size, self.engine.config.max_batch_size or self.config.batch_size)

    def read(self) -> Iterator[Batch]:
        for batch in self.batches():
            yield from cut_up(batch, self.batch_size)

    def read_mixed(self) -> Iterator[Batch]:
        """A batch of sorted data may hold a single caption, and so a contrastive loss of nothing."""
        if batches := list(self.read()):
            own = joined(batches)
            yield from cut_up(take(own, mixed_order(own)), self.batch_size)

    def inputs(self, batch: Batch) -> dict[str, Any]:
        return to_device(dict(self.inputs_of(batch)), self.engine.device)

    def previewed(self, module: nn.Module, redraw: Redraw, folder: PathLike | None) -> Scores:
        """The loss. The averaged weights also leave a row of pictures in `folder`."""
        engine, losses = self.engine, []
        shown: list[Batch] = []
        with engine.autocast():
            for batch in self.read():
                losses.append((module(**self.inputs(batch)), len(batch)))
                candidates = joined([*shown, batch])
                shown = [take(candidates, mixed_order(candidates)[:PREVIEW_PICTURES])]
            if folder and shown and module is engine.averaged and engine.accelerator.is_main_process:
                _write_preview(*redraw(module, shown[0], self.inputs(shown[0])), Path(folder), engine.step)
        return _mean_loss(losses)

    def embedded(
        self, module: nn.Module, embed: Callable[[Any, Batch, dict[str, Any]], dict[str, Tensor]]
    ) -> tuple[Scores, Pairs | None, Mapping[str, Tensor]]:
        """The loss, and the rows that `embed` gives for the samples of all processes."""
        losses, results = [], []
        with self.engine.autocast():
            for batch in self.read_mixed():
                inputs = self.inputs(batch)
                losses.append((module(**inputs), len(batch)))
                results.append(Results(replace(batch, images=None), embed(module, batch, inputs)))
        loss, everyone = _mean_loss(losses), gathered(results)
        if everyone is None:
            return loss, None, {}
        batch, columns = everyone
        return loss, Pairs(columns["image_embed"], columns["text_embed"], batch.keys, batch.captions), columns


def _mean_loss(losses: list[tuple[Tensor, int]]) -> Scores:
    count = sum(size for _, size in losses)
    return mean_over_samples({"loss": sum(float(loss) * size / count for loss, size in losses)}, count)


def _picture_scores(
    held_out: _HeldOut, stage: Any, metrics: list[NetworkMetric], clip: ClipModel | None
) -> Scores:
    has_originals = stage.plan.lowres_size or not stage.config.unconditional
    chosen = {metric.name: metric for metric in metrics if has_originals or not metric.paired}
    results = []
    for batch in held_out.read():
        if not chosen and not (clip and batch.captions):
            break
        with held_out.engine.autocast():
            drawn, real = _redraw(stage, batch, held_out.inputs(batch))
        # Outside the training's autocast, as in the final evaluation.
        rows = {name: metric.features(drawn, real).cpu() for name, metric in chosen.items()}
        if clip and batch.captions:
            rows["image_embed"] = embed_pictures(clip, drawn)
            rows["text_embed"] = clip.embed_text(batch.captions).text_embed.float().cpu()
        results.append(Results(replace(batch, images=None), rows))
    if not (everyone := gathered(results)):
        return {}
    columns = everyone.columns
    scores = score_features(chosen, columns)
    if "text_embed" in columns:
        scores["CLIP score (this run's CLIP)"] = clip_score(columns["image_embed"], columns["text_embed"])
    return scores


def _redraw(stage: Any, batch: Batch, inputs: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """What the stage alone draws in a few steps, and the real pictures at its size."""
    real = to_unit_range(stage, inputs["images"])
    drawn = draw_stage(
        stage,
        generators(batch, "validation"),
        real,
        image_embed=inputs.get("image_embed"),
        text_encodings=inputs.get("text_encodings"),
        sampler="ddim",
        timesteps=min(QUICK_STEPS, stage.config.timesteps),
    )
    return drawn, resize(real, stage.plan.size)


def _write_preview(drawn: Tensor, real: Tensor, folder: Path, step: int) -> None:
    name = f"step-{step:09d}.png"
    for file, images in (REAL_PREVIEW, real), (name, drawn):
        with atomic_path(folder / file) as draft:
            strip(images).save(draft, "PNG")
    # Training that went back to an earlier checkpoint must not show the pictures of its lost steps.
    for later in folder.glob(PREVIEWS):
        if later.name > name:
            later.unlink()
