"""Tiny models whose random weights make every input matter."""

import torch

from dalle2_clip_adapters import CLIP
from dalle2_prior import DiffusionPrior, DiffusionPriorNetwork
from dalle2_train.pipeline.dalle2 import DALLE2
from dalle2_unet import Decoder, Unet

WIDTH = 8


def stirred(model, amount=0.05):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(amount * torch.randn_like(parameter))
    return model


def tiny_clip():
    text = {"dim_text": 12, "text_enc_depth": 1, "text_heads": 1, "text_dim_head": 8, "text_seq_len": 8}
    image = {"dim_image": 8, "visual_enc_depth": 1, "visual_image_size": 8, "visual_patch_size": 4}
    return stirred(CLIP(dim_latent=WIDTH, visual_heads=1, visual_dim_head=8, **text, **image), 0.5)


def tiny_prior(clip, width=WIDTH):
    net = DiffusionPriorNetwork(width, 1, heads=1, dim_head=8, max_text_len=0)
    return stirred(DiffusionPrior(net, clip=clip, timesteps=20, sample_timesteps=2, cond_drop_prob=0.1), 0.3)


def tiny_decoder(clip, sizes=(8,), reads_text=False, **options):
    lean = {"layout": "lean", "num_resnet_blocks": 1, "resnet_groups": 2, "init_cross_embed": False}
    text = {"cond_on_text_encodings": True, "text_embed_dim": 12, "max_text_len": 8} if reads_text else {}
    unets = [
        Unet(
            8,
            dim_mults=(1,),
            image_embed_dim=WIDTH,
            attend_at_middle=False,
            cross_attn=reads_text,
            **lean,
            **text,
        )
        for _ in sizes
    ]
    options = {"timesteps": 40, "sample_timesteps": 4, "predict_v": True, "learned_variance": False} | options
    decoder = stirred(Decoder(unets, clip=clip, image_sizes=sizes, **options))
    stirred(unets[0].conditioner, 0.5)
    return decoder


def tiny_dalle2(defaults=None, **decoder):
    clip = tiny_clip()
    return DALLE2(prior=tiny_prior(clip), decoder=tiny_decoder(clip, **decoder), **(defaults or {}))


def seeds(*numbers):
    return [torch.Generator().manual_seed(number) for number in numbers]


def differ(a, b):
    return (a - b).abs().max() > 2e-5
