"""The adapter against open_clip itself, on small models made here. Nothing is downloaded."""

import json
import shutil

import open_clip
import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close
from torchvision.transforms.functional import to_pil_image, to_tensor

from dalle2_clip_adapters import OpenAIClipAdapter, OpenClipAdapter, load_clip
from diffusion_core.errors import CheckpointError, InputError

from .models import CAPTIONS, pictures

TEXT = {"context_length": 12, "width": 16, "heads": 2, "layers": 1}
VISION = {"image_size": 32, "layers": 1, "width": 16, "head_width": 8, "patch_size": 16, "patch_dropout": 0.5}
VIT = {"embed_dim": 8, "vision_cfg": VISION, "text_cfg": TEXT}
ARCHITECTURES = {
    "vit": VIT,
    "resnet": VIT
    | {"embed_dim": 24, "vision_cfg": {"image_size": 32, "layers": [1] * 4, "width": 4, "patch_size": None}},
    "coca": {
        "embed_dim": 16,
        "custom_text": True,
        "vision_cfg": VISION
        | {"attentional_pool": True, "attn_pooler_heads": 2, "attn_pooler_queries": 4, "output_tokens": True},
        "text_cfg": TEXT | {"context_length": 76, "embed_cls": True, "output_tokens": True},
        "multimodal_cfg": TEXT | {"context_length": 76},
    },
}


def write_model(folder, architecture, preprocess=None):
    folder.mkdir(exist_ok=True)
    config = {"model_cfg": architecture, "preprocess_cfg": preprocess or {}}
    (folder / "open_clip_config.json").write_text(json.dumps(config))
    model = open_clip.create_model(f"local-dir:{folder}", pretrained_text=False).eval()
    for weight in model.parameters():  # Some start at zero, which would hide a wrong activation.
        weight.data += 0.2 * torch.randn_like(weight)
    save_file(model.state_dict(), folder / "open_clip_model.safetensors")
    return model


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vit")
    write_model(folder, VIT)
    return folder


@pytest.fixture
def small_vit_b_32(vit, monkeypatch):
    """open_clip's real names and tags, with our small architecture and weights behind them."""
    asked = []

    def download(tag, **_):
        asked.append(tag["hf_hub"])
        return str(vit / "open_clip_model.safetensors")

    for name in ("ViT-B-32", "ViT-L-14-336"):
        monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, name, VIT)
    monkeypatch.setattr(open_clip.factory, "download_pretrained", download)
    return asked


def assert_matches(adapter, model, folder, captions=CAPTIONS, images=None, atol=1e-5):
    name = f"local-dir:{folder}"
    transform = open_clip.create_model_from_pretrained(name)[1]
    photos = [to_pil_image(image) for image in (pictures(size=32) if images is None else images)]
    with torch.no_grad():
        text_embed = model.encode_text(open_clip.get_tokenizer(name)(captions), normalize=True)
        image_embed = model.encode_image(torch.stack([transform(photo) for photo in photos]), normalize=True)
    assert_close(adapter.embed_text(captions).text_embed, text_embed)
    pixels = torch.stack([to_tensor(photo) for photo in photos])
    assert_close(adapter.embed_image(pixels).image_embed, image_embed, atol=atol, rtol=0)


@pytest.mark.parametrize(("kind", "length"), [("vit", 12), ("resnet", 12), ("coca", 76)])
def test_embeddings_are_the_librarys_in_any_mode(kind, length, tmp_path):
    model = write_model(tmp_path, ARCHITECTURES[kind])
    adapter = OpenClipAdapter(tmp_path)
    assert not adapter.model.training
    assert_matches(adapter.train(), model, tmp_path)
    sizes = adapter.dim_latent, adapter.image_size, adapter.image_channels, adapter.max_text_len
    assert sizes == (ARCHITECTURES[kind]["embed_dim"], 32, 3, length)
    encodings = adapter.embed_text(CAPTIONS).text_encodings
    assert encodings.shape == (4, length, 16)
    assert torch.equal(encodings.any(-1), adapter.tokenize(CAPTIONS) != 0)
    assert adapter.embed_image(pictures()).image_encodings.shape[:2] == (4, 1 if kind == "resnet" else 4)


def test_encodings_are_the_last_norms_output(vit):
    adapter, outputs = load_clip(vit), []
    adapter.model.ln_final.register_forward_hook(lambda _, __, output: outputs.append(output))
    adapter.model.encode_text(adapter.tokenize("a cat"))
    assert_close(adapter.embed_text("a cat").text_encodings[:, :4], outputs[0][:, :4])


@pytest.mark.parametrize("mode", ["shortest", "squash"])
def test_wide_images_are_resized_as_the_library_does(mode, tmp_path):
    model = write_model(tmp_path, VIT, {"resize_mode": mode, "mean": [0.5] * 3, "std": [0.5] * 3})
    wide = torch.nn.functional.interpolate(pictures(size=6), (64, 128), mode="bilinear")
    assert_matches(OpenClipAdapter(tmp_path), model, tmp_path, images=wide, atol=0.01)


def test_ids_without_markers_are_read_to_their_end(vit):
    adapter, captions = load_clip(vit), ["a corgi on the beach", "a corgi in the snow"]
    bare = torch.tensor([open_clip.SimpleTokenizer().encode(caption) for caption in captions])
    beach, snow = embeds = adapter.embed_text(bare).text_embed
    assert_close(embeds, adapter.embed_text(captions).text_embed)
    assert (beach - snow).norm() > 0.01


def test_an_exclamation_mark_is_no_padding(vit):
    adapter = load_clip(vit)
    ids = adapter.tokenize("a!{b")[0]
    length = int(ids.argmax()) + 1
    assert 0 in ids[:length]
    assert adapter.embed_text("a!{b").text_encodings[0].any(-1).sum() == length


@pytest.mark.filterwarnings("error:A text is longer")
def test_only_a_text_that_does_not_fit_warns(vit):
    adapter = load_clip(vit)
    adapter.embed_text("dog " * 10)
    with pytest.warns(UserWarning, match="12 tokens") as caught:
        adapter.embed_text("dog " * 11), adapter.embed_text("dog " * 50)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("load", "weights", "quick_gelu"),
    [
        (OpenClipAdapter, "laion400m_e32", True),
        (OpenAIClipAdapter, "patch32_clip_224.openai", True),
        (lambda: OpenAIClipAdapter("ViT-L/14@336px"), "patch14_clip_336.openai", True),
        (lambda: load_clip("ViT-B/32"), "laion400m_e32", True),
        (lambda: load_clip("ViT-B-32/laion2b_s34b_b79k"), "laion2B-s34B-b79K", False),
    ],
)
def test_names_find_their_weights_and_activation(load, weights, quick_gelu, small_vit_b_32, vit, tmp_path):
    adapter = load()
    assert weights in small_vit_b_32[0]
    model = open_clip.create_model(f"local-dir:{vit}", force_quick_gelu=quick_gelu).eval()
    assert_matches(adapter, model, vit)
    adapter.save_pretrained(tmp_path)
    assert_matches(type(adapter).from_pretrained(tmp_path), model, vit)
    assert len(small_vit_b_32) == 1


def test_weights_may_be_a_file(small_vit_b_32, vit):
    adapter = OpenClipAdapter("ViT-B-32", vit / "open_clip_model.safetensors")
    assert adapter.identity == load_clip(f"local-dir:{vit}").identity
    assert small_vit_b_32 == []


def test_a_hub_id_is_fetched_by_open_clip(vit, monkeypatch):
    def download(repository, filename="open_clip_model.safetensors", **_):
        assert repository == "someone/clip"
        return str(vit / filename)

    monkeypatch.setattr(open_clip.factory, "download_pretrained_from_hf", download)
    assert load_clip("hf-hub:someone/clip").identity == load_clip(vit).identity


def test_a_saved_adapter_stands_alone_and_keeps_its_identity(vit, tmp_path):
    adapter = load_clip(shutil.copytree(vit, tmp_path / "source"))
    shutil.rmtree(tmp_path / "source")
    adapter.bfloat16().save_pretrained(tmp_path / "saved")
    adapter.save_pretrained(tmp_path / "saved")
    loaded = load_clip((tmp_path / "saved").rename(tmp_path / "moved"))
    assert loaded.identity == adapter.identity == load_clip(vit).identity
    assert loaded.config == adapter.config
    assert_close(loaded.bfloat16().embed_image(pictures())[0], adapter.embed_image(pictures())[0])
    write_model(tmp_path / "other", VIT)
    assert load_clip(tmp_path / "other").identity != adapter.identity


@pytest.mark.parametrize("content", [None, b"cut short"])
def test_weights_that_cannot_be_loaded_are_an_error(content, vit, tmp_path):
    shutil.copy(vit / "open_clip_config.json", tmp_path)
    if content:
        (tmp_path / "open_clip_model.safetensors").write_bytes(content)
    with pytest.raises(CheckpointError, match="Cannot load the CLIP"):
        load_clip(tmp_path)


def test_a_failed_download_is_an_error(small_vit_b_32, monkeypatch):
    monkeypatch.setattr(open_clip.factory, "download_pretrained", lambda *_, **__: "")
    with pytest.raises(CheckpointError, match="ViT-B-32 openai"):
        OpenAIClipAdapter()


@pytest.mark.parametrize(
    ("load", "message"),
    [
        (lambda _: load_clip("ViT-B-23"), "Did you mean 'ViT-B-32'"),
        (lambda _: load_clip("ViT-B-32/laoin"), "laion2b_s34b_b79k"),
        (lambda _: OpenClipAdapter("ViT-B-32", None), "pretrained is None"),
        (lambda _: OpenClipAdapter("ViT-B/23"), "Did you mean"),
        (lambda _: OpenClipAdapter("hf-hub:someone/clip", "openai"), "its own weights"),
        (lambda folder: load_clip(folder), "holds no CLIP"),
        (lambda folder: load_clip(str(folder / "missing")), "not a folder"),
    ],
)
def test_a_wrong_name_is_explained(load, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load(tmp_path)


@pytest.mark.parametrize("tower", ["siglip", "bert"])
def test_a_model_keeps_its_own_tokenizer_context_and_normalisation(tower, tmp_path):
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    source = tmp_path / "source"
    words = Tokenizer(models.WordLevel({"?": 0, "</s>": 1, "a": 2, "red": 3, "dog": 4, "cat": 5}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="</s>", eos_token="</s>"
    ).save_pretrained(source)
    text = {"context_length": 6, "hf_tokenizer_name": "local"}
    if tower == "siglip":
        text = TEXT | text | {"vocab_size": 6, "no_causal_mask": True, "pool_type": "last", "pad_id": 1}
    else:
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
        transformers.BertConfig(vocab_size=6, pad_token_id=1, **sizes).save_pretrained(tmp_path / "bert")
        text |= {"hf_model_name": str(tmp_path / "bert"), "hf_pooler_type": "mean_pooler"}
    architecture = VIT | {"custom_text": True, "text_cfg": text}
    model = write_model(source, architecture, {"mean": [0.5] * 3, "std": [0.5] * 3})

    load_clip(source).save_pretrained(tmp_path / "saved")
    adapter = load_clip(tmp_path / "saved")
    assert adapter.tokenize("a blue dog").tolist() == [[2, 0, 4, 1, 1, 1]]
    assert adapter.embed_text("a blue dog").text_encodings[0].any(-1).tolist() == [True] * 3 + [False] * 3
    assert_matches(adapter, model, source, ["a red dog", "a cat"])
    with pytest.warns(UserWarning, match="6 tokens"):
        adapter.tokenize("dog " * 6)


def test_a_bare_name_says_which_weights_it_chose(small_vit_b_32, recwarn):
    load_clip("ViT-B-32/openai")
    assert not any("names no weights" in str(each.message) for each in recwarn)
    with pytest.warns(UserWarning, match="ViT-B/32 names no weights, so laion400m_e32 is used"):
        load_clip("ViT-B/32")


def test_our_merging_gives_the_ids_of_its_tokenizer(vit):
    texts = ["aaaa猫猫の", "<start_of_text>a", "a<end_of_text>"]
    assert torch.equal(load_clip(vit).tokenize(texts), open_clip.get_tokenizer(f"local-dir:{vit}")(texts))


def test_its_own_filter_resizes_but_an_earlier_copy_keeps_bicubic(tmp_path):
    model = write_model(tmp_path / "model", VIT, {"interpolation": "bilinear"})
    adapter, images = load_clip(tmp_path / "model"), pictures(size=8).mul(255).round().div(255)
    assert_matches(adapter, model, tmp_path / "model", images=images, atol=3e-3)
    adapter.save_pretrained(tmp_path / "saved")
    assert_close(load_clip(tmp_path / "saved").embed_image(images), adapter.embed_image(images))

    record = json.loads((tmp_path / "saved" / "config.json").read_text())
    del record["interpolation"]
    (tmp_path / "saved" / "config.json").write_text(json.dumps(record))
    earlier = load_clip(tmp_path / "saved")
    enlarged = torch.nn.functional.interpolate(images, 32, mode="bicubic", antialias=True).clamp(0, 1)
    assert earlier.identity == adapter.identity
    assert_close(earlier.embed_image(images), adapter.embed_image(enlarged))
    with pytest.raises(AssertionError):
        assert_matches(earlier, model, tmp_path / "model", images=images, atol=3e-3)
