"""The predecessor's JSON training configs, with their keys as attributes."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from typing_extensions import Self

from diffusion_core.config import Config
from diffusion_core.errors import ConfigError
from diffusion_core.files import PathLike
from diffusion_core.options import Share

from ...evaluation.config import Keywords
from ...workflow.config import read_settings
from .models import DecoderSection, PriorSection, with_nested_unets, without_nulls
from .notices import Section, replaced

T = TypeVar("T")
PerUnet: TypeAlias = T | list[T]

_FLAT_LOG = {"tracker_type": "log_type"} | {key: key for key in ("wandb_entity", "wandb_project", "verbose")}
_SAVING = ("save_all", "save_latest", "save_best")


class Splits(Section):
    _prefix = "data.splits."

    train: Annotated[float, Field(gt=0, le=1)] = 0.75
    val: Share = 0.15
    test: Share = 0.1

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if not math.isclose(total := self.train + self.val + self.test, 1, abs_tol=1e-6):
            raise ValueError(f"train, val and test add up to {total:g}, but should add up to 1")
        return self


class Crop(Config):
    """The keywords of torchvision's `RandomResizedCrop`."""

    size: PositiveInt | list[PositiveInt]
    scale: tuple[PositiveFloat, PositiveFloat] = (0.08, 1.0)
    ratio: tuple[PositiveFloat, PositiveFloat] = (3 / 4, 4 / 3)
    interpolation: int = 2
    antialias: bool | None = True


class Flip(Config):
    p: Share = 0.5


class Preprocessing(Config):
    """What the keys of `data.preprocessing` come to."""

    RandomResizedCrop: Crop | None = None
    RandomHorizontalFlip: Flip | None = None
    ToTensor: Config | None = None  # It takes no keywords.


class DecoderData(Section):
    _prefix = "data."

    webdataset_base_url: str
    img_embeddings_url: str | None = None
    text_embeddings_url: str | None = None
    num_workers: NonNegativeInt = 4
    batch_size: PositiveInt = 64
    start_shard: NonNegativeInt = 0
    end_shard: NonNegativeInt = 9999999
    shard_width: PositiveInt = 6
    index_width: PositiveInt = 4
    splits: Splits = Splits()
    shuffle_train: bool = True
    resample_train: bool = False
    preprocessing: dict[str, bool | Keywords] = {"ToTensor": True}  # noqa: RUF012

    @property
    def transforms(self) -> Preprocessing:
        steps: dict[str, Any] = {}
        for name, value in self.preprocessing.items():
            if value is not False:
                steps[name] = {} if value is True else value
        return Preprocessing.model_validate(steps)

    @property
    def img_preproc(self) -> Callable[[Any], Any]:
        """`preprocessing` as a torchvision transform, for your own data loader."""
        from torchvision import transforms

        steps = [(name, getattr(self.transforms, name)) for name in self.preprocessing]
        return transforms.Compose([getattr(transforms, name)(**dict(step)) for name, step in steps if step])

    @model_validator(mode="before")
    @classmethod
    def _older_name(cls, section: Any) -> Any:
        if not isinstance(section, dict) or "embeddings_url" not in section:
            return section
        section = dict(section)
        if (older := section.pop("embeddings_url")) and section.get("img_embeddings_url"):
            replaced("data.embeddings_url", "data.img_embeddings_url")
        return section | {"img_embeddings_url": section.get("img_embeddings_url") or older}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.start_shard > self.end_shard:
            raise ValueError(f"start_shard is {self.start_shard}, but should be at most end_shard")
        _ = self.transforms  # Reading it checks the names and keywords.
        return self


class DecoderTraining(Section):
    _prefix = "train."

    epochs: PositiveInt = 20
    lr: PerUnet[NonNegativeFloat] = 1e-4
    wd: PerUnet[NonNegativeFloat] = 0.01
    warmup_steps: PerUnet[NonNegativeInt | None] = None
    find_unused_parameters: bool = True
    static_graph: bool = True
    max_grad_norm: PerUnet[NonNegativeFloat | None] = 0.5
    save_every_n_samples: PositiveInt = 100000
    n_sample_images: PositiveInt = 6
    cond_scale: PerUnet[float] = 1.0
    device: str = "cuda:0"
    epoch_samples: PositiveInt | None = None
    validation_samples: PositiveInt | None = None
    save_immediately: bool = False
    use_ema: bool = True
    ema_beta: float = 0.999
    ema_update_after_step: NonNegativeInt = 100
    ema_update_every: PositiveInt = 10
    amp: bool = False
    unet_training_mask: list[bool] | None = None


class DecoderEvaluation(Section):
    _prefix = "evaluate."

    n_evaluation_samples: PositiveInt = 1000
    FID: Keywords | None = None
    IS: Keywords | None = None
    KID: Keywords | None = None
    LPIPS: Keywords | None = None


class PriorData(Section):
    _prefix = "data."

    image_url: str
    meta_url: str | None = None
    splits: Splits = Splits()
    batch_size: PositiveInt = 64
    num_data_points: PositiveInt = 250_000_000
    eval_every_seconds: PositiveFloat = 3600


class PriorTraining(Section):
    _prefix = "train."

    epochs: PositiveInt = 1
    lr: NonNegativeFloat = 1.1e-4
    wd: NonNegativeFloat = 6.02e-2
    max_grad_norm: NonNegativeFloat | None = 0.5
    use_ema: bool = True
    ema_beta: float = 0.99
    ema_update_after_step: NonNegativeInt = 100
    ema_update_every: PositiveInt = 10
    amp: bool = False
    warmup_steps: NonNegativeInt | None = None
    save_every_seconds: PositiveFloat = 3600
    eval_timesteps: list[PositiveInt] = [64]  # noqa: RUF012
    best_validation_loss: float = 1e9
    current_epoch: NonNegativeInt = 0
    num_samples_seen: NonNegativeInt = 0
    random_seed: NonNegativeInt = 0


class LogSection(Section):
    _prefix = "tracker.log."

    log_type: Literal["console", "wandb", "dummy"] = "console"
    resume: bool = False
    wandb_resume: bool = False
    auto_resume: bool = False
    verbose: bool = False
    wandb_entity: str | None = None
    wandb_project: str | None = None
    wandb_run_id: str | None = None
    wandb_run_name: str | None = None


class LoadSection(Section):
    _prefix = "tracker.load."

    load_from: Literal["local", "url", "wandb"] | None = None
    only_auto_resume: bool = False
    resume: bool = False
    file_path: str | None = None
    url: str | None = None
    wandb_file_path: str | None = None
    wandb_run_path: str | None = None

    @property
    def place_key(self) -> str | None:
        """The key that says where the file is."""
        return {"local": "file_path", "url": "url", "wandb": "wandb_file_path"}.get(self.load_from or "")

    @model_validator(mode="after")
    def _names_a_file(self) -> "LoadSection":
        if self.place_key and not getattr(self, self.place_key):
            raise ValueError(f"load_from is {self.load_from!r}, which needs {self.place_key}")
        return self


class SaveSection(Section):
    _prefix = "tracker.save."

    save_to: Literal["local", "wandb", "huggingface"] = "local"
    save_latest_to: str | None = None
    save_best_to: str | None = None
    save_meta_to: str | None = None
    save_type: Literal["checkpoint", "model"] = "checkpoint"
    save_all: bool = False
    save_latest: bool = True
    save_best: bool = True
    wandb_run_path: str | None = None
    huggingface_repo: str | None = None
    token_path: str | None = None

    @model_validator(mode="after")
    def _names_a_repository(self) -> "SaveSection":
        if self.save_to == "huggingface" and not self.huggingface_repo:
            raise ValueError("save_to is 'huggingface', which needs huggingface_repo")
        return self


class TrackerSection(Section):
    _prefix = "tracker."

    data_path: str = ".tracker_data"
    overwrite_data_path: bool = False
    log: LogSection = LogSection()
    load: LoadSection = LoadSection()
    save: tuple[SaveSection, ...] = ()


class TrainConfig(Section):
    tracker: TrackerSection = TrackerSection()

    @classmethod
    def from_json_path(cls, json_path: PathLike) -> Self:
        file = read_settings(json_path)
        own, other = ("prior", "decoder") if "prior" in cls.model_fields else ("decoder", "prior")
        if other in file and own not in file:
            raise ConfigError(f"{json_path} is for a {other}, not a {own}. Use `dalle2-train {other}`.")
        return cls.model_validate(file)

    @model_validator(mode="before")
    @classmethod
    def _latest_layout(cls, file: Any) -> Any:
        return _with_nested_tracker(with_nested_unets(file)) if isinstance(file, dict) else file


class TrainDecoderConfig(TrainConfig):
    """A config for training a decoder. `decoder.create()` builds the model."""

    decoder: DecoderSection
    data: DecoderData
    train: DecoderTraining = DecoderTraining()
    evaluate: DecoderEvaluation = DecoderEvaluation()
    seed: NonNegativeInt = 0


class TrainDiffusionPriorConfig(TrainConfig):
    """A config for training a prior. `prior.create()` builds the model."""

    prior: PriorSection
    data: PriorData
    train: PriorTraining = PriorTraining()


def _with_nested_tracker(file: dict[str, Any]) -> dict[str, Any]:
    """Older layouts have a flat tracker, `load` at the top, and what to save under `train`."""
    file, tracker, train = dict(file), file.get("tracker") or {}, file.get("train") or {}
    if not (isinstance(tracker, dict) and isinstance(train, dict)):
        return file
    tracker = without_nulls(tracker)
    if isinstance(tracker.get("save"), dict):
        tracker["save"] = [tracker["save"]]
    saving = {key: train[key] for key in _SAVING if key in train}
    flat = [f"tracker.{key}" for key in _FLAT_LOG if key in tracker]
    written = {"log": flat, "load": ["load"], "save": [f"train.{key}" for key in saving]}
    older = {
        "log": {new: tracker.pop(key) for key, new in _FLAT_LOG.items() if key in tracker},
        "load": _load_section(file.pop("load", None)),
        "save": [saving] if saving else None,
    }
    older = {name: section for name, section in older.items() if section}
    for name in sorted(older.keys() & tracker.keys()):
        for path in written[name]:
            replaced(path, f"tracker.{name}")
    tracker = older | tracker
    return file | {"tracker": tracker, "train": {key: train[key] for key in train if key not in _SAVING}}


def _load_section(old: Any) -> Any:
    if not isinstance(old, dict):
        return old
    names = {"source": "load_from", "run_path": "wandb_run_path"}
    if old.get("source") == "wandb":
        names["file_path"] = "wandb_file_path"
    return {names.get(key, key): value for key, value in old.items() if value != ""}
