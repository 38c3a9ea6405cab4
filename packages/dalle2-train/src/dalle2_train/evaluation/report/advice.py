"""What to do about a finding, for the run at hand. docs/evaluation.md says what each remedy achieved."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ...layout import CLIP, DECODER, PRIOR, VQGAN, unet_number, unet_stage

LONGER = 4
MORE_IMAGES = "Add images, and start a new run."
PRESERVE = (
    "To keep more, fine-tune into a new folder without --no-preserve, and if need be with "
    "--set tuning.ratio=3 and more --minutes."
)


@dataclass(frozen=True)
class Advice:
    steps: Mapping[str, int] = field(default_factory=dict)
    """How far the run has trained each stage. It has not trained any other."""
    shares: Mapping[str, float] = field(default_factory=dict)
    """Under `minutes`, the CLIP's and the VQGAN's shares of them."""
    diverged: Mapping[str, float] = field(default_factory=dict)
    """The peak learning rate of each stage whose training loss rose."""
    overfitting: frozenset[str] = frozenset()
    own_clip: bool = True
    """False if `--clip` brought it, so that it has not seen the collection."""
    varies: bool = False
    """Whether the run is meant to vary its images: it augments them, or fine-tunes a whole model."""

    def improve(self, stage: str, by_heart: bool = False) -> str:
        """With `by_heart` the stage is to learn its training images, and overfitting is no reason to stop."""
        if stage in self.diverged:
            return self.lower_rate(stage)
        if stage not in self.steps:
            return ""
        if stage in self.overfitting and not by_heart:
            return MORE_IMAGES
        steps, number = LONGER * self.steps[stage], unet_number(stage)
        if stage in (CLIP, VQGAN):
            more = f"--set {stage}.train.steps={steps}"
            if stage in self.shares:
                more += f" --set {stage}.train.share={LONGER * self.shares[stage]:g}, and more --minutes"
            return f"Later stages are built on it, so repeat your run command with a new --out and {more}."
        only = f" --unet {number}" if number and unet_stage(2) in self.steps else ""
        command = f"dalle2-train {DECODER if number else PRIOR} DATA --out RUN{only} --steps {steps}"
        even = ", even if its held-out loss rises" if by_heart else ""
        return f"Train it {LONGER} times as long{even}: {command}"

    def lower_rate(self, stage: str) -> str:
        number = unet_number(stage)
        option = f"{DECODER}.train.{number - 1}" if number else f"{stage}.train"
        rate = min(self.diverged.get(stage, 1) / 4, 1e-3)
        return f"Train again with a lower learning rate: --set {option}.lr={rate:.1e}"

    @property
    def collection(self) -> str:
        """Beside what the stages' findings say."""
        return "" if self.own_clip else "A new run without --clip learns a small collection far sooner."

    @property
    def new_captions(self) -> str:
        advice = "Use your captions as prompts."
        if self.own_clip:
            return (
                f"{advice} A new run with --clip google/siglip-base-patch16-224 understands other words, "
                "but is slower to learn your images."
            )
        return advice
