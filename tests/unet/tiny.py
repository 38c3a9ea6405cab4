"""Small models whose every weight matters, and a stand-in CLIP."""

import torch
import torch.nn.functional as F
from torch import nn

from dalle2_unet import Decoder, Unet

EMBED, TEXT = 6, 5
SMALL = {
    "dim": 8,
    "dim_mults": (1, 2),
    "num_resnet_blocks": 1,
    "resnet_groups": 2,
    "attn_heads": 2,
    "attn_dim_head": 4,
    "image_embed_dim": EMBED,
    "init_cross_embed_kernel_sizes": (1, 3),
}
LEAN = {
    "layout": "lean",
    "patch_size": 2,
    "cross_attn": False,
    "attend_at_middle": False,
    "init_cross_embed": False,
    "init_conv_kernel_size": 3,
    "zero_init_residual": True,
    "resnet_pre_norm": True,
    "image_embed_mlp": True,
}
WITH_TEXT = {"cond_on_text_encodings": True, "text_embed_dim": TEXT, "max_text_len": 4}


def seed(number):
    return torch.Generator().manual_seed(number)


@torch.no_grad()
def awake(model):
    """Replace the zeros that a fresh model starts from, which would hide every difference."""
    generator = seed(1)
    for parameter in model.parameters():
        if not parameter.any():
            parameter.copy_(0.1 * torch.randn(parameter.shape, generator=generator))
    return model


def unet(**options):
    torch.manual_seed(0)
    return awake(Unet(**SMALL | options))


def decoder(sizes=(8,), each=LEAN, first=None, **options):
    torch.manual_seed(0)
    unets = [Unet(**SMALL | ((first or each) if i == 0 else each)) for i in range(len(sizes))]
    return awake(Decoder(unets, **{"image_sizes": sizes, "timesteps": 20, "sample_timesteps": 2} | options))


def embeds(batch=2, number=2):
    return torch.randn(batch, EMBED, generator=seed(number))


def encodings(batch=2, number=3):
    return torch.randn(batch, 3, TEXT, generator=seed(number))


def pictures(batch=2, size=(16, 16), channels=3, number=4):
    return torch.rand(batch, channels, *size, generator=seed(number))


def inputs_for(config, batch=2, size=8):
    """Every argument that a Unet of this config takes."""
    x, other = (pictures(batch, (size, size), config.channels, number) for number in (5, 6))
    times = torch.arange(batch) * 300 + 7
    optional = {
        "cond_on_image_embeds": ("image_embed", embeds(batch)),
        "cond_on_text_encodings": ("text_encodings", encodings(batch)),
        "lowres_cond": ("lowres_cond_img", other),
        "lowres_noise_cond": ("lowres_noise_level", times + 1),
        "self_cond": ("self_cond", 1 - other),
    }
    return {"x": x, "time": times} | dict(
        pair for option, pair in optional.items() if getattr(config, option)
    )


def calls_to(net):
    """Fills with (x, time, keywords) at each call of `net`."""
    calls = []
    net.register_forward_pre_hook(lambda _, args, keywords: calls.append((*args, keywords)), with_kwargs=True)
    return calls


def differ(a, b):
    return a.shape != b.shape or not torch.allclose(a, b, rtol=1e-6, atol=1e-6)


class FakeClip(nn.Module):
    dim_latent, image_size, image_channels, max_text_len = EMBED, 8, 3, 3

    def __init__(self, identity="fake"):
        super().__init__()
        self.identity = identity
        self.image = nn.Linear(3, EMBED)
        self.text = nn.Embedding(128, TEXT)

    def tokenize(self, text):
        return torch.tensor(
            [list(line.encode().ljust(3)[:3]) for line in ([text] if isinstance(text, str) else text)]
        )

    def embed_text(self, text):
        return None, self.text(text if torch.is_tensor(text) else self.tokenize(text))

    def embed_image(self, image):
        return F.normalize(self.image(image.mean((2, 3)))), None
