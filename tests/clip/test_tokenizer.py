import subprocess
import sys

import open_clip
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dalle2_clip_adapters.tokenizer import between, encode, frame, merged
from diffusion_core.errors import InputError

from .models import tiny_clip

LIBRARY = open_clip.SimpleTokenizer()
TEXTS = [
    "",
    "A corgi's  nap,\ton the\nBEACH!!!",
    "wow!?! 1234 naïve cafÃ© &amp;amp; 猫 🐈",
    "aaaaaaaaa hahahahaha pneumonoultramicroscopic",
    "\ufeff“quoted” ＦＵＬＬ",
]


@pytest.mark.parametrize("text", TEXTS)
def test_the_whole_vocabulary_gives_open_clips_ids(text):
    clip = tiny_clip(num_text_tokens=49408, text_seq_len=77)
    assert torch.equal(clip.tokenize(text), LIBRARY(text))


@given(st.text(max_size=40))
def test_any_text_gives_open_clips_ids(text):
    assert list(encode(text, 49408, 256)) == LIBRARY.encode(text)


@given(st.text(max_size=40), st.sampled_from([514, 2000, 10000]))
def test_a_smaller_vocabulary_spells_the_same_text(text, size):
    ids = encode(text, size, 256)
    assert all(token < size - 2 for token in ids)
    assert LIBRARY.decode(ids) == LIBRARY.decode(LIBRARY.encode(text))


def test_a_vocabulary_too_small_for_strings_still_takes_ids():
    clip = tiny_clip(num_text_tokens=100)
    assert clip.embed_text(torch.randint(100, (2, 5))).text_embed.shape == (2, 8)
    with pytest.raises(InputError, match="num_text_tokens"):
        clip.embed_text("a dog")


@pytest.mark.parametrize("text", ["dog " * 11, "dog" + " " * 10**6 + "dog " * 10**5, "x" * 10**6], ids=len)
def test_a_long_text_is_cut_with_one_warning(text):
    clip = tiny_clip()
    with pytest.warns(UserWarning, match="12 tokens") as caught:
        ids = clip.tokenize(text)
        clip.embed_text(text)
    assert len(caught) == 1
    assert ids[0, 0] == 1998 and ids[0, -1] == 1999


@pytest.mark.filterwarnings("error")
def test_a_text_that_just_fits_does_not_warn():
    clip = tiny_clip()
    clip.embed_text("dog " * 10)
    clip.embed_text(torch.tensor([[5] * 10 + [0] * 60]))


@pytest.mark.parametrize("row", [[8, 3, 0, 4, 9, 0], [3, 0, 4, 0], [8, 3, 0, 4], [3, 0, 4, 9, 9, 7]])
def test_ids_are_framed_alike_with_or_without_markers(row):
    ids = torch.tensor([row])
    assert frame(ids, between(ids, 8, 9), 8, 9, 7).tolist() == [[8, 3, 0, 4, 9, 0, 0]]
    assert frame(ids, between(ids, 8, 9), 8, 9, 3).tolist() == [[8, 3, 9]]


def test_our_own_clip_never_imports_open_clip(tmp_path):
    tiny_clip().save_pretrained(tmp_path)
    program = (
        "import sys, dalle2_clip_adapters.trainable.config; assert 'torch' not in sys.modules;"
        "from dalle2_clip_adapters import load_clip; load_clip(sys.argv[1]).embed_text('a dog');"
        "assert not {'open_clip', 'torchvision', 'timm'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)


@given(st.text("aab猫狗の", max_size=120))
def test_unspaced_text_gives_open_clips_ids(text):
    assert list(encode(text, 49408, 256)) == LIBRARY.encode(text)


def test_the_work_on_unspaced_text_grows_with_its_length():
    class Counting(dict):
        asked = 0

        def __contains__(self, pair):
            self.asked += 1
            return super().__contains__(pair)

    ranks = Counting(LIBRARY.bpe_ranks)
    assert "".join(merged("thecat" * 500, ranks)) == "thecat" * 500 + "</w>"
    assert ranks.asked < 3 * 3000
