"""What the stages of one command share: the config, the data, the devices and the time."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from accelerate import Accelerator
from torch import nn

from dalle2_data import Batch, Source
from diffusion_core.errors import CheckpointError
from diffusion_core.pretrained import Pretrained

from ...engine import Budget, Engine, fit, ranks
from ...engine.loop import Validate
from ...evaluation.batches import at_most
from ...trackers.tracker import Tracker
from ..config import RunConfig, Training
from ..folder import RunFolder
from .budget import stage_budget, with_enough_looks
from .machine_errors import explained


@dataclass
class Job:
    config: RunConfig
    folder: RunFolder
    train: Source
    held_out: Source
    stages: list[str]
    accelerator: Accelerator
    tracker: Tracker

    def say(self, message: str) -> None:
        self.accelerator.print(message, flush=True)

    @property
    def layout(self) -> dict[str, Any]:
        """This process's part of the data, as keywords of the data's readers."""
        return {
            "rank": self.accelerator.process_index,
            "world_size": self.accelerator.num_processes,
            "workers": self.config.data.workers,
        }

    @property
    def finished(self) -> dict[str, dict[str, float]]:
        """As the main process sees it. Another machine's view may lag, and ranks that disagree hang."""
        return ranks.on_main(lambda: self.folder.finished)

    def see_models(self) -> None:
        """Waits until every process can open the models that the main one has saved."""
        ranks.see_files(
            self.folder.path, self.folder.model_files() if self.accelerator.is_main_process else []
        )

    def budget(self, stage: str) -> Budget:
        spent = {name: done["seconds"] for name, done in self.finished.items()}
        samples = self.train.count / self.accelerator.num_processes
        return stage_budget(self.config, self.stages, stage, spent, samples)

    def needs(self, stage: str) -> bool:
        """Whether this command has training left to do for `stage`."""
        if stage not in self.stages:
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

    def engine(self, stage: str, module: nn.Module, **changes: Any) -> Engine:
        own = self.config.stages[stage]
        own = own.replace(compile=own.compile or self.config.compile, **changes)
        return Engine(module, own, self.accelerator, precision=own.precision)

    def held_out_batches(self, **reading: Any) -> Callable[[], Iterator[Batch]]:
        """Without held-out data, validation falls back on the training data."""
        evaluation = self.config.evaluation
        source = at_most(self.held_out if self.held_out.count else self.train, evaluation.validation_samples)
        return lambda: source.scan(evaluation.batch_size, **self.layout, **reading)

    def fit(
        self,
        stage: str,
        model: Pretrained,
        engine: Engine,
        inputs_of: Callable[[Batch], Mapping[str, Any]],
        reading: Mapping[str, Any],
        validate: Validate | None,
        save: Callable[[], None],
        partners: Mapping[str, Engine] | None = None,
    ) -> None:
        """Train `engine`'s module, which is `model` or a part of it; give it the averaged weights; `save`."""
        config, budget, done = self.config, self.budget(stage), self.finished.get(stage)
        augmentation = config.data.augmentation if reading.get("image_size") else None
        stream = self.train.stream(
            config.stages[stage].batch_size,
            seed=config.seed,
            augmentation=augmentation,
            **self.layout,
            **reading,
        )
        metadata = {"model": type(model).__name__, "config": model.config.model_dump(mode="json")}
        if stage.startswith("unet"):
            metadata["unet_number"] = int(stage.removeprefix("unet"))
        with explained(stage, *_chunk_option(stage, config.stages[stage])):
            result = fit(
                engine,
                stream,
                inputs_of,
                budget=budget,
                name=stage,
                folder=self.folder.checkpoints / stage,
                seed=config.seed,
                tracker=self.tracker,
                validate=validate,
                checkpoints=with_enough_looks(config.checkpoints, budget),
                partners=partners,
                clip_identity=getattr(model.config, "clip_identity", None),
                must_match={"data": self.train.fingerprint},
                metadata=metadata,
                extends=(int(done["steps"]), done["seconds"]) if done else None,
            )
        engine.module.load_state_dict(engine.averaged.state_dict())
        engine.module.zero_grad()
        ranks.on_main(save)
        ranks.on_main(lambda: self.folder.finish(stage, result.steps, result.seconds))
        self.see_models()


def _chunk_option(stage: str, training: Training) -> tuple[str, int]:
    """The option that says how many samples a step takes at once, and that number."""
    number = stage.removeprefix("unet")
    section = f"decoder.train.{int(number) - 1}" if number.isdecimal() else f"{stage}.train"
    size = training.batch_size
    return f"{section}.max_batch_size", min(training.max_batch_size or size, size)
