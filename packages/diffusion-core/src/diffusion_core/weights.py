"""Files of weights: writing them with checksums, and reading them in little more memory than they fill."""

import errno
import json
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .errors import CheckpointError
from .hub import HALF_FILES, Origin

_CHECKSUMS = "crc32"  # The one key of a file's metadata; several would be written in a random order.
_BATCH_BYTES = 2**27
_BATCH_SHARE = 0.08
_ORIGINS = "_pretrained_origins"
# diffusers renames these as it loads the attention layers of its oldest files.
_OLD_NAMES = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}


def checksum(tensor: Tensor) -> int:
    dense = tensor.detach().cpu().contiguous()
    return zlib.crc32(dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data)


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    """Without `metadata` of the caller's own, the file holds each tensor's checksum."""
    # safetensors takes neither channels-last nor shared storage.
    dense, storages = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage()
        whole = storage.nbytes() == tensor.nbytes and storage.data_ptr() not in storages
        dense[name] = tensor if whole else tensor.clone()  # Copying all would double the memory.
        storages.add(dense[name].untyped_storage().data_ptr())
    if metadata is None:
        metadata = {_CHECKSUMS: json.dumps({name: checksum(dense[name]) for name in sorted(dense)})}
    try:
        save_file(dense, path, metadata)
    except SafetensorError as error:  # A full disk, say. Only the message holds the system's error number.
        found = re.search(r"(?:os error|code:) (\d+)", str(error))
        number = int(found[1]) if found else errno.EIO
        raise OSError(number, os.strerror(number), str(path)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # It may leave the file readable by its owner alone.


def read_tensors(path: Path) -> dict[str, Tensor]:
    """All of a file's tensors, mapped and not copied. Their checksums hold, if the file has any."""
    weights = Weights([path])
    return weights.read(weights.shapes)


class Weights:
    """The tensors in one file or in shards: safetensors, or `.bin` files that hold nothing but tensors."""

    def __init__(self, files: Iterable[Path]) -> None:
        self.shapes: dict[str, torch.Size] = {}
        self._files: dict[str, Path] = {}
        self._checksums: dict[str, int] = {}
        for file in files:
            with _reading(file):
                if file.suffix == ".bin":
                    shapes = {name: tensor.shape for name, tensor in _unpickle(file).items()}
                else:
                    with safe_open(file, "pt") as opened:
                        names = opened.keys()
                        shapes = {name: torch.Size(opened.get_slice(name).get_shape()) for name in names}
                        self._checksums |= json.loads((opened.metadata() or {}).get(_CHECKSUMS, "{}"))
            self.shapes |= shapes
            self._files |= dict.fromkeys(shapes, file)

    def key_of(self, name: str) -> str | None:
        """What the files call a module's tensor, if they have it."""
        layer, dot, kind = name.rpartition(".")
        old = (
            layer.removesuffix(new) + was + dot + kind
            for new, was in _OLD_NAMES.items()
            if layer.endswith(new)
        )
        return next((key for key in (name, *old) if key in self.shapes), None)

    def read(self, keys: Collection[str]) -> dict[str, Tensor]:
        """The files are mapped anew, so their pages leave memory when the result is dropped."""
        tensors: dict[str, Tensor] = {}
        for file in dict.fromkeys(self._files[key] for key in keys):
            inside = [key for key in keys if self._files[key] == file]
            with _reading(file):
                if file.suffix == ".bin":
                    whole = _unpickle(file)
                    tensors |= {key: whole[key] for key in inside}
                else:
                    with safe_open(file, "pt") as opened:
                        tensors |= {key: opened.get_tensor(key) for key in inside}
        for key in self._checksums.keys() & tensors.keys():
            if checksum(tensors[key]) != self._checksums[key]:
                raise CheckpointError(
                    f"{self._files[key]} is damaged: it was altered, and {key} fails its checksum. "
                    "Copy it again."
                )
        return tensors

    def batches(self, keys: Mapping[str, str]) -> Iterator[dict[str, Tensor]]:
        """The tensors of `keys`, under the names that map to them. Each batch is emptied for the next."""
        sizes = {name: 4 * self.shapes[key].numel() for name, key in keys.items()}
        limit = max(_BATCH_BYTES, _BATCH_SHARE * sum(sizes.values()))
        groups: list[list[str]] = []
        room = -1.0
        for name, size in sizes.items():
            if size > room:
                groups, room = [*groups, []], limit
            groups[-1].append(name)
            room -= size
        for names in groups:
            found = self.read({keys[name] for name in names})
            batch = {name: found[keys[name]] for name in names}
            del found
            yield batch
            batch.clear()


def _unpickle(file: Path) -> dict[str, Tensor]:
    return torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))


@contextmanager
def _reading(file: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Unpickling can raise anything.
        cause = "it holds more than tensors" if "weights_only" in str(error) else f"{error!s:.200}"
        raise CheckpointError(f"{file} is missing or damaged ({cause}). Copy it again.") from error


def check_fit(stored: Mapping[str, Any], needed: Mapping[str, Any], source: object, remedy: str = "") -> None:
    """Name the first tensor that is absent from either side, or differs in shape. Shapes may stand in."""
    for name in {**needed, **stored}:
        has, needs = (
            tuple(getattr(side[name], "shape", side[name])) if name in side else "absent"
            for side in (stored, needed)
        )
        if has != needs:
            raise CheckpointError(
                f"{source} does not fit: {name} is {has} in the file and {needs} in the model. "
                + (remedy or "Use the settings that it was saved with.")
            )


def load_weights(model: nn.Module, tensors: Mapping[str, Tensor], source: object) -> None:
    """Load every tensor, or none."""
    check_fit(tensors, model.state_dict(), source)
    model.load_state_dict(tensors)


class uninitialized(TorchFunctionMode):
    """Modules built inside draw no random weights. Their parameters fill no memory until they are loaded.

    Unlike the meta device, this leaves devices, memory formats and unsaved buffers as they should be.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "").endswith(("uniform_", "normal_")):
            target = args[0] if args else kwargs.get("tensor")
            if isinstance(target, nn.Parameter):
                return target
        return func(*args, **kwargs)


def load_outside(cls: Any, origin: Origin, *, partial: bool = False, **options: Any) -> Any:
    """A model of diffusers or transformers, loaded by its own class, in fp32 and in eval mode.

    Those libraries only warn of tensors that are missing. With `partial`, the files may hold more than the
    model needs, as they do for one tower of a CLIP.
    """
    folder, files = origin.fetch_weights(), origin.weights_files()
    weights = Weights(files)
    options = {"use_safetensors": files[0].suffix != ".bin", **options}
    if files[0].name in HALF_FILES:
        options["variant"] = "fp16"
    # Asked for the files' own dtype, as transformers is by default, diffusers maps them and casts nothing.
    if hasattr(cls, "load_config"):
        dtypes = {each.dtype for each in weights.read(weights.shapes).values() if each.is_floating_point()}
        options = {"torch_dtype": dtypes.pop() if len(dtypes) == 1 else torch.float32, **options}
    try:
        with torch.random.fork_rng(devices=[]):
            module, report = cls.from_pretrained(str(folder), output_loading_info=True, **options)
    except Exception as error:  # Each library has errors of its own.
        raise CheckpointError(
            f"Cannot load {origin} as a {cls.__name__} ({error!s:.300}). Check that its files are whole."
        ) from error
    problems = {"missing_keys": "lacks", "mismatched_keys": "has another shape for"}
    for kind, verb in (problems if partial else problems | {"unexpected_keys": "has the unknown"}).items():
        if names := sorted(map(str, report.get(kind, ()))):
            raise CheckpointError(
                f"{origin} does not fit its config: it {verb} {names[0]}. Use files that belong together."
            )
    _widen(module, weights)
    mark(module, origin)
    return module.eval()


def _widen(module: nn.Module, weights: Weights) -> None:
    """Cast to fp32 in batches. All at once, the mapped files and their copy would lie in memory together."""
    narrow = (name for name, weight in module.named_parameters() if weight.dtype != torch.float32)
    for batch in weights.batches({name: key for name in narrow if (key := weights.key_of(name))}):
        for name in batch:
            module.get_parameter(name).data = batch[name].float()
    nn.Module.float(module)


def load_into(module: nn.Module, origin: Origin) -> None:
    """Fill a module with all of the origin's tensors, which must be all that it has."""
    weights, needed = Weights(origin.weights_files()), module.state_dict()
    keys = {name: weights.key_of(name) or name for name in needed}
    check_fit(weights.shapes, {keys[name]: tensor for name, tensor in needed.items()}, origin)
    for batch in weights.batches(keys):
        module.load_state_dict(batch, strict=False)
    mark(module, origin)


def mark(module: nn.Module, origin: Origin) -> None:
    """Note where a module's weights came from, so that saving it can refer there. The newest comes first."""
    vars(module)[_ORIGINS] = (origin, *(each for each in vars(module).get(_ORIGINS, ()) if each != origin))


def origins_of(model: nn.Module) -> list[tuple[str, Origin]]:
    """The path of each marked module, outermost first, with its origin."""
    return [(path, each) for path, part in model.named_modules() for each in vars(part).get(_ORIGINS, ())]
