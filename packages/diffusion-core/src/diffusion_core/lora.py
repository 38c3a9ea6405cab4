"""Low-rank adapters (LoRA; Hu et al., 2021), which peft adds to a backbone.

Their alpha is their rank, so a layer's weight changes by the product of its two matrices.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .errors import CheckpointError, InputError, import_extra
from .weights import check_fit

DOWN, UP = ".lora_A.weight", ".lora_B.weight"
_RANK = "_lora_rank"
_NARROWEST = 8  # The layers that read and write pixels have too few channels for a low rank to mean much.
_ATTENTION = re.compile(r"\.(to_q|to_k|to_v|to_out\.0|add_k_proj|add_v_proj)$")


def add_lora(model: nn.Module, rank: int) -> None:
    """Give each backbone of a prior, a decoder or one of its stages adapters, and freeze the rest, in place.

    A backbone names in `new_modules` those of its children that have no pretrained weights; they train whole.
    Those in its `frozen_modules` never train, and so get no adapters.
    """
    if not isinstance(rank, int) or isinstance(rank, bool) or rank < 1:
        raise InputError(f"rank is {rank!r}, but should be a whole number from 1, such as 8.")
    found = networks(model)
    if not found:
        raise InputError(
            f"model is a {type(model).__name__}, but should be a prior, a decoder or a backbone."
        )
    frozen = {inner for part in _frozen_parts(model) for inner in part.modules()}
    for network in (each for each in found.values() if each not in frozen):
        if (has := vars(network).get(_RANK)) is None:
            _inject(network, rank, _targets(network, rank))
        elif has != rank:
            raise InputError(f"The model has adapters of rank {has} already, not {rank}. Keep that rank.")
    _freeze(model)


def networks(model: nn.Module) -> dict[str, nn.Module]:
    """What takes adapters, by path: each backbone, or else the outside `module`s that it wraps."""
    found: dict[str, nn.Module] = {}
    for path, backbone in _backbones(model):
        inside = backbone.named_modules(prefix=path)
        wrapped = {name: part for name, part in inside if name.rpartition(".")[2] == "module"}
        found |= wrapped or {path: backbone}
    return found


def ranks_of(model: nn.Module) -> dict[str, int]:
    """The rank of each network to which `add_lora` gave adapters, by its path."""
    return {path: vars(part)[_RANK] for path, part in model.named_modules() if _RANK in vars(part)}


def has_lora(model: nn.Module) -> bool:
    return bool(ranks_of(model))


def plain_name(name: str) -> str:
    """A tensor's name in files: as if its layer had no wrapper, and with no adapter's name."""
    return re.sub(r"\.base_layer(?=\.)|(?<=\.lora_[AB])\.default(?=\.)", "", name)


def is_adapter(name: str) -> bool:
    return name.endswith((DOWN, UP))


def adapters_of(model: nn.Module) -> dict[str, Tensor]:
    """The live matrices of the adapters, by their names in files."""
    tensors = {plain_name(name): tensor for name, tensor in model.state_dict().items()}
    return {name: tensor for name, tensor in tensors.items() if is_adapter(name)}


def load_adapters(
    model: nn.Module, ranks: Mapping[str, int], tensors: Mapping[str, Tensor], source: object
) -> None:
    """Give the networks at the paths in `ranks` the stored adapters, as layers that can train on."""
    for path, rank in ranks.items():
        prefix, network = f"{path}." if path else "", model.get_submodule(path)
        own = {name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix)}
        with torch.random.fork_rng(devices=[]):
            _inject(network, rank, _layers(own))
        live = adapters_of(network)
        check_fit(own, live, source)
        for name, tensor in own.items():
            live[name].copy_(tensor)
    for path, backbone in _backbones(model):
        if any(f"{each}.".startswith(f"{path}." if path else "") for each in ranks):
            _freeze(backbone)


def unfitting(model: nn.Module, tensors: Mapping[str, Tensor]) -> str | None:
    """The first adapted layer that a model without adapters lacks, or has in another shape."""
    weights = dict(model.named_parameters())
    for layer in _layers(tensors):
        down, up, weight = tensors.get(layer + DOWN), tensors.get(layer + UP), weights.get(f"{layer}.weight")
        if down is None or up is None or weight is None or (len(up), *down.shape[1:]) != weight.shape:
            return layer
    return None


@torch.no_grad()
def merge_adapters(model: nn.Module, tensors: Mapping[str, Tensor], source: object) -> None:
    """Add stored adapters to the weights of a model that has none. All must fit, or nothing changes."""
    if layer := unfitting(model, tensors):
        raise CheckpointError(
            f"{source} does not fit: its adapter for {layer} matches no layer of the model. "
            "Use the base that it was trained on."
        )
    for layer in _layers(tensors):
        weight = model.get_parameter(f"{layer}.weight")
        down, up = (tensors[layer + end].flatten(1).to(weight.device, torch.float32) for end in (DOWN, UP))
        weight.add_((up @ down).view(weight.shape))


def merge_lora(model: nn.Module) -> None:
    """Undo `add_lora`, in place, but keep what the adapters learned: they are added to the weights."""
    for path in ranks_of(model):
        network = model.get_submodule(path)
        tensors = adapters_of(network)
        for layer in _layers(tensors):
            network.set_submodule(layer, network.get_submodule(f"{layer}.base_layer"))
        del vars(network)[_RANK], vars(network)["peft_config"]
        merge_adapters(network, tensors, "The model")
    for _, backbone in _backbones(model):
        backbone.requires_grad_(True)
    for part in _frozen_parts(model):
        part.requires_grad_(False)


def _frozen_parts(model: nn.Module) -> list[nn.Module]:
    return [getattr(part, name) for part in model.modules() for name in getattr(part, "frozen_modules", ())]


def _layers(tensors: Collection[str]) -> list[str]:
    return sorted({name.removesuffix(DOWN).removesuffix(UP) for name in tensors})


def _backbones(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    if hasattr(type(module), "prepare") and hasattr(module, "config_class"):
        yield path, module
        return
    for name, child in module.named_children():
        yield from _backbones(child, f"{path}.{name}" if path else name)


def _targets(network: nn.Module, rank: int) -> list[str]:
    """The attention projections of a Unet that attends to its prompt throughout, as is the custom.

    Other networks hold most of what they know elsewhere, so all their linear layers and convolutions count.
    """
    layers: dict[str, Any] = {}
    for name, layer in network.named_modules():
        # torch's own attention reads its output layer's weight, and would never call an adapter.
        called = not isinstance(layer, nn.modules.linear.NonDynamicallyQuantizableLinear)
        plain = isinstance(layer, nn.Linear) or (isinstance(layer, nn.Conv2d) and layer.groups == 1)
        if called and plain and name.partition(".")[0] not in getattr(network, "new_modules", ()):
            layers[name] = layer
    if any(name.endswith(".add_k_proj") for name in layers):
        layers = {name: layer for name, layer in layers.items() if _ATTENTION.search(name)}
    widths = {name: min(layer.weight.shape[:2]) for name, layer in layers.items()}
    kind, widest = type(network).__name__, max(widths.values(), default=0)
    if rank > widest:
        raise InputError(f"The LoRA rank is {rank}, but no layer of this {kind} has a rank above {widest}.")
    return [name for name, width in widths.items() if width >= min(_NARROWEST, widest)]


def _inject(network: nn.Module, rank: int, layers: Collection[str]) -> None:
    if hasattr(network, "peft_config"):
        raise InputError(f"This {type(network).__name__} has peft adapters already. Merge them first.")
    peft = import_extra("peft", "diffusion-core", "lora")
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=exactly(layers))
    peft.inject_adapter_in_model(config, network)
    vars(network)[_RANK] = rank


def exactly(layers: Collection[str]) -> str:
    """peft's pattern for these layers alone. In a list, a name would also match each path that ends in it."""
    return "|".join(map(re.escape, sorted(layers)))


def _freeze(model: nn.Module) -> None:
    for name, weight in model.named_parameters():
        weight.requires_grad_(is_adapter(plain_name(name)))
    for part in model.modules():
        for name in getattr(part, "new_modules", ()):
            if isinstance(new := getattr(part, name, None), nn.Module | nn.Parameter):
                new.requires_grad_(True)
