"""The adapter against transformers itself: a small CLIP made here, and SigLIP's published weights."""

import json
import shutil
from string import ascii_lowercase

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from torchvision.transforms.functional import to_pil_image, to_tensor

from dalle2_clip_adapters import TransformersClipAdapter, load_clip
from dalle2_data import write_shapes
from dalle2_train import DALLE2, train
from diffusion_core.errors import CheckpointError, InputError

from ..run.commands import succeed

SIGLIP = "google/siglip-base-patch16-224"
TEXTS = ["a red dot", "sky"]
TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(scope="module", params=["end token", "old configs' 2"])
def small(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clip")
    tokens = [
        *ascii_lowercase,
        *(f"{each}</w>" for each in ascii_lowercase),
        "<|startoftext|>",
        "<|endoftext|>",
    ]
    (folder / "vocab.json").write_text(json.dumps({token: number for number, token in enumerate(tokens)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    end = len(tokens) - 1 if request.param == "end token" else 2
    text = TOWER | {"vocab_size": len(tokens), "max_position_embeddings": 12, "eos_token_id": end}
    vision = TOWER | {"image_size": 32, "patch_size": 16}
    config = transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=8)
    model = transformers.CLIPModel(config)
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    transformers.CLIPImageProcessor(size=32, crop_size=32).save_pretrained(folder)
    return folder


def assert_equal_to_transformers(name, atol):
    """On a wide image, so that cropping or squashing counts too."""
    image = to_pil_image(F.interpolate(torch.rand(1, 3, 3, 5), (240, 480), mode="bilinear")[0])
    adapter, processor = load_clip(name), transformers.AutoProcessor.from_pretrained(name)
    padding = {"padding": "max_length", "max_length": adapter.max_text_len}
    inputs = processor(text=TEXTS, images=image, return_tensors="pt", **padding)
    with torch.no_grad():
        model = transformers.AutoModel.from_pretrained(name)
        theirs = model(input_ids=inputs["input_ids"], pixel_values=inputs["pixel_values"])
    embed, encodings = adapter.embed_text(TEXTS)
    assert_close(embed, theirs.text_embeds)
    assert_close(adapter.embed_text(adapter.tokenize(TEXTS)).text_embed, embed)
    for row, text in enumerate(TEXTS):
        length = len(processor.tokenizer(text)["input_ids"])
        assert_close(encodings[row, :length], theirs.text_model_output.last_hidden_state[row, :length])
        assert not encodings[row, length:].any()
    image_embed = adapter.embed_image(to_tensor(image)[None]).image_embed
    assert_close(image_embed, theirs.image_embeds, atol=atol, rtol=0)  # They round the resized pixels.
    fitting = image.resize((adapter.image_size,) * 2)
    expected = model(**processor(text=TEXTS, images=fitting, return_tensors="pt", **padding)).image_embeds
    assert_close(adapter.embed_image(to_tensor(fitting)[None]).image_embed, expected)
    assert adapter.dim_latent == embed.shape[1]


def test_a_clip_gives_the_embeddings_of_transformers(small):
    assert_equal_to_transformers(str(small), atol=5e-3)


def test_the_published_siglip_does_too():
    assert_equal_to_transformers(SIGLIP, atol=2e-2)


def test_a_long_text_is_cut_with_a_warning(small):
    with pytest.warns(UserWarning, match="longer than this CLIP's 12 tokens"):
        assert load_clip(small).tokenize("abcdefghijk").shape == (1, 12)


def test_a_folder_with_only_a_bin_file_loads(small, tmp_path):
    copy = shutil.copytree(small, tmp_path / "copy")
    torch.save(load_file(copy / "model.safetensors"), copy / "pytorch_model.bin")
    (copy / "model.safetensors").unlink()
    assert load_clip(copy).identity == load_clip(small).identity


def test_a_run_keeps_its_clip(small, tmp_path):
    copy = shutil.copytree(small, tmp_path / "copy")
    write_shapes(tmp_path / "data", 12, size=16)
    with pytest.warns(UserWarning, match="longer than"):
        train(tmp_path / "data", out=tmp_path / "run", preset="debug", steps=2, clip=copy)
    shutil.rmtree(copy)
    model = DALLE2.from_pretrained(tmp_path / "run")
    assert_close(model.clip.embed_text(TEXTS), load_clip(small).embed_text(TEXTS))
    assert model(TEXTS).shape == (2, 3, 16, 16)
    described = succeed("inspect", tmp_path / "run")
    assert "TransformersClipAdapter" in described and "problem" not in described


def test_an_incomplete_or_other_model_is_refused(small, tmp_path):
    copy = shutil.copytree(small, tmp_path / "copy")
    (copy / "vocab.json").unlink()
    (copy / "merges.txt").unlink()
    with pytest.raises(CheckpointError, match=r"tokenizer|Cannot load"):
        TransformersClipAdapter(copy)
    weights = load_file(small / "model.safetensors")
    del weights["text_projection.weight"]
    save_file(weights, copy / "model.safetensors", {"format": "pt"})
    with pytest.raises(CheckpointError, match=r"lacks text_projection\.weight"):
        TransformersClipAdapter(copy)
    transformers.BertConfig().save_pretrained(copy)
    with pytest.raises(InputError, match=r"of type bert\. Give a CLIP or a SigLIP"):
        load_clip(copy)


def test_its_own_filter_resizes(small, tmp_path):
    copy = shutil.copytree(small, tmp_path / "copy")
    transformers.CLIPImageProcessor(size=32, crop_size=32, resample=2).save_pretrained(copy)
    adapter, images = load_clip(copy), torch.rand(2, 3, 8, 8)
    assert_close(adapter.embed_image(images), adapter.embed_image(F.interpolate(images, 32, mode="bilinear")))


def test_loading_and_saving_are_quiet_and_leave_the_librarys_settings(small, tmp_path, capfd):
    settings = transformers.utils.logging
    before = settings.get_verbosity(), settings.is_progress_bar_enabled()
    load_clip(small).save_pretrained(tmp_path)
    assert capfd.readouterr() == ("", "")
    assert (settings.get_verbosity(), settings.is_progress_bar_enabled()) == before
    assert settings.set_tqdm_hook(None) is None
