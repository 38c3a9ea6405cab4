"""The keys of the predecessor's configs that cannot take effect, each with the reason."""

from collections.abc import Iterator
from typing import Any

from diffusion_core.config import Config

_RESUMES = "the same command again always resumes, and goes on in the same W&B run"
_KEEPS_BOTH = "the latest and the best checkpoint are always kept"
_REMEMBERS = "a run's folder remembers how far it is"
_ALL_USED = "every parameter gets a gradient here, which needs no option"
_OWN_RESIZING = "pictures are cut straight to each Unet's size, with antialiasing"
_ANY = object()

# A key's path: the value that describes what we do anyway, and what that is.
_REASONS: dict[str, tuple[Any, str]] = {
    "data.shuffle_train": (True, "training always reads in a new seeded order each epoch"),
    "data.resample_train": (False, "each sample is read once per epoch, and the epochs follow without a gap"),
    "data.preprocessing.ToTensor": (True, "pictures always become tensors"),
    "data.preprocessing.RandomResizedCrop.size": (_ANY, _OWN_RESIZING),
    "data.preprocessing.RandomResizedCrop.interpolation": (_ANY, _OWN_RESIZING),
    "data.preprocessing.RandomResizedCrop.antialias": (True, _OWN_RESIZING),
    "train.find_unused_parameters": (_ANY, _ALL_USED),
    "train.static_graph": (_ANY, _ALL_USED),
    "train.save_immediately": (False, "to try saving, run with --steps 1; Ctrl-C saves too"),
    "train.best_validation_loss": (1e9, _REMEMBERS),
    "train.current_epoch": (0, _REMEMBERS),
    "train.num_samples_seen": (0, _REMEMBERS),
    "tracker.overwrite_data_path": (
        False,
        "nothing is ever wiped; to start anew, delete the folder yourself",
    ),
    "tracker.log.resume": (True, _RESUMES),
    "tracker.log.wandb_resume": (True, _RESUMES),
    "tracker.log.auto_resume": (True, _RESUMES),
    "tracker.log.verbose": (True, "progress always shows, unless log_type is dummy"),
    "tracker.load.resume": (
        _ANY,
        "our checkpoints always resume, and dalle2-pytorch's give only their weights",
    ),
    "tracker.save.save_latest": (True, _KEEPS_BOTH),
    "tracker.save.save_best": (True, _KEEPS_BOTH),
    "tracker.save.save_meta_to": (None, "the config and the metrics are in the run's folder"),
    "tracker.save.save_type": (
        "checkpoint",
        "checkpoints are whole; `dalle2-train export` writes the model alone",
    ),
    "tracker.save.token_path": (None, "set HF_TOKEN_PATH to that file, or run `hf auth login`"),
}


def no_effect(path: str, reason: str) -> str:
    return f"{path} has no effect: {reason}."


def keys_without_effect(config: Config) -> Iterator[str]:
    for path, value in _leaves(config.model_dump(exclude_unset=True)):
        agreed, reason = _REASONS.get(path, (value, ""))
        if value != agreed:
            yield no_effect(path, reason)


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _leaves(inner, f"{path}.{key}" if path else key)
    elif isinstance(value, tuple):
        for inner in value:
            yield from _leaves(inner, path)
    else:
        yield path, value
