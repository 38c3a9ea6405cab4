import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from dalle2_unet.vqgan.config import VQGanVAEConfig
from dalle2_unet.vqgan.vae import VQGanVAE
from diffusion_core.clip import fingerprint
from diffusion_core.errors import InputError

from .models import pictures, tiny_vae, train

pytest.importorskip("vector_quantize_pytorch")

VIT = {"vae_type": "vit"}
# Each keyword: a new value, and the options under which it applies.
CHANGES = {
    "dim": (12, {}),
    "image_size": (32, {}),
    "channels": (1, {}),
    "layers": (1, {}),
    "latent_dim": (3, {}),
    "vae_type": ("vit", {}),
    "layer_mults": ((1, 1), {}),
    "num_resnet_blocks": ((0, 2), {}),
    "resnet_groups": (2, {}),
    "first_conv_kernel_size": (3, {}),
    "use_attn": ((True, False), {}),
    "attn_dim_head": (8, {}),
    "attn_heads": (1, {}),
    "attn_dropout": (0.5, {}),
    "patch_size": (8, VIT),
    "dim_head": (8, VIT),
    "heads": (1, VIT),
    "ff_mult": (2, VIT),
    "vq_codebook_size": (8, {}),
    "vq_codebook_dim": (16, {}),
    "vq_decay": (0.1, {}),
    "vq_commitment_weight": (10.0, {}),
    "vq_kmeans_init": (False, {}),
    "vq_use_cosine_sim": (False, {}),
    "l2_recon_loss": (False, {}),
    "use_vgg_and_gan": (False, {}),
    "perceptual_loss_weight": (1.0, {}),
    "gan_loss_weight": (1.0, {}),
    "use_hinge_loss": (False, {}),
    "discr_layers": (2, {}),
}


def second_loss(vae):
    vae(pictures(channels=vae.channels), return_loss=True)
    vae(pictures(channels=vae.channels, seed=2), return_loss=True)
    return vae(pictures(channels=vae.channels), return_loss=True)


@pytest.mark.parametrize(
    "keyword", [name for name in VQGanVAEConfig.model_fields if name not in ("kind", "perceptual_model")]
)
def test_each_keyword_changes_the_loss_and_leaves_no_weight_idle(keyword):
    value, base = CHANGES[keyword]
    vae = tiny_vae(**base, **{keyword: value})
    loss = second_loss(vae)
    assert loss != second_loss(tiny_vae(**base))
    loss.backward()
    assert all(weight.grad is not None for weight in vae.autoencoder.parameters())


def test_the_same_options_give_the_same_loss():
    assert second_loss(tiny_vae(encdec_layer_mults=(1, 3))) == second_loss(tiny_vae(layer_mults=(1, 3)))


@pytest.mark.parametrize(
    "options", [{"use_attn": False}, VIT | {"dim": 16, "use_vgg_and_gan": False}], ids=str
)
def test_it_learns_and_its_latents_have_unit_scale(options):
    vae = tiny_vae(vq_codebook_size=128, **options)
    train([vae.autoencoder_loss(), *([vae.discriminator_loss()] if vae.discriminator else [])], steps=120)
    vae, images = vae.copy_for_eval(), pictures(64)
    error_of_the_mean_picture = images.var(0).mean()
    assert F.mse_loss(vae(images), images) / error_of_the_mean_picture < 0.4
    std, mean = torch.std_mean(vae.encode(images), dim=(0, 2, 3))
    assert mean.abs().max() < 0.5 and 0.7 < std.min() < std.max() < 1.4


@pytest.mark.parametrize("vae_type", ["resnet", "vit"])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_shapes_at_any_size(vae_type, channels):
    vae, images = tiny_vae(vae_type=vae_type, channels=channels), pictures(2, channels, (16, 24))
    latents = vae.encode(images)
    assert latents.shape == (2, vae.encoded_dim, vae.get_encoded_fmap_size(16), 6) == (2, 8, 4, 6)
    drawn, indices, _ = vae.decode(latents * 100, return_indices_and_loss=True)
    assert drawn.shape == images.shape and 0 <= drawn.min() <= drawn.max() <= 1
    assert indices.shape == (2, 4, 6) and vae.codebook.shape == (32, 8)
    for flag in ("return_loss", "return_discr_loss"):
        loss, drawn = vae(images, return_recons=True, **{flag: True})
        assert loss.shape == () and loss.isfinite() and drawn.shape == images.shape


@pytest.mark.parametrize("training", [False, True])
def test_encoding_and_decoding_change_nothing_and_ignore_the_batch(training):
    vae = tiny_vae().train(training)
    before = fingerprint(vae)
    assert_close(vae(pictures())[:1], vae(pictures()[:1]))
    vae(pictures(), return_discr_loss=True)
    assert fingerprint(vae) == before


def test_the_validation_loss_sees_the_images_that_users_get():
    vae = tiny_vae()
    second_loss(vae)
    assert_close(vae.eval()(pictures()), vae(pictures(), return_loss=True, return_recons=True)[1])


def test_an_ema_of_the_floats_keeps_its_codes():
    vae = tiny_vae()
    average = copy.deepcopy(vae).eval()
    second_loss(vae)
    for name, tensor in average.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(vae.state_dict()[name])
    assert_close(average(pictures(seed=5)), vae.eval()(pictures(seed=5)))


@pytest.mark.parametrize("frozen", [False, True])
def test_saving_and_loading(frozen, tmp_path):
    vae = tiny_vae()
    second_loss(vae)
    (vae.copy_for_eval() if frozen else vae).save_pretrained(tmp_path)
    loaded = VQGanVAE.from_pretrained(tmp_path)
    assert_close(loaded(pictures()), vae(pictures()))
    assert (loaded.discriminator is None) == frozen


def test_the_copy_for_eval_is_frozen_and_apart():
    vae = tiny_vae()
    clone = vae.copy_for_eval()
    assert not clone.training and not any(weight.requires_grad for weight in clone.parameters())
    assert vae.training and all(weight.requires_grad for weight in vae.parameters())


def test_half_precision():
    vae = tiny_vae()
    with torch.autocast("cpu", torch.bfloat16):
        losses = vae(pictures(), return_loss=True), vae(pictures(), return_discr_loss=True)
    sum(losses).backward()
    assert all(weight.grad.isfinite().all() for weight in vae.parameters())
    assert vae.copy_for_eval().bfloat16()(pictures()).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tiny_vae(vq_codebok_size=4), "vq_codebook_size"),
        (lambda: tiny_vae(image_size=18), "multiple of 4"),
        (lambda: tiny_vae(layer_mults=(1,)), "one per layer"),
        (lambda: tiny_vae(patch_size=2), "belongs to vae_type='vit'"),
        (lambda: tiny_vae(first_conv_kernel_size=4), "odd"),
        (lambda: tiny_vae(use_vgg_and_gan=False, vgg=torch.nn.Identity()), "use_vgg_and_gan is off"),
        (lambda: tiny_vae().encode(pictures(channels=1)), "images is float32 of shape"),
        (lambda: tiny_vae().encode(pictures(size=(16, 18))), "multiples of 4"),
        (lambda: tiny_vae().get_encoded_fmap_size(18), "multiple of 4"),
        (lambda: tiny_vae().decode(pictures()), "latents is"),
        (lambda: tiny_vae()(pictures(), True, True), "one loss at a time"),
        (lambda: tiny_vae(use_vgg_and_gan=False).discriminator_loss(), "no discriminator"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
