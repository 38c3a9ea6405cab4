"""The examples of dalle2-pytorch's README, with our import lines and at tiny sizes."""

import open_clip
import pytest
import torch
from safetensors.torch import save_file

from dalle2_clip_adapters import CLIP, OpenAIClipAdapter
from dalle2_prior import DiffusionPrior, DiffusionPriorNetwork
from dalle2_train import DALLE2, DecoderTrainer, DiffusionPriorTrainer
from dalle2_unet import Decoder, Unet, VQGanVAE

# The examples pass `randn` for images, and prompts that their CLIP never met.
pytestmark = pytest.mark.filterwarnings("ignore:images? has values outside", "ignore:This model never saw")

DIM, TOKENS = 16, 12
DROPS = {"image_cond_drop_prob": 0.1, "text_cond_drop_prob": 0.5}
READS_TEXT = {"text_embed_dim": DIM, "cond_on_text_encodings": True}


def make_clip(**options):
    return CLIP(
        dim_text=DIM, dim_image=DIM, dim_latent=DIM, num_text_tokens=49408,
        text_enc_depth=1, text_seq_len=TOKENS, text_heads=2,
        visual_enc_depth=1, visual_image_size=8, visual_patch_size=4, visual_heads=2, **options,
    )  # fmt: skip


def make_unet(dim_mults=(1, 2), **options):
    return Unet(dim=8, image_embed_dim=DIM, cond_dim=8, channels=3, dim_mults=dim_mults, **options)


def make_prior(**options):
    prior_network = DiffusionPriorNetwork(dim=DIM, depth=2, dim_head=8, heads=2)
    return DiffusionPrior(net=prior_network, timesteps=4, cond_drop_prob=0.2, **options)


def mock_data(batch=4, size=8, tokens=TOKENS):
    return torch.randint(0, 49408, (batch, tokens)), torch.randn(batch, 3, size, size)


def backward(loss, trained):
    loss.backward()
    gradients = [parameter.grad for parameter in trained.parameters()]
    assert all(gradient.isfinite().all() for gradient in gradients)
    assert any(gradient.any() for gradient in gradients)


def assert_images(images, batch, size):
    assert images.shape == (batch, 3, size, size)
    assert 0 <= images.min() < images.max() <= 1


def test_clip():
    clip = make_clip(
        use_all_token_embeds=True,
        decoupled_contrastive_learning=True,
        extra_latent_projection=True,
        use_visual_ssl=True,
        visual_ssl_type="simclr",
        use_mlm=False,
        text_ssl_loss_weight=0.05,
        image_ssl_loss_weight=0.05,
    )
    text, images = mock_data()
    backward(clip(text, images, return_loss=True), clip)


def test_decoder():
    unet = make_unet()
    decoder = Decoder(unet=unet, clip=make_clip(), timesteps=100, **DROPS)
    _, images = mock_data()
    backward(decoder(images), unet)
    backward(decoder(image=images), unet)


def test_cascade():
    unets = make_unet(), make_unet((1, 2, 2))
    decoder = Decoder(clip=make_clip(), unet=unets, image_sizes=(8, 16), timesteps=1000, **DROPS)
    _, images = mock_data(size=16)
    for unet_number, unet in enumerate(unets, start=1):
        backward(decoder(images, unet_number=unet_number), unet)


def train_and_draw(clip, text, images):
    diffusion_prior = make_prior(clip=clip, sample_timesteps=2)
    backward(diffusion_prior(text, images), diffusion_prior)

    unets = make_unet(**READS_TEXT), make_unet()
    decoder = Decoder(
        unet=unets, image_sizes=(4, 8), clip=clip, timesteps=1000, sample_timesteps=(3, 2), **DROPS
    )
    for unet_number, unet in enumerate(unets, start=1):
        backward(decoder(images, text=text, unet_number=unet_number), unet)

    dalle2 = DALLE2(prior=diffusion_prior, decoder=decoder)
    assert_images(dalle2(["cute puppy chasing after a squirrel"], cond_scale=2.0), 1, 8)


def test_dalle2():
    clip, (text, images) = make_clip(), mock_data()
    backward(clip(text, images, return_loss=True), clip)
    train_and_draw(clip, text, images)


def test_dalle2_with_openais_clip(tmp_path, monkeypatch):
    architecture = {
        "embed_dim": DIM,
        "vision_cfg": {"image_size": 16, "layers": 1, "width": 16, "head_width": 8, "patch_size": 8},
        "text_cfg": {"context_length": TOKENS, "width": DIM, "heads": 2, "layers": 1},
    }
    weights = str(tmp_path / "weights.safetensors")
    save_file(open_clip.CLIP(**architecture).state_dict(), weights)
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "ViT-B-32", architecture)
    monkeypatch.setattr(open_clip.factory, "download_pretrained", lambda *_, **__: weights)
    with pytest.warns(UserWarning, match="its end is cut off"):
        train_and_draw(OpenAIClipAdapter(), *mock_data(tokens=256))


@pytest.mark.parametrize("has_clip", [True, False])
def test_preprocessed_embeddings(has_clip):
    source = {"clip": make_clip()} if has_clip else {"image_embed_dim": DIM}
    diffusion_prior = make_prior(condition_on_text_encodings=False, **source)
    clip_image_embeds, clip_text_embeds = torch.randn(2, 4, DIM)
    if has_clip:
        text, images = mock_data()
        clip_image_embeds = diffusion_prior.clip.embed_image(images).image_embed
        clip_text_embeds = diffusion_prior.clip.embed_text(text).text_embed
    backward(diffusion_prior(text_embed=clip_text_embeds, image_embed=clip_image_embeds), diffusion_prior)


def test_inpainting():
    decoder = Decoder(clip=make_clip(), unet=(make_unet((1, 1)),), image_sizes=(8,), timesteps=2, **DROPS)
    _, images = mock_data()
    backward(decoder(images, unet_number=1), decoder)
    inpaint_image, inpaint_mask = torch.randn(1, 3, 8, 8), torch.ones(1, 8, 8).bool()
    inpainted_images = decoder.sample(
        image_embed=torch.randn(1, DIM), inpaint_image=inpaint_image, inpaint_mask=inpaint_mask
    )
    assert torch.equal(inpainted_images, inpaint_image)


def test_latent_diffusion():
    pytest.importorskip("vector_quantize_pytorch")
    vae1 = VQGanVAE(dim=8, image_size=8, layers=2, layer_mults=(1, 2))
    vae2 = VQGanVAE(dim=8, image_size=16, layers=2, layer_mults=(1, 2))
    with pytest.warns(UserWarning, match="sparse_attn_window has no effect"):
        unet1 = make_unet(sparse_attn=True, sparse_attn_window=2)
    unet2 = make_unet(cond_on_image_embeds=True, cond_on_text_encodings=False)
    unet3 = make_unet(cond_on_image_embeds=True, cond_on_text_encodings=False, attend_at_middle=False)
    unets = unet1, unet2, unet3
    decoder = Decoder(
        clip=make_clip(), vae=(vae1, vae2), unet=unets, image_sizes=(8, 16, 32), timesteps=3, **DROPS
    )
    _, images = mock_data(batch=1, size=32)
    for unet_number, unet in enumerate(unets, start=1):
        with decoder.one_unet_in_gpu(unet_number):
            backward(decoder(images, unet_number=unet_number), unet)
    assert_images(decoder.sample(torch.randn(1, DIM)), 1, 32)


def train_each_unet(decoder_trainer, images, **text):
    for unet_number, unet in enumerate(decoder_trainer.decoder.unets, start=1):
        assert decoder_trainer(images, **text, unet_number=unet_number, max_batch_size=2) > 0
        assert not unet.head.conv.weight.any()
        decoder_trainer.update(unet_number)
        assert unet.head.conv.weight.any()


def test_decoder_trainer():
    unets = make_unet(**READS_TEXT), make_unet(**READS_TEXT)
    decoder = Decoder(unet=unets, image_sizes=(4, 8), clip=make_clip(), timesteps=2)
    decoder_trainer = DecoderTrainer(
        decoder, lr=3e-4, wd=1e-2, ema_beta=0.99, ema_update_after_step=1000, ema_update_every=10
    )
    text, images = mock_data()
    train_each_unet(decoder_trainer, images, text=text)
    assert_images(decoder_trainer.sample(image_embed=torch.randn(4, DIM), text=text), 4, 8)


def test_prior_trainer():
    diffusion_prior_trainer = DiffusionPriorTrainer(
        make_prior(clip=make_clip()),
        lr=3e-4,
        wd=1e-2,
        ema_beta=0.99,
        ema_update_after_step=1000,
        ema_update_every=10,
    )
    text, images = mock_data()
    assert diffusion_prior_trainer(text, images, max_batch_size=2) > 0
    diffusion_prior_trainer.update()
    image_embeds = diffusion_prior_trainer.sample(text, max_batch_size=2)
    assert image_embeds.shape == (4, DIM)
    assert image_embeds.isfinite().all()


def test_unconditional():
    unets = Unet(dim=8, dim_mults=(1, 2)), Unet(dim=8, dim_mults=(1, 2, 2))
    decoder_trainer = DecoderTrainer(Decoder(unet=unets, image_sizes=(4, 8), timesteps=2, unconditional=True))
    train_each_unet(decoder_trainer, mock_data(batch=1)[1])
    assert_images(decoder_trainer.sample(batch_size=5, max_batch_size=4), 5, 8)


def test_a_misspelt_keyword_of_any_call_suggests_the_nearest():
    pytest.importorskip("vector_quantize_pytorch")
    clip = make_clip()
    prior, decoder = make_prior(clip=clip), Decoder(make_unet(), clip=clip)
    x, t = torch.zeros(1, 3, 8, 8), torch.zeros(1)
    for call, arguments, keyword in [
        (clip, ("a", x), "return_loss"),
        (prior, (), "text_embed"),
        (prior.sample, (), "cond_scale"),
        (prior.net, (x, t), "text_embed"),
        (prior.net.forward_with_cond_scale, (x, t), "cond_scale"),
        (decoder, (x,), "unet_number"),
        (decoder.sample, (), "cond_scale"),
        (decoder.invert, (x,), "timesteps"),
        (decoder.unets[0], (x, t), "image_embed"),
        (VQGanVAE(dim=8, image_size=8, layers=1), (x,), "return_loss"),
        (DALLE2(prior=prior, decoder=decoder), ("a",), "negative_text"),
    ]:
        with pytest.raises(ValueError, match=f"Did you mean '{keyword}'"):
            call(*arguments, **{keyword[:-1]: None})
