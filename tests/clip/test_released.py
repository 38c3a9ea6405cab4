"""The CLIP of a released model, against the towers as diffusers' pipelines call them."""

import shutil

import pytest
import torch
import transformers
from torch.testing import assert_close
from torchvision.transforms.functional import to_pil_image, to_tensor

from dalle2_clip_adapters import ReleasedClipAdapter, load_clip, save_clip
from dalle2_clip_adapters.adapters.released import KARLO, KARLO_VARIATIONS
from diffusion_core.errors import CheckpointError, InputError

from ..core.hub_server import go_offline, local_hub
from .towers import write_towers

TEXTS = ["a! dog!", "", "sky"]
IMAGES = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    return write_towers(tmp_path_factory.mktemp("towers"))


def test_text_embeddings_are_raw_and_padding_is_told_by_length(both):
    tokenizer = transformers.CLIPTokenizer.from_pretrained(both / "tokenizer")
    inputs = tokenizer(TEXTS, padding="max_length", return_tensors="pt")
    assert inputs.input_ids[0, 2] == tokenizer.pad_token_id
    theirs = transformers.CLIPTextModelWithProjection.from_pretrained(both / "text_encoder")(inputs.input_ids)
    embed, encodings = load_clip(both).embed_text(TEXTS)
    assert_close(embed, theirs.text_embeds)
    assert_close(encodings, theirs.last_hidden_state * inputs.attention_mask[..., None])


def test_the_image_tower_loads_on_first_use_and_gives_raw_embeddings(both):
    clip, image = load_clip(both), to_pil_image(IMAGES[0])
    blank = clip.embed_blank_image()
    assert (clip.image_tower, load_clip(both).image_size) == (None, 32)
    tower = transformers.CLIPVisionModelWithProjection.from_pretrained(both / "image_encoder")
    processor = transformers.CLIPImageProcessor.from_pretrained(both / "feature_extractor")
    theirs = tower(**processor(images=image, return_tensors="pt")).image_embeds
    assert_close(clip.embed_image(to_tensor(image)[None]).image_embed, theirs)
    assert_close(blank, tower(torch.zeros(1, 3, 32, 32)).image_embeds)


def test_a_late_image_tower_follows_an_earlier_cast(both):
    clip = load_clip(both).to(torch.bfloat16)
    with torch.inference_mode():
        assert clip.embed_image(IMAGES).image_embed.dtype == torch.bfloat16
    assert clip.float().embed_image(IMAGES).image_embed.dtype == torch.float32
    assert clip.identity == load_clip(both).identity


def test_either_tower_may_be_absent_or_lie_elsewhere(both, tmp_path):
    text, image = write_towers(tmp_path / "text", image=False), write_towers(tmp_path / "image", text=False)
    with pytest.raises(InputError, match=r"no image_encoder.*--clip.*image-variations"):
        load_clip(text).embed_image(IMAGES)
    with pytest.raises(InputError, match=r"no text_encoder.*--prior"):
        load_clip(image).embed_text(TEXTS)
    joined, whole = ReleasedClipAdapter(text, image_tower=image), load_clip(both)
    for clip in joined, load_clip(image):
        assert_close(clip.embed_image(IMAGES), whole.embed_image(IMAGES))
    assert joined.identity == whole.identity == load_clip(text).identity
    with pytest.raises(CheckpointError, match="neither a text_encoder nor"):
        ReleasedClipAdapter(tmp_path)


@pytest.mark.parametrize(("refer", "copied"), [("none", True), ("hub", True), ("any", False)])
def test_a_folder_is_copied_unless_any_base_may_be_named(both, tmp_path, refer, copied):
    source = shutil.copytree(both, tmp_path / "source")
    save_clip(load_clip(source), tmp_path / "saved", refer=refer)
    assert any((tmp_path / "saved").rglob("*.safetensors")) == copied
    if copied:
        shutil.rmtree(source)
    loaded, clip = load_clip(tmp_path / "saved"), load_clip(both)
    assert loaded.identity == clip.identity
    assert_close(loaded.embed_text(TEXTS), clip.embed_text(TEXTS))
    assert_close(loaded.embed_image(IMAGES), clip.embed_image(IMAGES))


def test_karlo_fetches_only_what_it_uses_and_a_run_refers_to_it(both, tmp_path, monkeypatch):
    main = write_towers(tmp_path / "main", image=False)
    shutil.copytree(both / "image_encoder", main / "decoder")
    with local_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.publish(KARLO, main)
        hub.publish(KARLO_VARIATIONS, both)
        clip = load_clip(KARLO)
        expected = clip.embed_text(TEXTS)
        assert "text_encoder" in str(hub.downloads)
        assert "image_encoder" not in str(hub.downloads) and "decoder/model" not in str(hub.downloads)
        save_clip(clip, tmp_path / "saved", refer="hub")
        assert [file.name for file in (tmp_path / "saved").iterdir()] == ["config.json"]

        for name in KARLO, KARLO_VARIATIONS:  # Later commits change nothing.
            hub.publish(name, tmp_path / "saved")
        assert_close(load_clip(tmp_path / "saved").embed_image(IMAGES), load_clip(both).embed_image(IMAGES))
        go_offline(monkeypatch)
        assert_close(load_clip(tmp_path / "saved").embed_text(TEXTS), expected)
