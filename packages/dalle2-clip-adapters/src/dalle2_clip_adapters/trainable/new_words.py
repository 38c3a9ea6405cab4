"""Teaching a frozen CLIP new words, by training only the vectors of tokens that it never saw.

It is textual inversion (Gal et al., 2022) with CLIP's own loss. A text of old words keeps its embedding.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..tokenizer import (
    FULL_VOCABULARY,
    WORD_END,
    _vocabulary,
    between,
    encode,
    frame,
    special_tokens,
    unpadded,
)
from .encoders import INIT_STD
from .losses import contrastive_loss
from .model import CLIP, INITIAL_TEMPERATURE

STEPS, BATCH_SIZE = 150, 64
# With some of the old words left out, the name alone comes to mean what its whole caption does.
DROP_PROB = 0.3

Pairs = tuple[Sequence[str], Tensor]  # Captions, and the embeddings of their images.


def learn_words(clip: CLIP, new: Pairs, old: Pairs) -> None:
    """Learns the unknown tokens of the `new` pairs. The `old` ones are what these must be told apart from."""
    encoder, device = clip.requires_grad_(False).eval().text_encoder, clip.device
    start, end = special_tokens(clip.config.num_text_tokens)
    ids = clip.tokenize([*new[0], *old[0]]).to(device)
    ids = ids[:, : int(unpadded(ids).sum(1).max())]
    image_embed = F.normalize(torch.cat([new[1], old[1]]).to(device), dim=-1)
    caption = ids.unique(dim=0, return_inverse=True)[1]
    words, count = between(ids, start, end), len(new[0])
    unknown = words & ~encoder.trained[ids]
    tokens = ids[:count][unknown[:count]].unique()
    if not len(tokens):
        return
    before = torch.zeros_like(encoder.tokens.weight) if encoder.learned is None else encoder.learned
    vectors = encoder.tokens.weight[tokens].clone().requires_grad_()
    optimizer = torch.optim.Adam([vectors], lr=INIT_STD / 2)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    words &= ~unknown | torch.isin(ids, tokens)
    for _ in range(STEPS):
        rows = torch.cat([_some_of(0, count), _some_of(count, len(ids))]).to(device)
        droppable = ~unknown[rows] & unknown[rows].any(1, keepdim=True)
        dropped = droppable & (torch.rand(droppable.shape).to(device) < DROP_PROB)
        framed = frame(ids[rows], words[rows] & ~dropped, start, end, ids.shape[1])
        with torch.enable_grad():
            encoder.learned = before.index_copy(0, tokens, vectors)
            text_embed = clip.text_projections[0](encoder(framed, unpadded(framed))[0])
            logits = F.normalize(text_embed, dim=-1) @ image_embed[rows].T / INITIAL_TEMPERATURE
            own, negatives = torch.arange(len(rows), device=device), caption[rows, None] != caption[rows]
            loss = contrastive_loss(logits, own, negatives) + contrastive_loss(logits.T, own, negatives)
            # With no rivals, or none that are near, the words must still come to describe their images.
            (loss - logits.diagonal().mean() * INITIAL_TEMPERATURE).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    encoder.learned = before.index_copy(0, tokens, vectors.detach())


def _some_of(start: int, stop: int) -> Tensor:
    return start + torch.randperm(stop - start)[:BATCH_SIZE]


def known_words(clip: CLIP) -> list[str]:
    """The words of CLIP's whole vocabulary that this one can spell with the tokens that it has trained."""
    trained, pieces = clip.text_encoder.trained.tolist(), _vocabulary(FULL_VOCABULARY)[0]
    # Spelling all of them would take seconds, and a known word ends in a trained piece.
    known = {piece for piece, is_trained in zip(pieces, trained, strict=False) if is_trained}
    ending = (piece for piece in pieces if any(piece[at:] in known for at in range(len(piece))))
    words = (piece.removesuffix(WORD_END) for piece in ending if piece.endswith(WORD_END))
    plain = (word for word in words if word.isascii() and word.isalpha())
    return [word for word in plain if all(trained[i] for i in encode(word, len(trained), clip.max_text_len))]
