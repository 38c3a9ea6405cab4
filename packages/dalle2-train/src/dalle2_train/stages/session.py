"""What the stages of one command share, and where a batch's embeddings come from."""

import math
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dalle2_clip_adapters import load_clip
from dalle2_clip_adapters.base import ClipModel
from dalle2_data import Batch, Source
from dalle2_data.embeddings.writing import write_embeddings
from diffusion_core.clip import Clip, EmbeddedText
from diffusion_core.lora import add_lora
from diffusion_core.pretrained import Pretrained, load_saved
from diffusion_core.seeds import seeded
from diffusion_core.weights import uninitialized

from ..engine import ranks
from ..engine.bar import Bar
from ..engine.batches import to_device
from ..engine.memory import state_bytes
from ..engine.runtime import Runtime, device_memory
from ..evaluation.batches import embedded_text
from ..layout import CHECKPOINTS, CLIP, EMBEDDINGS, holds
from ..trainers.options import Setup
from .spec import RunOptions

Model = TypeVar("Model", bound=Pretrained)

BATCH_SIZE = 128
_STATISTICS_BATCHES = 64


@dataclass(frozen=True)
class Embedder:
    """Whatever the precision of the CLIP's layers, the results are fp32, and unit vectors stay so."""

    clip: Clip
    runtime: Runtime

    def __post_init__(self) -> None:
        if isinstance(self.clip, nn.Module):
            self.clip.to(self.runtime.device).eval()

    def images(self, batch: Batch) -> Tensor:
        with torch.no_grad(), self.runtime.autocast():
            embed, _ = self.clip.embed_image(to_device(batch.images, self.runtime.device))
        return self._exact(embed)

    def text(self, captions: Sequence[str] | Tensor) -> EmbeddedText:
        with torch.no_grad(), self.runtime.autocast():
            embed, encodings = self.clip.embed_text(captions)
        return EmbeddedText(self._exact(embed), encodings.float())

    def _exact(self, embed: Tensor) -> Tensor:
        is_raw = not getattr(self.clip, "unit_length", True)
        return embed.float() if is_raw else F.normalize(embed.float(), dim=-1)

    def write(self, source: Source, folder: Path, workers: int, console: bool = True) -> None:
        """Writes the embeddings that `folder` lacks, shared out among the processes."""

        def embed(batch: Batch) -> tuple[Tensor, Tensor | None]:
            return self.images(batch), self.text(text_of(batch)).text_embed if batch.captions else None

        write = partial(
            write_embeddings,
            source,
            folder,
            embed,
            self.clip.identity,
            image_size=self.clip.image_size,
            interpolation=getattr(self.clip, "interpolation", "bicubic"),
            batch_size=BATCH_SIZE,
            workers=workers,
            processes=True,
            device=self.runtime.device,
            **tokenizing(self.clip, workers),
        )
        write_together(write, folder, self.runtime, "embed" if console else None)


def tokenizing(clip: Clip | None, workers: int) -> dict[str, Any]:
    """The keyword with which a stream's workers tokenize. A user's own tokenizer might not survive a fork."""
    return {"tokenize": clip.tokenize} if workers and isinstance(clip, ClipModel) else {}


def text_of(batch: Batch) -> Sequence[str] | Tensor:
    return batch.captions or [] if batch.tokens is None else batch.tokens


def write_together(write: Callable[..., None], folder: Path, runtime: Runtime, label: str | None) -> None:
    """Calls `write_embeddings` in every process, and waits until all of them see the files."""
    ranks.wait()  # The first wait sets up the connections, and must not be the long one.
    with closing(Bar()) as bar:
        progress = _shown_on(bar, label) if label and runtime.is_main_process else None
        write(rank=runtime.process_index, world_size=runtime.num_processes, progress=progress)
    ranks.wait()
    ranks.see_files(folder, folder.glob("*/[!.]*") if runtime.is_local_main_process else [])


def _shown_on(bar: Bar, label: str) -> Callable[[int, int], None]:
    began_at, began_with = 0.0, 0

    def progress(done: int, total: int) -> None:
        nonlocal began_at, began_with
        # The first count includes what earlier commands did, so the pace is measured from there.
        if done <= began_with or not began_with:
            began_at, began_with = time.monotonic(), done
            return
        left = (time.monotonic() - began_at) / (done - began_with) * (total - done)
        bar.show(done / total, f"{label}: {done:,} of {total:,} images, {timedelta(0, round(left))} left")

    return progress


@dataclass
class Session:
    config: RunOptions
    folder: Path
    train: Source
    runtime: Runtime
    finished: dict[str, Any]  # The steps and seconds of each stage whose model is saved.
    classes: Sequence[type] = ()  # The user's backbones, autoencoders and CLIP adapters.
    clip: Clip | None = None  # The user's own object, which serves in place of the run's copy.
    inherited: Collection[str] = ()  # The stages that start from the weights of --from.

    @cached_property
    def embedder(self) -> Embedder | None:
        """The run's CLIP, if it has one. The data is embedded when the first stage asks for this."""
        if CLIP not in self.config.specs:
            return None
        embedder = Embedder(self.clip or load_clip(self.folder / CLIP, classes=self.classes), self.runtime)
        if (data := self.config.data).embeddings == "once":
            embedder.write(self.train, self.folder / EMBEDDINGS, data.workers, self.config.tracker.console)
        return embedder

    def memory_to_train_in(self) -> float:
        """The device's bytes, less those of the frozen CLIP if a stage has loaded it."""
        clip = getattr(vars(self).get("embedder"), "clip", None)
        frozen = state_bytes(clip, None) if isinstance(clip, nn.Module) else 0
        return device_memory(self.runtime.device) - frozen

    @property
    def _on_the_fly(self) -> Embedder | None:
        return self.embedder if self.config.data.embeddings == "on_the_fly" else None

    @property
    def stores_text_embed(self) -> bool:
        mode = self.config.data.embeddings
        return mode == "once" or (mode == "stored" and self.train.has_text_embed)

    def reading(self, size: tuple[int, int] | None = None) -> dict[str, Any]:
        """Keywords for the data's readers, when the model itself needs images of `size`, or none."""
        if self._on_the_fly:
            height, width = size or (1, 1)
            scale = max(self._on_the_fly.clip.image_size / min(height, width), 1)
            size = round(height * scale), round(width * scale)
        has_own = self.embedder and self.config.data.embeddings == "once"
        return {"image_size": size, "embeddings": self.folder / EMBEDDINGS if has_own else None}

    def image_embed(self, batch: Batch) -> Tensor | None:
        return self._on_the_fly.images(batch) if self._on_the_fly else batch.image_embed

    def text_embed(self, batch: Batch) -> Tensor:
        if batch.text_embed is not None and not self._on_the_fly:
            return batch.text_embed
        return self.text(batch).text_embed

    def text(self, batch: Batch) -> EmbeddedText:
        if self.embedder and batch.tokens is not None:
            return self.embedder.text(batch.tokens)
        return embedded_text(batch, self.embedder.text if self.embedder else None)

    def tokenizing(self, reads_text: bool) -> dict[str, Any]:
        """A stream's keywords for a stage that calls `text` in each step, if it `reads_text`."""
        return tokenizing(
            self.embedder.clip if self.embedder and reads_text else None, self.config.data.workers
        )

    def some_of(self, *parts: Callable[[Batch], Any]) -> list[Tensor]:
        """Each part of a seeded sample of the data, the same in every process, for statistics."""
        count = min(_STATISTICS_BATCHES, math.ceil(self.train.count / BATCH_SIZE))
        batches = islice(self.train.stream(BATCH_SIZE, **self.reading()), count)
        rows = [[part(batch) for part in parts] for batch in batches]
        return [torch.cat(column) for column in zip(*rows, strict=True)]

    def setup(self, stage: str, **options: Any) -> Setup:
        """What a public trainer takes in place of keywords."""
        return Setup(self.runtime, self.config.stages[stage], **options)

    def bound_to_clip(self, config: Any) -> Any:
        """A prior's or decoder's config, with the identity of the CLIP that makes its embeddings."""
        identity = self.embedder.clip.identity if self.embedder else self.train.clip_identity
        return config.replace(clip_identity=identity or config.clip_identity)

    def saved(self, part: str) -> Path | None:
        """The folder of a model that the run holds. One that is not yet whole waits among the checkpoints."""
        places = self.folder, self.folder / CHECKPOINTS
        found = ranks.on_main(lambda: [index for index, place in enumerate(places) if holds(place, part)])
        return places[found[0]] / part if found else None

    def build(
        self,
        model_class: type[Model],
        config: Any,
        saved: Path | None = None,
        extended: bool = False,
        **parts: Any,
    ) -> Model:
        """The model with its initial weights: those in the folder `saved`, or else seeded ones.

        If the model is `extended`, the folder has only some of them.
        """
        fresh = extended or not saved
        with seeded(self.config.seed, self.runtime.device), nullcontext() if fresh else uninitialized():
            model = model_class.from_config(config, **parts)
        if saved:
            load_saved(model, saved, partial=extended)
        return model

    def apply_lora(self, stage: str, module: nn.Module) -> None:
        """Under `--lora`, only adapters train in a stage that has pretrained weights."""
        if self.config.lora and stage in self.inherited:
            with seeded(self.config.seed, self.runtime.device):
                add_lora(module, self.config.lora)
