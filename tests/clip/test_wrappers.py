"""The adapters for x-clip and coca-pytorch, against those libraries."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from dalle2_clip_adapters import CoCaAdapter, XClipAdapter, load_clip
from diffusion_core.errors import InputError

from .models import CAPTIONS, SHARED, VIT, pictures, tiny_clip

x_clip = pytest.importorskip("x_clip")
coca_pytorch = pytest.importorskip("coca_pytorch")


def tiny_x_clip(**options):
    return x_clip.CLIP(**SHARED | VIT | options)


def tiny_coca(**options):
    patches = nn.Sequential(nn.Conv2d(3, 5, 8, 8), nn.Flatten(2))
    sizes = {"dim": 16, "dim_latents": 8, "image_dim": 4, "num_img_queries": 3, "heads": 2, "dim_head": 8}
    layers = {"unimodal_depth": 1, "multimodal_depth": 1, "img_encoder": patches}
    return coca_pytorch.CoCa(num_tokens=2000, **sizes, **layers | options)


@pytest.mark.parametrize(
    "options", [{}, {"use_mlm": True}, {"text_pad_id": 1}, {"text_encode_without_mask": True}]
)
def test_x_clip_embeddings_are_the_librarys_without_patch_dropout(options):
    model = tiny_x_clip(visual_patch_dropout=0.5, **options)
    adapter = XClipAdapter(model)
    text_embed, encodings = adapter.embed_text(CAPTIONS)
    image_embed, patches = adapter.embed_image(pictures())
    assert model.training
    ids = adapter.tokenize(CAPTIONS)
    assert_close((text_embed, image_embed), model.eval()(ids, pictures(), return_latents=True))
    assert torch.equal(encodings.any(-1), ids != model.text_pad_id)
    assert patches.shape == (4, 4, 16)
    assert (adapter.dim_latent, adapter.image_size, adapter.image_channels, adapter.max_text_len) == (
        8,
        16,
        3,
        12,
    )


def test_x_clip_does_not_attend_to_padding():
    adapter = XClipAdapter(tiny_x_clip())
    before = adapter.embed_text(CAPTIONS)
    adapter.model.text_transformer.token_emb.weight.data[0].normal_()
    assert_close(tuple(adapter.embed_text(CAPTIONS)), tuple(before))


def test_x_clip_under_filip_pools_the_tokens_that_were_trained():
    model = tiny_x_clip(use_all_token_embeds=True).eval()
    adapter = XClipAdapter(model)
    ids = adapter.tokenize(CAPTIONS)
    words, patches = model(ids, pictures(), return_latents=True)
    assert_close(adapter.embed_text(ids)[0], F.normalize((words * (ids != 0)[..., None]).sum(1)))
    assert_close(adapter.embed_image(pictures())[0], F.normalize(patches.sum(1)))


def test_a_causal_x_clip_is_read_at_its_end_token():
    model = tiny_x_clip(text_causal_mask=True, text_eos_id=1999).eval()
    ids = torch.tensor([[5, 6, 1999, 0]])
    wanted = F.normalize(model.to_text_latent(model.text_transformer(ids, ids != 0)[:, 2]))
    for text in (ids, ids[:, :2]):
        assert_close(XClipAdapter(model).embed_text(text)[0], wanted)


def test_an_x_clip_built_from_its_keywords_loads_by_itself(tmp_path):
    adapter = XClipAdapter.from_config(XClipAdapter.config_class(base_model_kwargs=SHARED | VIT))
    adapter.save_pretrained(tmp_path)
    loaded = load_clip(tmp_path)
    assert (loaded.identity, loaded.config) == (adapter.identity, adapter.config)


def test_our_clip_needs_no_adapter():
    clip = tiny_clip()
    assert XClipAdapter(clip) is clip


def test_coca_embeddings_are_those_of_its_contrastive_loss():
    model = tiny_coca(caption_loss_weight=0)
    adapter = CoCaAdapter(model, image_size=16, image_channels=3, max_text_len=12)
    ids, labels = adapter.tokenize(CAPTIONS), torch.arange(4)
    text_embed, encodings = adapter.embed_text(CAPTIONS)
    logits = text_embed @ adapter.embed_image(pictures())[0].T * model.temperature.exp()
    loss = (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2
    assert_close(loss, model(ids, pictures(), labels=ids, return_loss=True))
    assert text_embed.shape == (4, adapter.dim_latent)
    assert torch.equal(encodings.any(-1), ids != 0)
    assert_close(adapter.embed_text(ids[:, :8])[0], text_embed)


@pytest.mark.parametrize(
    ("adapter_class", "build", "sizes"),
    [(XClipAdapter, tiny_x_clip, {}), (CoCaAdapter, tiny_coca, {"image_size": 16, "max_text_len": 9})],
)
def test_weights_and_identity_are_saved_and_load_into_a_model(adapter_class, build, sizes, tmp_path):
    adapter = adapter_class(build(), **sizes)
    identity = adapter.identity
    adapter.half().float().save_pretrained(tmp_path)
    loaded = adapter_class.from_pretrained(tmp_path, model=build())
    assert copy.deepcopy(loaded).identity == identity != adapter_class(build(), **sizes).identity
    assert_close(loaded.embed_text(CAPTIONS)[0], adapter.embed_text(CAPTIONS)[0])
    for load in (adapter_class.from_pretrained, load_clip):
        with pytest.raises(InputError, match="model="):
            load(tmp_path)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: XClipAdapter(nn.Linear(1, 1)), "takes a x_clip.CLIP"),
        (lambda: CoCaAdapter(tiny_coca()), "image_size is required"),
        (lambda: CoCaAdapter(tiny_coca(img_encoder=None), image_size=16), "no img_encoder"),
    ],
)
def test_a_wrong_model_is_explained(build, message):
    with pytest.raises(InputError, match=message):
        build()


@pytest.mark.parametrize("shape", [(3, 10), (3, 5, 10)])
def test_an_x_clip_with_an_encoder_of_features_takes_floats(shape):
    sizes = {"dim_text": 8, "dim_image": 8, "dim_latent": 8, "visual_image_size": 8, "visual_patch_size": 4}
    own = {"text_encoder": torch.nn.Linear(10, 8), "text_encode_without_mask": True, "text_seq_len": 10}
    model = x_clip.CLIP(**sizes, **own, visual_enc_depth=1).eval()
    features = torch.randn(shape)
    expected, _ = model(features, torch.rand(3, 3, 8, 8), return_latents=True)
    assert_close(XClipAdapter(model).embed_text(features).text_embed, expected)
