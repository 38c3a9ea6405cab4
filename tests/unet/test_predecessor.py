"""With the predecessor's weights, a Unet gives the predecessor's outputs."""

import pytest
import torch
from safetensors.torch import load_file

from dalle2_train.legacy.importing.keys import arithmetic_options, unet_key, unet_state
from dalle2_unet import Decoder, Unet
from diffusion_core import CheckpointError

from .tiny import EMBED, embeds, unet


class Inert:
    def __setstate__(self, state):
        pass


def load(reference, version, name):
    with torch.serialization.safe_globals([(Inert, "packaging.version.Version")]):
        saved = torch.load(reference / version / f"{name}.pth", weights_only=True)
    options = dict(saved["config"]["decoder"])
    unets = [Unet(**u, **arithmetic_options(version, u["attn_dim_head"])) for u in options.pop("unets")]
    Decoder(unets, **options)
    tensors, prefix = (saved["ema"], "{}.ema_model.") if "ema" in saved else (saved["model"], "unets.{}.")
    return [(net, under(prefix.format(i), tensors)) for i, net in enumerate(unets)]


def under(prefix, tensors):
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


@pytest.mark.parametrize("name", ["decoder", "cascade"])
@pytest.mark.parametrize("version", ["1.15.6", "1.1.0"])
def test_outputs_match(reference, version, name):
    for number, (net, tensors) in enumerate(load(reference, version, name), start=1):
        net.load_state_dict(unet_state(tensors, net.config))
        inputs = under(f"unet{number}.", load_file(reference / version / f"{name}.safetensors"))
        for drop, expected in enumerate([inputs.pop("out"), inputs.pop("out_dropped")]):
            found = net(**inputs, image_cond_drop_prob=drop, text_cond_drop_prob=drop)
            assert (found - expected).abs().max() < 1e-4 * expected.abs().max()


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("downs.1.1.block1.project.weight", "down.1.blocks.0.conv1.weight"),
        ("downs.1.2.1.cross_attn.fn.to_out.1.g", "down.1.blocks.2.cross_attention.out_norm.weight"),
        ("downs.0.4.1.bias", "down.0.leave.bias"),
        ("ups.2.1.0.block2.norm.bias", "up.2.blocks.1.norm.bias"),
        ("ups.0.2.fn.fn.to_out.0.weight", "up.0.attention.attention.to_out.weight"),
    ],
)
def test_names(theirs, ours):
    assert unet_key(theirs) == ours


def test_an_embedding_as_wide_as_a_token_is_its_own_tokens():
    net = unet(cond_on_image_embeds=True, cond_dim=EMBED)
    tensors = {name: x for name, x in net.state_dict().items() if "image.to_tokens" not in name}
    net.load_state_dict(unet_state(tensors, net.config))
    torch.testing.assert_close(
        net.conditioner.image(embeds(), torch.ones(2, dtype=torch.bool))[0],
        embeds()[:, None].expand(-1, 4, -1),
    )


def test_no_tensor_goes_unaccounted():
    net = unet()
    tensors = net.state_dict()
    assert unet_state(tensors | {"null_text_embed": torch.zeros(1)}, net.config).keys() == tensors.keys()
    for broken, message in [
        (
            tensors | {"text_to_cond.bias": torch.zeros(8)},
            r"text_to_cond.bias is \(8,\) in the file and absent",
        ),
        (tensors | {"to_out.bias": torch.zeros(6)}, r"to_out.bias is \(6,\) in the file and \(3,\)"),
        ({name: x for name, x in tensors.items() if name != "head.conv.bias"}, "head.conv.bias is absent"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            unet_state(broken, net.config)
