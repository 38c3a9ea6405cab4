import pytest

from dalle2_clip_adapters import ReleasedClipAdapter, load_clip
from diffusion_core import CheckpointError

from ..released.repositories import tiny_repositories


def test_the_altered_weights_of_a_saved_pretrained_clip_are_named(tmp_path):
    ReleasedClipAdapter(tiny_repositories().karlo).save_pretrained(tmp_path)
    load_clip(tmp_path)
    file = tmp_path / "text_encoder" / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + b"\x7b" * 4)
    with pytest.raises(CheckpointError, match=r"text_encoder.model\.safetensors is damaged"):
        load_clip(tmp_path)
