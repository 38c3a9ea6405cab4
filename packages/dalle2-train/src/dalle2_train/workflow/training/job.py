"""What the stages of one command share, and how any one of them is trained."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from accelerate import Accelerator
from torch import nn

from dalle2_data import Batch, Source
from diffusion_core.errors import CheckpointError
from diffusion_core.pretrained import Pretrained

from ...engine import ranks
from ...engine.config import Budget
from ...engine.discriminator import DiscriminatorEngine
from ...engine.engine import Engine
from ...engine.loop import fit
from ...engine.trackers.tracker import Tracker
from ...engine.validation import Validate
from ...evaluation.batches import at_most
from ...layout import CLIP, VQGAN, unet_number
from ..config import RunConfig, Training
from ..folder import Progress, RunFolder
from ..planning.plan import Plan
from .budget import stage_budget, with_enough_looks
from .conditions import Conditions
from .embedding import Embedder
from .machine_errors import explained


@dataclass(frozen=True)
class Task:
    """All that sets one stage apart from the others."""

    model: Pretrained
    loss: nn.Module  # `model` or a part of it, which gives the loss when called.
    reading: Mapping[str, Any]  # Keywords of the data's readers.
    inputs_of: Callable[[Batch], Mapping[str, Any]]  # Keywords of `loss`.
    validator: Callable[..., Validate]
    save: Callable[[], None]
    discriminator_loss: nn.Module | None = None


@dataclass
class Job:
    plan: Plan
    folder: RunFolder
    train: Source
    held_out: Source
    accelerator: Accelerator
    tracker: Tracker

    def __post_init__(self) -> None:
        self.config: RunConfig = self.plan.config
        self.finished = dict(self.plan.finished)

    def say(self, message: str) -> None:
        self.accelerator.print(message, flush=True)

    @cached_property
    def conditions(self) -> Conditions:
        """The first stage that asks has the data embedded."""
        data = self.config.data
        if self.config.clip is None:
            return Conditions()
        embedder = Embedder.load(self.folder.clip, self.accelerator)
        if data.embeddings != "once":
            return Conditions(embedder, on_the_fly=data.embeddings == "on_the_fly")
        embedder.write(self.train, self.folder.embeddings, data.workers, self.config.tracker.console)
        return Conditions(embedder, self.folder.embeddings)

    def budget(self, stage: str) -> Budget:
        spent = {name: done["seconds"] for name, done in self.finished.items()}
        samples = self.train.count / self.accelerator.num_processes
        return stage_budget(self.config, self.plan.stages, stage, spent, samples)

    def needs(self, stage: str) -> bool:
        """Whether `stage` has training left to do. If not, says why."""
        if _is_built_on(stage, self.plan.begun):
            self.say(f"{stage}: stays as it is, because later stages are built on it.")
            return False
        done = self.finished.get(stage)
        if done is None:
            return True
        if self.budget(stage).spent(done["steps"], done["seconds"]) >= 1:
            self.say(f"{stage}: finished earlier, at step {done['steps']:,}.")
            return False
        if not ranks.on_main(lambda: self.folder.has_checkpoint(stage)):
            raise CheckpointError(
                f"{stage} cannot be extended, because {self.folder.checkpoints / stage} holds no checkpoint. "
                f"Restore it, or fine-tune with --from {self.folder.path} and a new --out."
            )
        return True

    def carry_out(self, stage: str, task: Task) -> None:
        """Train the task's model, give it the averaged weights, and save it."""
        engine = self._engine(stage, Engine, task.loss)
        with explained(stage, *_chunk_option(stage, self.config.stages[stage])):
            progress = self._fit(stage, task, engine)
        engine.module.load_state_dict(engine.averaged.state_dict())
        engine.module.zero_grad()
        ranks.on_main(task.save)
        ranks.on_main(lambda: self.folder.finish(stage, progress))
        self.finished[stage] = progress
        self.see_models()

    def see_models(self) -> None:
        """Waits until every process can open the models that the main one has saved."""
        files = self.folder.model_files() if self.accelerator.is_main_process else []
        ranks.see_files(self.folder.path, files)

    def _engine(self, stage: str, kind: type[Engine], loss: nn.Module) -> Engine:
        return kind(loss, self.config.stages[stage], self.accelerator, compile=self.config.compile)

    def _fit(self, stage: str, task: Task, engine: Engine) -> Progress:
        config, budget, done = self.config, self.budget(stage), self.finished.get(stage)
        reading = {
            "rank": self.accelerator.process_index,
            "world_size": self.accelerator.num_processes,
            "workers": config.data.workers,
            **task.reading,
        }
        augmentation = config.data.augmentation if reading.get("image_size") else None
        batch_size = config.stages[stage].batch_size
        partners = {}
        if task.discriminator_loss is not None:
            partners["discriminator"] = self._engine(stage, DiscriminatorEngine, task.discriminator_loss)
        result = fit(
            engine,
            self.train.stream(batch_size, seed=config.seed, augmentation=augmentation, **reading),
            task.inputs_of,
            budget=budget,
            name=stage,
            folder=self.folder.checkpoints / stage,
            seed=config.seed,
            tracker=self.tracker,
            validate=task.validator(engine, self._held_out(reading), task.inputs_of, config.evaluation),
            checkpoints=with_enough_looks(config.checkpoints, budget),
            partners=partners,
            clip_identity=getattr(task.model.config, "clip_identity", None),
            must_match={"data": self.train.fingerprint},
            metadata={"config": task.model.config.model_dump(mode="json")},  # For `export`.
            extends=(done["steps"], done["seconds"]) if done else None,
        )
        return Progress(steps=result.steps, seconds=result.seconds)

    def _held_out(self, reading: Mapping[str, Any]) -> Callable[[], Iterator[Batch]]:
        """Without held-out data, validation falls back on the training data."""
        evaluation = self.config.evaluation
        source = at_most(self.held_out if self.held_out.count else self.train, evaluation.validation_samples)
        return lambda: source.scan(evaluation.batch_size, **reading)


def _is_built_on(stage: str, begun: set[str]) -> bool:
    """What later stages were built on must not move under them."""
    if stage == CLIP:
        return bool(begun - {CLIP, VQGAN})
    return stage == VQGAN and any(map(unet_number, begun))


def _chunk_option(stage: str, training: Training) -> tuple[str, int]:
    """The option that says how many samples a step takes at once, and that number."""
    number = unet_number(stage)
    section = f"decoder.train.{number - 1}" if number else f"{stage}.train"
    size = training.batch_size
    return f"{section}.max_batch_size", min(training.max_batch_size or size, size)
