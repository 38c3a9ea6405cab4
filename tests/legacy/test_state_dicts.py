"""Scripts that save and load `state_dict()` themselves."""

import warnings

import pytest
import torch
import x_clip

from dalle2_clip_adapters import CLIP
from dalle2_train import DALLE2
from dalle2_train.legacy.configs.models import DecoderSection, PriorSection
from diffusion_core import CheckpointError

from .checkpoints import X_CLIP, config, weights

SECTIONS = {"prior": PriorSection, "decoder": DecoderSection}


def build(kind, clip=None):
    model = SECTIONS[kind](**config(kind)[kind]).create()
    model.attach_clip(clip)
    return model


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(("kind", "prefix"), [("prior", "net."), ("decoder", "unets.0.")])
def test_the_predecessors_weights_point_to_the_importer(kind, prefix, strict):
    model, state = build(kind), weights(kind)
    network = model.net if kind == "prior" else model.unets[0]
    inner = {name.removeprefix(prefix): x for name, x in state.items() if name.startswith(prefix)}
    outer = {f"model.{name}": x for name, x in state.items()}
    for module, given in (model, state), (network, inner), (torch.nn.ModuleDict({"model": model}), outer):
        with pytest.raises(CheckpointError, match="import_checkpoint"):
            module.load_state_dict(given, strict=strict)


def test_the_weights_of_its_clip_point_to_the_adapter():
    with pytest.raises(RuntimeError, match="XClipAdapter"):
        CLIP(**X_CLIP).load_state_dict(x_clip.CLIP(**X_CLIP).state_dict(), strict=False)


@pytest.mark.parametrize("kind", ["prior", "decoder", "both"])
def test_a_state_dict_never_loses_its_clip_in_silence(kind, tmp_path):
    def model(clip):
        if kind == "both":
            return DALLE2(prior=build("prior", clip), decoder=build("decoder", clip))
        return build(kind, clip)

    own, other = CLIP(**X_CLIP), CLIP(**X_CLIP)
    torch.save(model(own).state_dict(), tmp_path / "state.pth")
    state, loading = torch.load(tmp_path / "state.pth"), model(other)
    with pytest.warns(UserWarning, match="another CLIP"):
        loading.load_state_dict(state)
    other.load_state_dict(own.state_dict())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        loading.load_state_dict(state)
        model(own).load_state_dict(state)
