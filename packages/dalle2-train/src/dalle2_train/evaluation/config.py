"""What to measure, and on how many samples."""

from pydantic import JsonValue, NonNegativeInt, PositiveInt

from diffusion_core.config import Config

Keywords = dict[str, JsonValue]


class EvaluationConfig(Config):
    """How held-out data is scored. The defaults download nothing."""

    validation_samples: PositiveInt = 256
    """The most held-out samples that each validation in training looks at, also for the metrics below."""
    samples: PositiveInt = 1000
    """The most held-out samples that the final evaluation looks at, also for the metrics below."""
    pictures: PositiveInt = 24
    """How many real images are generated again from embeddings and from captions; also the gallery's size."""
    prompts: NonNegativeInt | None = None
    """How many training captions, and held-out ones, are drawn and compared with the training images.

    By default it is four times `pictures`, and 0 leaves the comparison out.
    """
    batch_size: PositiveInt = 64
    """The most samples that pass through a model at once."""
    prior_timesteps: tuple[PositiveInt, ...] = ()
    """Numbers of sampling steps at which the prior is also scored, beside its own."""

    fid: Keywords | None = None
    """Keywords of torchmetrics' `FrechetInceptionDistance`; `{}` turns it on with its defaults."""
    kid: Keywords | None = None
    """Keywords of torchmetrics' `KernelInceptionDistance`."""
    inception_score: Keywords | None = None
    """Keywords of torchmetrics' `InceptionScore`."""
    lpips: Keywords | None = None
    """Keywords of torchmetrics' `LearnedPerceptualImagePatchSimilarity`."""
    dinov2: str | None = None
    """A DINOv2 model for the Fréchet distance: a Hub id such as `facebook/dinov2-small`, or a folder."""

    @property
    def prompt_count(self) -> int:
        return 4 * self.pictures if self.prompts is None else self.prompts

    @property
    def downloaded_metrics(self) -> list[str]:
        options = "fid", "kid", "inception_score", "lpips", "dinov2"
        return [name for name in options if getattr(self, name) is not None]
