import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from dalle2_clip_adapters import CLIP, load_clip
from dalle2_clip_adapters.trainable.config import CLIPConfig
from dalle2_clip_adapters.trainable.model import unknown_words
from diffusion_core.errors import ConfigError, InputError

from .models import CAPTIONS, SCENES, draw, pictures, tiny_clip, train

EVERYTHING = {
    "use_all_token_embeds": True,
    "decoupled_contrastive_learning": True,
    "extra_latent_projection": True,
    "use_visual_ssl": True,
    "use_mlm": True,
}
# Each keyword: a new value, and the options under which it applies.
CHANGES = {
    "dim_text": (24, {}),
    "dim_image": (24, {}),
    "dim_latent": (4, {}),
    "num_text_tokens": (1500, {}),
    "text_enc_depth": (2, {}),
    "text_seq_len": (20, {}),
    "text_heads": (1, {}),
    "text_dim_head": (4, {}),
    "visual_type": ("conv", {}),
    "visual_enc_depth": (2, {"visual_type": "conv"}),
    "visual_image_size": (24, {}),
    "visual_patch_size": (4, {}),
    "visual_heads": (1, {}),
    "visual_dim_head": (4, {}),
    "channels": (1, {}),
    **{name: (True, {}) for name in EVERYTHING},
    "visual_ssl_type": ("simclr", {"use_visual_ssl": True}),
    "text_ssl_loss_weight": (0.3, {"use_mlm": True}),
    "reconstruction_loss_weight": (1.0, {}),
    "image_ssl_loss_weight": (0.3, {"use_visual_ssl": True}),
}


def loss_of(**options):
    return tiny_clip(**options)(CAPTIONS, pictures(), return_loss=True)


@pytest.mark.parametrize("keyword", CLIPConfig.model_fields)
def test_each_keyword_changes_the_loss_and_leaves_no_weight_idle(keyword):
    value, base = CHANGES[keyword]
    clip = tiny_clip(**base, **{keyword: value})
    loss = clip(CAPTIONS, pictures(), return_loss=True)
    assert loss_of(**base) == loss_of(**base) != loss
    loss.backward()
    assert [name for name, weight in clip.named_parameters() if weight.grad is None] == []


@pytest.mark.parametrize(
    "options",
    [
        {"visual_type": "conv"},
        {},
        {"use_all_token_embeds": True},
        {"visual_type": "conv", **EVERYTHING},
        {"visual_ssl_type": "simclr", **EVERYTHING},
    ],
    ids=["conv", "vit", "filip", "conv with everything", "vit with everything"],
)
def test_the_pooled_embeddings_learn_colour_and_place(options):
    clip = train(tiny_clip(dim_image=32, **options), SCENES, steps=80 if "visual_type" in options else 150)
    captions, images = draw(SCENES * 5)
    similarity = clip.embed_image(images).image_embed @ clip.embed_text(captions[:12]).text_embed.T
    assert (similarity.argmax(1) == torch.arange(60) % 12).float().mean() > 0.9


@pytest.mark.parametrize(
    "options", [{"visual_type": "conv"}, EVERYTHING, {"use_visual_ssl": True, "visual_ssl_type": "simclr"}]
)
def test_the_loss_of_token_ids_compiles_into_one_graph(options):
    clip = tiny_clip(**options, text_seq_len=7)  # The longest caption fills it, so both mask the same words.
    ids = F.pad(clip.tokenize(CAPTIONS), (0, 3))
    torch.compiler.reset()
    losses = []
    for model in clip, torch.compile(clip, fullgraph=True, backend="eager"):
        torch.manual_seed(0)
        losses.append(model(ids, pictures(), return_loss=True))
    assert_close(*losses)


@pytest.fixture(scope="module")
def trained():
    """Has never seen red at the top left."""
    return train(tiny_clip(visual_type="conv", dim_image=32), SCENES[1:], steps=80)


def test_a_new_combination_of_known_words_finds_its_image(trained):
    captions, images = draw(SCENES)
    similarity = trained.embed_image(images).image_embed @ trained.embed_text(captions[0]).text_embed[0]
    assert similarity.argmax() == 0


def test_words_never_trained_do_not_disturb_a_prompt(trained):
    plain, adorned = "red square at the top right", "one good red square at the top right!"
    for got, wanted in zip(trained.embed_text(adorned), trained.embed_text(plain), strict=True):
        assert_close(got, wanted)


def test_words_never_trained_are_named(trained):
    prompts = ["One good red square at the top right!", "one blue zebra"]
    assert unknown_words(trained, prompts) == ["one", "good", "zebra"]
    assert unknown_words(trained, "red square") == unknown_words(tiny_clip(), "red square") == []


def test_embeddings_have_unit_length_and_padding_is_zero():
    clip = tiny_clip()
    text_embed, encodings = clip.embed_text(CAPTIONS)
    image_embed, patches = clip.embed_image(pictures())
    assert_close(torch.cat([text_embed, image_embed]).norm(dim=1), torch.ones(8))
    assert (text_embed.shape, encodings.shape, patches.shape) == ((4, 8), (4, 12, 16), (4, 4, 16))
    assert torch.equal(encodings.any(-1), clip.tokenize(CAPTIONS) != 0)


def test_the_last_word_counts():
    beach, snow = tiny_clip().embed_text(["a corgi on the beach", "a corgi on the snow"]).text_embed
    assert (beach - snow).norm() > 0.05


def test_token_zero_inside_a_text_is_no_padding():
    encodings = tiny_clip().embed_text(torch.tensor([[1998, 5, 0, 7, 1999, 0]])).text_encodings
    assert encodings[0].any(-1).tolist() == [True] * 5 + [False] * 7


def test_strings_and_ids_agree_with_or_without_markers():
    clip, captions = tiny_clip(), CAPTIONS + CAPTIONS[:2]
    ids = clip.tokenize(captions)
    bare = ids[:, 1:] * (ids[:, 1:] != 1999)
    for text in (ids, bare, bare.int(), F.pad(ids, (0, 50))):
        assert_close(tuple(clip.embed_text(text)), tuple(clip.embed_text(captions)))
        assert_close(clip(text, pictures(6), return_loss=True), clip(captions, pictures(6), return_loss=True))


def test_repeated_captions_and_padding_are_not_encoded():
    clip, shapes = tiny_clip(), []
    clip.text_encoder.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    clip(["red", "a dog"] * 4, pictures(8), return_loss=True)
    assert shapes == [(2, 4)]


@pytest.mark.parametrize("visual_type", ["vit", "conv"])
def test_an_embedding_depends_on_neither_batch_nor_mode(visual_type):
    clip = tiny_clip(visual_type=visual_type).train()
    assert_close(clip.embed_image(pictures()[:1])[0], clip.embed_image(pictures())[0][:1])
    assert_close(clip.embed_text(CAPTIONS[3])[1], clip.embed_text(CAPTIONS)[1][3:])
    assert all(module.training for module in clip.modules())


def test_without_return_loss_each_pair_gets_its_scaled_cosine():
    clip = tiny_clip().eval()
    cosines = (clip.embed_text(CAPTIONS)[0] * clip.embed_image(pictures())[0]).sum(1)
    assert_close(clip(CAPTIONS, pictures()), cosines / 0.07)
    assert_close(clip(text=CAPTIONS, image=pictures()), cosines / 0.07)


@pytest.mark.parametrize("size", [1, 4, 8, 9, 28, 32, 100, 256])
def test_the_conv_encoder_ends_in_a_small_grid_at_any_size(size):
    clip = tiny_clip(visual_type="conv", visual_image_size=size)
    cells = clip.embed_image(pictures(1)).image_encodings.shape[1]
    assert (9 if size > 4 else 1) <= cells <= 16


def test_grey_and_transparent_images_are_read_as_people_see_them():
    clip, grey = tiny_clip(), pictures(channels=1)
    assert_close(clip.embed_image(grey)[0], clip.embed_image(grey.repeat(1, 3, 1, 1))[0])
    rgba = torch.cat([pictures(), (grey > 0.5).float()], dim=1)
    assert_close(clip.embed_image(rgba)[0], clip.embed_image(torch.where(grey > 0.5, pictures(), 1))[0])
    for channels in (1, 4):
        other = tiny_clip(channels=channels)
        assert_close(other.embed_image(grey.repeat(1, 3, 1, 1))[0], other.embed_image(grey)[0])


def test_other_sizes_are_cropped_and_antialiased():
    clip = tiny_clip()
    assert_close(clip.embed_image(F.pad(pictures(), (5, 5)))[0], clip.embed_image(pictures())[0])
    stripes = (torch.arange(256) % 2).float().expand(1, 3, 256, 256)
    grey = torch.full((1, 3, 16, 16), 0.5)
    assert_close(clip.embed_image(stripes)[0], clip.embed_image(grey)[0], atol=0.03, rtol=0)


def test_identity_follows_training_and_survives_casts_and_saving(tmp_path):
    clip = tiny_clip(visual_type="conv")
    fresh = clip.identity
    identity = train(clip, SCENES, steps=1).identity
    assert identity != fresh
    clip.embed_image(pictures()), clip.embed_text(CAPTIONS)
    for dtype in (torch.float16, torch.bfloat16, torch.float64, torch.bfloat16):
        assert copy.deepcopy(clip.to(dtype)).identity == identity
    assert clip.embed_image(pictures())[0].dtype == clip.embed_text("a")[0].dtype == torch.bfloat16
    clip.save_pretrained(tmp_path)
    loaded = load_clip(tmp_path)
    assert loaded.identity == identity
    assert train(loaded.train(), SCENES, steps=1).identity not in (identity, fresh)


def test_a_saved_clip_embeds_alike(trained, tmp_path):
    trained.save_pretrained(tmp_path)
    loaded = load_clip(str(tmp_path))
    assert isinstance(loaded, CLIP) and not loaded.training
    assert loaded.identity == trained.identity
    assert_close(loaded.embed_text("a red dog")[0], trained.embed_text("a red dog")[0])
    assert_close(loaded.embed_image(pictures())[0], trained.embed_image(pictures())[0])


@pytest.mark.parametrize("visual_type", ["vit", "conv"])
def test_a_step_reads_no_value_from_the_device(visual_type):
    clip = tiny_clip(visual_type=visual_type, **EVERYTHING).to("meta")
    for text in (CAPTIONS, clip.tokenize(CAPTIONS).to("meta")):
        clip(text, pictures().to("meta"), return_loss=True).backward()
        assert clip.embed_text(text).text_embed.is_meta


def test_the_loss_is_fp32_and_close_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        loss = loss_of(**EVERYTHING)
    assert_close(loss, loss_of(**EVERYTHING), rtol=0.05, atol=0)


@pytest.mark.parametrize("size", [16, 24])
def test_pixels_out_of_range_warn_once(size):
    clip = tiny_clip()
    with pytest.warns(UserWarning, match="outside") as caught:
        for _ in range(2):
            clip(CAPTIONS, torch.randn(4, 3, size, size), return_loss=True)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("text", "images", "message"),
    [
        (CAPTIONS[:3], pictures(), "text has 3 items"),
        ([], pictures(), "text is"),
        (["a", None], pictures(2), "text is"),
        (torch.rand(4, 5), pictures(), "text is float32"),
        (torch.full((4, 5), 2000), pictures(), "ids from 0 to 1999"),
        (CAPTIONS, pictures()[0], "images is float32 of shape"),
        (CAPTIONS, pictures().byte(), "images is uint8"),
        (CAPTIONS, pictures(channels=2), "2 channels"),
        (CAPTIONS, None, "images is missing"),
    ],
)
def test_bad_input_is_named(text, images, message):
    with pytest.raises(InputError, match=message):
        tiny_clip()(text, images)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dim_latnet": 4}, "dim_latent"),
        ({"visual_patch_size": 5}, "multiple of visual_patch_size"),
        ({"visual_type": "conv", "visual_heads": 2}, "belongs to a ViT"),
        ({"use_mlm": True, "text_ssl_loss_weight": 1}, "less than 1"),
        ({"text_seq_len": 2}, "3 or more"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ConfigError, match=message):
        tiny_clip(**options)
