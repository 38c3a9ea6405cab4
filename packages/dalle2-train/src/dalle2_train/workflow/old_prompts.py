"""The prompts whose images a fine-tuning run should keep."""

import random
from collections.abc import Sequence
from contextlib import suppress

from dalle2_clip_adapters import CLIP
from dalle2_clip_adapters.tokenizer import split_words
from dalle2_clip_adapters.trainable.model import unknown_words
from dalle2_clip_adapters.trainable.new_words import known_words
from dalle2_data import Source, open_source
from dalle2_data.files.names import is_local
from diffusion_core.clip import Clip
from diffusion_core.errors import InputError

from ..evaluation.base_samples import read_samples, samples_file
from ..evaluation.batches import at_most
from .folder import RunFolder, reopen

MOST_CAPTIONS = 4096

# For a base whose CLIP knows the whole language.
_STYLES = (
    *("a photo of {}", "{}", "a close-up of {}", "a drawing of {}", "an oil painting of {}"),
    *("a cartoon of {}", "{} at night", "{} in the snow", "{} on a white background", "{} in a garden"),
)
_SUBJECTS = """
a woman, a man, a child, an old couple, a dancer, a farmer, an astronaut, a crowd, a face, a hand, a dog,
a cat, a horse, a cow, a deer, a rabbit, a bear, a lion, an elephant, a monkey, an owl, a parrot, a duck,
a frog, a snake, a fish, a whale, a crab, a butterfly, a bee, a rose, a sunflower, an oak tree, a cactus,
a mushroom, a red apple, a banana, a bunch of grapes, a carrot, a loaf of bread, a pizza, a cake, a cup of
coffee, a bottle, a car, a truck, a bicycle, a train, a ship, an airplane, a tractor, a rocket, a cottage,
a castle, a lighthouse, a bridge, a city street, a kitchen, a library, a market, a mountain, a beach,
a forest, a desert, a waterfall, the moon, a chair, a lamp, a clock, a book, a guitar, a piano, a camera,
a computer, a hammer, a key, a ball, a teddy bear, a robot, a dragon, a blue dress, a shirt, a hat, a shoe,
a handbag, an umbrella, a flag, a road sign, a map, a geometric pattern
"""


def old_prompts(base: str, clip: Clip, new: Sequence[str], count: int) -> tuple[list[str], str]:
    """At most `count` different prompts, in a mixed order, and where they come from."""
    chooser = random.Random(0)
    if prompts := _captions_of(RunFolder(base)):
        origin = "the base's captions"
    elif isinstance(clip, CLIP):
        prompts, origin = _from_known_words(clip, new, count, chooser), "the words that the base knows"
    else:
        subjects = " ".join(_SUBJECTS.split()).split(", ")
        prompts = [style.format(subject) for subject in subjects for style in _STYLES]
        origin = "a list of common subjects"
    prompts = without(prompts, new)
    chooser.shuffle(prompts)
    return prompts[:count], origin


def without(prompts: Sequence[str], new: Sequence[str]) -> list[str]:
    """Each prompt once. A caption of the new data is left out: it is meant to change."""
    taken = {tuple(split_words(caption)) for caption in set(new)}
    return [prompt for prompt in dict.fromkeys(prompts) if tuple(split_words(prompt)) not in taken]


def captions_in(source: Source) -> list[str]:
    """Of a sample from all over `source`."""
    batches = at_most(source, MOST_CAPTIONS).scan(256) if source.has_captions else ()
    return [caption for batch in batches for caption in batch.captions or ()]


def _captions_of(base: RunFolder) -> list[str]:
    """Of a run's data, and those that it preserved itself. An export has none, since it may be published."""
    if not base.exists:
        return []
    captions = []
    with suppress(InputError):  # Made-up prompts serve where the data has moved or changed.
        if base.embeddings.exists():
            captions = captions_in(open_source(base.embeddings))
        elif base.data and is_local(base.data):
            captions = captions_in(reopen(base)[0])
    if samples_file(base.path, "training").exists():
        captions += read_samples(base.path, "training").captions or []
    return captions


def _from_known_words(clip: CLIP, new: Sequence[str], count: int, chooser: random.Random) -> list[str]:
    """A few known words, alone or after what the base knows of a new caption, such as "a photo of a"."""
    words, starts = known_words(clip), {""}
    for caption in list(dict.fromkeys(new))[:count]:
        if unknown := unknown_words(clip, caption):
            starts.add(" ".join(word for word in split_words(caption) if word not in unknown))
    choices = sorted(starts)
    return [
        " ".join([chooser.choice(choices), *chooser.choices(words, k=chooser.choice((1, 1, 2, 3)))]).strip()
        for _ in range(count if words else 0)
    ]
