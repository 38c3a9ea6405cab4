"""Before the first stage of fine-tuning, the base generates its samples, and new words are learned."""

import shutil
from collections.abc import Callable
from itertools import cycle, islice
from typing import Any

import torch

from dalle2_clip_adapters import CLIP
from dalle2_clip_adapters.trainable.learned_tokens import TOKENS_FILE, write_learned
from dalle2_clip_adapters.trainable.model import unknown_words
from dalle2_clip_adapters.trainable.new_words import learn_words
from dalle2_data import Batch
from diffusion_core.seeds import seeded

from .. import layout
from ..engine import ranks
from ..evaluation.base_samples import REPLAY, draw_samples, write_samples
from ..evaluation.batches import at_most, embed_source
from ..pipeline.dalle2 import DALLE2
from ..pipeline.parts import load_models
from ..stages.session import Session
from .old_prompts import MOST_CAPTIONS, captions_in, old_prompts, without
from .runner import explained

_MOST_NAMED = 8


@torch.no_grad()
def prepare_tuning(session: Session, say: Callable[[str], None]) -> None:
    """For a run that has not begun, whose folder still holds the base's models. Every process calls this."""
    config, run, runtime = session.config, session.folder, session.runtime
    ranks.on_main(lambda: shutil.rmtree(run / REPLAY, ignore_errors=True))
    if (tuning := config.tuning) is None or ranks.on_main(lambda: layout.parts_in(run)) != set(layout.PARTS):
        return
    clip, prior, decoder = load_models(run, session.clip, session.classes)
    assert clip and decoder
    base = DALLE2(prior=prior, decoder=decoder, **dict(config.drawing)).to(runtime.device)
    size, compared = config.evaluation.batch_size, 2 * config.evaluation.pictures
    trained = tuning.samples if tuning.preserve else 0

    def choose() -> tuple[list[str], str]:
        new = captions_in(session.train)
        if tuning.prompts:
            return without(tuning.prompts, new), "tuning.prompts"
        return old_prompts(str(config.init_from), clip, new, trained + compared)

    prompts, origin = ranks.on_main(choose)
    if not prompts:
        say(f"Nothing is preserved: the new data has all of {origin}.")
    elif trained:
        say(f"Preserving the base: drawing {trained:,} images for {len(prompts):,} prompts from {origin}.")
    # Where there are enough prompts, forgetting is measured on others than those that are trained on.
    repeated = list(islice(cycle(prompts), trained + compared))
    # Without guidance: a Unet that learned guided images would be guided twice when it is used.
    steps = [min(stage.steps(None), tuning.sample_timesteps) for stage in decoder.stages]
    plain: dict[str, Any] = {"cond_scale": 1.0, "timesteps": steps}
    with explained("Drawing the base's images", "evaluation.batch_size", size):
        for_training = draw_samples(base, repeated[:trained], "training", size, runtime, **plain)
        for_evaluation = draw_samples(base, repeated[trained:], "evaluation", size, runtime)
    ranks.on_main(lambda: write_samples(run, "training", for_training))
    ranks.on_main(lambda: write_samples(run, "evaluation", for_evaluation))
    # Neither a user's own object nor stored text embeddings would get the words.
    stored_text = config.data.embeddings == "stored" and session.train.has_text_embed
    if tuning.learn_words and isinstance(clip, CLIP) and session.clip is None and not stored_text:
        _learn_words(clip, for_training if trained else for_evaluation, session, say)
    written = [*run.glob(f"{REPLAY}/[!.]*"), *run.glob(f"{layout.CLIP}/{TOKENS_FILE}")]
    ranks.see_files(run, written if runtime.is_main_process else [])


def _learn_words(clip: CLIP, old: Batch, session: Session, say: Callable[[str], None]) -> None:
    config, source = session.config, at_most(session.train, MOST_CAPTIONS)
    if not (captions := captions_in(source)) or not (words := unknown_words(clip, captions)):
        return
    named = ", ".join(repr(word[:40]) for word in words[:_MOST_NAMED])
    say(
        f"Learning new words: {named}"
        + (f" and {more:,} more." if (more := len(words[_MOST_NAMED:])) else ".")
    )
    new = embed_source(clip, source, config.evaluation.batch_size, session.runtime)

    def learn() -> None:
        assert new and new.captions and new.image_embed is not None
        old_embed = new.image_embed[:0] if old.image_embed is None else old.image_embed
        with seeded(config.seed, session.runtime.device):
            learn_words(clip, (new.captions, new.image_embed), (old.captions or [], old_embed))
        write_learned(clip.text_encoder, session.folder / layout.CLIP)

    ranks.on_main(learn)
