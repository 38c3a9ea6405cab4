"""What the stages' validators share: the loss on held-out data, embeddings, previews and image metrics."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from dalle2_data import Batch
from diffusion_core.clip import Clip
from diffusion_core.files import PathLike

from ..engine.batches import to_device
from ..engine.engine import Engine
from ..engine.ranks import mean_over_samples
from .batches import Results, cut_up, embedded, gathered, joined, mixed_order, take
from .config import EvaluationConfig
from .metrics import Pairs, clip_score
from .networks import NetworkMetric, score_features
from .record import Scores, write_preview

# Both take the module, a batch and the batch's inputs. `Generate` returns its images and the real ones.
Generate = Callable[[Any, Batch, dict[str, Any]], tuple[Tensor, Tensor]]
Embed = Callable[[Any, Batch, dict[str, Any]], dict[str, Tensor]]

PREVIEW_IMAGES = 8
QUICK_STEPS = 12


@dataclass(frozen=True)
class HeldOut:
    """`batches` yields this process's share of the held-out data, which may be empty.

    Every process must call the same methods, and each gets the scores over the samples of all.
    """

    engine: Engine
    batches: Callable[[], Iterable[Batch]]
    inputs_of: Callable[[Batch], Mapping[str, Any]]
    config: EvaluationConfig

    def previewed(self, module: nn.Module, generate: Generate, folder: PathLike | None) -> Scores:
        """The loss. For the EMA weights, a row of generated images is also saved in `folder`."""
        engine, losses = self.engine, []
        shown: list[Batch] = []
        for batch in self._read():
            with engine.autocast():
                losses.append((module(**self._inputs(batch)), len(batch)))
            candidates = joined([*shown, batch])
            shown = [take(candidates, mixed_order(candidates)[:PREVIEW_IMAGES])]
        if folder and shown and module is engine.ema_module and engine.runtime.is_main_process:
            write_preview(*generate(module, shown[0], self._inputs(shown[0])), Path(folder), engine.step)
        return _mean_loss(losses)

    def embedded(self, module: nn.Module, embed: Embed) -> tuple[Scores, Pairs | None, Mapping[str, Tensor]]:
        """The loss, and the rows that `embed` gives, among them `image_embed` and `text_embed`."""
        losses, results = [], []
        # A batch of sorted data may hold a single caption, which makes a contrastive loss zero.
        for batch in self._read(mixed=True):
            with self.engine.autocast():
                inputs = self._inputs(batch)
                losses.append((module(**inputs), len(batch)))
                results.append(Results(replace(batch, images=None), embed(module, batch, inputs)))
        loss, everyone = _mean_loss(losses), gathered(results)
        if everyone is None:
            return loss, None, {}
        batch, columns = everyone
        return loss, Pairs(columns["image_embed"], columns["text_embed"], batch.keys, batch.captions), columns

    def image_scores(
        self, module: nn.Module, generate: Generate, metrics: list[NetworkMetric], clip: Clip | None
    ) -> Scores:
        """The `metrics` of the generated images and, given a `clip`, their CLIP score."""
        named, results = {metric.name: metric for metric in metrics}, []
        for batch in self._read():
            if not metrics and not (clip and batch.captions):
                break
            generated, real = generate(module, batch, self._inputs(batch))
            rows = {name: metric.features(generated, real).cpu() for name, metric in named.items()}
            results.append(Results(embedded(replace(batch, images=generated), clip), rows))
        if not (everyone := gathered(results)):
            return {}
        scores, samples = score_features(named, everyone.columns), everyone.samples
        if clip and samples.captions and samples.image_embed is not None and samples.text_embed is not None:
            scores["CLIP score (this run's CLIP)"] = clip_score(samples.image_embed, samples.text_embed)
        return scores

    def _read(self, mixed: bool = False) -> Iterator[Batch]:
        size = min(self.config.batch_size, self.engine.config.max_batch_size or self.config.batch_size)
        batches = self.batches()
        if mixed and (batches := list(batches)):
            own = joined(batches)
            batches = [take(own, mixed_order(own))]
        for batch in batches:
            yield from cut_up(batch, size)

    def _inputs(self, batch: Batch) -> dict[str, Any]:
        return to_device(dict(self.inputs_of(batch)), self.engine.device)


def _mean_loss(losses: list[tuple[Tensor, int]]) -> Scores:
    count = sum(size for _, size in losses)
    return mean_over_samples({"loss": sum(float(loss) * size / count for loss, size in losses)}, count)
