"""What the stages of one command share."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from dalle2_clip_adapters import load_clip
from dalle2_data import Source
from diffusion_core.clip import Clip
from diffusion_core.model_folder import WEIGHTS_FILE
from diffusion_core.pretrained import Pretrained, load_weights, read_tensors

from ..engine.engine import Engine
from ..engine.runtime import Runtime
from ..engine.seeds import seeded
from ..layout import CLIP, EMBEDDINGS, SAMPLES
from ..trainers.base import Trainer
from ..trainers.options import Setup
from .conditions import Conditions, Embedder
from .options import RunOptions

Model = TypeVar("Model", bound=Pretrained)


@dataclass
class Session:
    config: RunOptions
    folder: Path
    train: Source
    runtime: Runtime
    finished: dict[str, Any]  # The steps and seconds of each stage whose model is saved.
    classes: Sequence[type] = ()  # The user's backbones, autoencoders and CLIP adapters.
    clip: Clip | None = None  # The user's own object, which serves in place of the run's copy.

    @cached_property
    def conditions(self) -> Conditions:
        """Where embeddings come from. The data is embedded when the first stage asks for this."""
        data = self.config.data
        if CLIP not in self.config.specs:
            return Conditions()
        embedder = Embedder(self.clip or load_clip(self.folder / CLIP, classes=self.classes), self.runtime)
        if data.embeddings != "once":
            return Conditions(embedder, on_the_fly=data.embeddings == "on_the_fly")
        embedder.write(self.train, self.folder / EMBEDDINGS, data.workers, self.config.tracker.console)
        return Conditions(embedder, self.folder / EMBEDDINGS)

    def setup(self, stage: str, **options: Any) -> Setup:
        """What a public trainer takes in place of keywords."""
        return Setup(self.runtime, self.config.stages[stage], **options)

    def trainer(self, stage: str, loss: nn.Module) -> Trainer:
        """A trainer for a module whose call returns the loss, where no public trainer fits."""
        return Trainer(loss, {stage: Engine(loss, self.config.stages[stage], self.runtime)})

    def samples(self, stage: str) -> Path:
        """The folder for the stage's preview images."""
        return self.folder / SAMPLES / stage

    def bound_to_clip(self, config: Any) -> Any:
        """A prior's or decoder's config, with the identity of the CLIP that makes its embeddings."""
        clip = self.conditions.clip
        identity = clip.identity if clip else self.train.clip_identity
        return config.replace(clip_identity=identity or config.clip_identity)

    def build(self, model_class: type[Model], config: Any, saved: Path | None = None, **parts: Any) -> Model:
        """The model with its initial weights: those in the folder `saved`, or else seeded ones."""
        with seeded(self.config.seed, self.runtime.device):
            model = model_class.from_config(config, **parts)
        if saved:
            load_weights(model, read_tensors(saved / WEIGHTS_FILE), saved)
        return model
