"""`dalle2_train.train`: the `run` command as a Python function."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from diffusion_core.clip import Clip
from diffusion_core.errors import ConfigError, unknown_name
from diffusion_core.files import PathLike

from ..engine import ranks
from ..engine.runtime import make_runtime
from ..engine.seeds import seeded
from ..layout import DECODER, holds
from ..pipeline.dalle2 import DALLE2
from .folder import RunFolder
from .planning.request import Overrides, make_request
from .run import execute


def train(
    data: Any,
    out: PathLike,
    *,
    minutes: float | None = None,
    steps: int | None = None,
    preset: str | None = None,
    config: PathLike | Mapping[str, Any] | None = None,
    set: Overrides | None = None,
    seed: int | None = None,
    image_size: int | None = None,
    clip: PathLike | Clip | None = None,
    from_: PathLike | None = None,
    unet: int | Sequence[int] | None = None,
    captions: str | None = None,
    precision: str | None = None,
    compile: bool | None = None,
    device: torch.device | str | None = None,
    classes: Sequence[type] = (),
    **unknown: Any,
) -> DALLE2 | None:
    """Trains into the folder `out` as `dalle2-train run` does. The same call again resumes.

    `data` is a path or URL, a map-style data set of (image, caption), a Hugging Face data set or a
    webdataset pipeline. The keywords are the command's flags, and `from_` is `--from`. `config` may also be
    a mapping, `set` is a mapping with dotted keys or KEY=VALUE strings, and `clip` may also be an adapter.
    `classes` holds your own networks, which an option then selects by its `kind`:

        train(data, out="run", classes=[DiT], set={"decoder.model.unets.kind": "dit"})

    Returns the trained pipeline on the training device, or None if the run has no finished decoder.
    """
    given, keywords = dict(locals()), train.__kwdefaults__ or {}
    if unknown:
        raise ConfigError(f"train got an {unknown_name('option', min(unknown), keywords)}")
    if not (isinstance(classes, Sequence) and all(isinstance(each, type) for each in classes)):
        raise ConfigError("classes should be a list of the classes themselves, as in classes=[MyNetwork].")
    request = make_request("run", data, **{name: given[name] for name in keywords})
    folder, device = RunFolder(out), make_runtime(device=device).device
    folder.check_usable()
    # A user's data set or network may draw random numbers. The caller's generators must not move.
    with seeded(0, device):
        execute(request, request.open_data(folder), folder)
        if not ranks.on_main(lambda: holds(folder.path, DECODER)):
            return None
        return DALLE2.from_pretrained(folder.path, clip=request.clip, classes=classes).to(device)
