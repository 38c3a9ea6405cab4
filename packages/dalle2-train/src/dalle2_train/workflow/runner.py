"""Training a plan's stages in order. What differs between them comes from each one's `Recipe`."""

import gc
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from dalle2_data import Source
from diffusion_core.errors import CheckpointError

from ..engine import ranks
from ..engine.checkpoints.file import DamagedCheckpoint, read_record
from ..engine.checkpoints.folder import CheckpointFolder
from ..engine.config import Budget
from ..engine.errors import Diverged, remedies
from ..engine.loop import Loop, Validate, validate_module
from ..engine.trackers import Tracker
from ..evaluation.batches import at_most
from ..evaluation.validation import HeldOut
from ..stages.distill import distilling
from ..stages.replay import preserving
from ..stages.session import Session
from ..stages.spec import Recipe
from .config import RunConfig
from .folder import RunFolder, Trained
from .plan import Plan
from .repair import Repair

# However small the data, a cap on epochs leaves a stage the steps that its optimizer needs to settle.
_FEWEST_CAPPED_STEPS = 300
# A stage with a `max_share` trains on until its shortfall is this small, or a round cuts too little.
_SMALL_SHORTFALL, _LEAST_CUT = 0.05, 0.1


@dataclass
class Runner:
    plan: Plan
    session: Session
    folder: RunFolder
    held_out: Source
    tracker: Tracker

    def train_stages(self) -> None:
        for repair in self.plan.repairs:
            self._rebuild(repair)
        for stage in self.plan.stages:
            if self._has_work(stage):
                self._train(stage, self.budget(stage))
                gc.collect()  # Under DDP and FSDP, the stage's state lies in reference cycles.

    def say(self, message: str) -> None:
        self.session.runtime.print(message, flush=True)

    def budget(self, stage: str, most: bool = False) -> Budget:
        spent = {name: done["seconds"] for name, done in self.session.finished.items()}
        samples = self.session.train.count / self.session.runtime.num_processes
        return stage_budget(self.plan.config, self.plan.stages, stage, spent, samples, most)

    def see_models(self) -> None:
        """Waits until every process can open the models that the main one has saved."""
        models = self.folder.models() if self.session.runtime.is_main_process else []
        ranks.see_files(self.folder.path, [file for model in models for file in model.glob("[!.]*")])

    def _has_work(self, stage: str) -> bool:
        """Whether `stage` has training left to do. If it has none, this says why."""
        if self.plan.config.spec_of(stage).name in self.plan.frozen:
            self.say(f"{stage}: stays as it is, because later stages are built on it.")
            return False
        done = self.session.finished.get(stage)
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

    def _rebuild(self, repair: Repair) -> None:
        """A stage with no steps to take loads its checkpoint, and saves the model."""
        self.say(repair.notice(self.session.folder, self.plan.config.init_from))
        for stage in repair.stages:
            del self.session.finished[stage]
        for stage in repair.stages:
            self._train(stage, Budget(steps=0))

    def _train(self, stage: str, budget: Budget) -> None:
        """Trains the stage's model, longer if it holds the run back, and saves it with its EMA weights."""
        # A stage that is only rebuilt may be none of the command's, and then has no share.
        most, shortfall = self.budget(stage, most=True) if budget.seconds else budget, math.inf
        if most != budget:
            budget = ranks.on_main(partial(self._begun_round, stage, budget, most))
        recipe, progress = self._round(stage, budget, self.session.finished.get(stage))
        while most.seconds and most != budget and most.spent(**progress) < 0.75:
            before, shortfall = shortfall, self._shortfall(stage, recipe)
            if not _SMALL_SHORTFALL < shortfall < (1 - _LEAST_CUT) * before:
                break
            self.say(f"{stage}: trains on, because it still has {shortfall:.0%} of its task to learn.")
            del recipe
            gc.collect()
            budget = most.replace(seconds=min(2 * progress["seconds"], most.seconds))
            recipe, progress = self._round(stage, budget, progress)
        for engine in recipe.trainer.engines.values():
            engine.copy_ema_to_model()
        ranks.on_main(lambda: recipe.save(self.folder.path / self.plan.config.spec_of(stage).name))
        ranks.on_main(lambda: self.folder.finish(stage, progress))
        self.session.finished[stage] = progress
        self.see_models()

    def _begun_round(self, stage: str, first: Budget, most: Budget) -> Budget:
        """The round that the stage was stopped in. Only at its end has the learning rate decayed."""
        assert first.seconds and most.seconds
        for path in reversed(CheckpointFolder(self.folder.checkpoints / stage).paths()):
            with suppress(DamagedCheckpoint):  # Resuming deals with those.
                record = read_record(path)
                end = record.get("budget", {}).get("seconds") or 0
                is_later = first.seconds <= record.get("seconds", 0) < end
                return most.replace(seconds=min(end, most.seconds)) if is_later else first
        return first

    def _round(self, stage: str, budget: Budget, done: Trained | None) -> tuple[Recipe, Trained]:
        """`done` says where a smaller budget ended."""
        spec = self.plan.config.spec_of(stage)
        recipe, training = spec.recipe(stage, self.session), spec.stages[stage]
        if budget.steps != 0:
            recipe = distilling(preserving(recipe, stage, self.session), stage, self.session)

        def at_once() -> int:
            limit = recipe.trainer.engine.config.max_batch_size  # The loop may have set it.
            return min(limit or training.batch_size, training.batch_size)

        with explained(stage, f"{spec.option_of(stage)}.max_batch_size", at_once):
            try:
                return recipe, self._fit(stage, recipe, budget, done)
            except Diverged as error:
                lower = f"--set {spec.option_of(stage)}.lr={min(training.lr / 4, 1e-3):.1e}"
                raise Diverged(f"{error.args[0]} Its rate is {training.lr:g}; try {lower}.") from None

    def _shortfall(self, stage: str, recipe: Recipe) -> float:
        engine, validate = recipe.trainer.engine, self._validator(recipe, self.session.train)
        scores = validate_module(engine, validate, engine.ema_module)
        return ranks.largest(self.plan.config.spec_of(stage).shortfall(scores))[0]

    def _reading(self, recipe: Recipe) -> dict[str, Any]:
        runtime, workers = self.session.runtime, self.plan.config.data.workers
        place = {"rank": runtime.process_index, "world_size": runtime.num_processes, "workers": workers}
        return {**place, **recipe.reading}

    def _validator(self, recipe: Recipe, source: Source) -> Validate:
        config = self.plan.config.evaluation
        scored = at_most(source, config.validation_samples)
        batches = partial(scored.scan, config.batch_size, **self._reading(recipe))
        return partial(recipe.validate, HeldOut(recipe.trainer.engine, batches, recipe.inputs_of, config))

    def _fit(self, stage: str, recipe: Recipe, budget: Budget, done: Trained | None) -> Trained:
        config, runtime, train = self.plan.config, self.session.runtime, self.session.train
        reading: dict[str, Any] = self._reading(recipe) | {"processes": True, "device": runtime.device}
        reading |= recipe.training_reading
        augmentation = config.data.augmentation if reading.get("image_size") else None
        batch_size = config.stages[stage].batch_size
        steps, seconds = Loop(
            recipe.trainer,
            train.stream(batch_size, seed=config.seed, augmentation=augmentation, **reading),
            recipe.training_inputs,
            budget=budget,
            folder=self.folder.checkpoints / stage,
            seed=config.seed,
            tracker=self.tracker,
            # Without held-out data, validation falls back on the training data.
            validate=self._validator(recipe, self.held_out if self.held_out.count else train),
            checkpoints=config.checkpoints,
            must_match={"data": train.fingerprint},
            extends=(done["steps"], done["seconds"]) if done else None,
            memory=self.session.memory_to_train_in(),
            static=not self.session.classes,
        ).fit()
        return Trained(steps=steps, seconds=seconds)


def stage_budget(
    config: RunConfig,
    stages: Sequence[str],
    stage: str,
    spent: Mapping[str, float],
    samples: float,
    most: bool = False,
) -> Budget:
    """Under `minutes`, a stage gets its share of what the command's `stages` before it left.

    `spent` has the seconds of the finished stages; `samples` is one process's part of the training data.
    With `most`, the stage's `max_share` counts.
    """
    own = config.stages[stage]
    per_epoch = samples / own.batch_size
    steps = own.steps
    if own.epochs:
        of_epochs = math.ceil(own.epochs * per_epoch)
        steps = min(steps or of_epochs, of_epochs)
    if config.minutes is None:
        return Budget(steps=steps or config.steps)
    if own.max_epochs and not steps:
        steps = max(round(own.max_epochs * per_epoch), _FEWEST_CAPPED_STEPS)
    place = stages.index(stage)
    left = config.minutes * 60 - sum(spent.get(name, 0) for name in stages[:place])
    share = max(own.share, own.max_share or 0) if most else own.share
    share /= share + sum(config.stages[name].share for name in stages[place + 1 :])
    # The minimum gives even a stage with no time left one step, so that the run has all its models.
    return Budget(steps=steps, seconds=max(left * share, 1e-3))


def explained(
    work: str, batch_option: str, batch_size: int | Callable[[], int]
) -> AbstractContextManager[None]:
    """`batch_option` sets how many samples `work` takes at once, which is `batch_size` when it fails."""

    def remedy() -> str:
        half = (batch_size() if callable(batch_size) else batch_size) // 2
        return f"add --set {batch_option}={half}" if half else "use smaller models"

    return remedies(work, remedy, "Go on with --no-compile")
