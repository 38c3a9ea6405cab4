"""The smallest real models."""

from dalle2_clip_adapters import CLIP
from dalle2_prior import DiffusionPrior, DiffusionPriorNetwork
from dalle2_unet import Decoder, Unet


def unet():
    sizes = {"dim": 8, "image_embed_dim": 8, "cond_dim": 8, "dim_mults": (1,), "num_resnet_blocks": 1}
    return Unet(
        **sizes,
        resnet_groups=2,
        attn_heads=1,
        attn_dim_head=8,
        init_cross_embed=False,
        init_conv_kernel_size=3,
    )


def cascade(**options):
    return Decoder((unet(), unet()), image_sizes=(8, 16), timesteps=20, sample_timesteps=2, **options)


def prior(**options):
    net = DiffusionPriorNetwork(dim=32, image_embed_dim=8, depth=1, heads=2, dim_head=16, max_text_len=0)
    return DiffusionPrior(net, timesteps=20, sample_timesteps=2, condition_on_text_encodings=False, **options)


def clip():
    text = {"dim_text": 16, "text_enc_depth": 1, "text_heads": 1, "text_dim_head": 16, "text_seq_len": 8}
    return CLIP(
        **text, visual_type="conv", visual_image_size=16, dim_image=16, visual_enc_depth=1, dim_latent=8
    )
