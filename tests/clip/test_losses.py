import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from dalle2_clip_adapters.trainable.losses import SimCLR, SimSiam, random_views, token_similarity

from .models import CAPTIONS, SCENES, draw, pictures, tiny_clip


def logits_of(clip, captions, images):
    return clip.embed_text(captions)[0] @ clip.embed_image(images)[0].T / 0.07


def test_the_plain_loss_is_symmetric_cross_entropy():
    clip = tiny_clip()
    logits, labels = logits_of(clip, CAPTIONS, pictures()), torch.arange(4)
    wanted = (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2
    assert_close(clip(CAPTIONS, pictures(), return_loss=True), wanted)


@pytest.mark.parametrize("decoupled", [False, True])
def test_equal_captions_are_not_each_others_negatives(decoupled):
    clip = tiny_clip(decoupled_contrastive_learning=decoupled)
    captions, meanings = ["a cat", "A  Cat", "a dog", "cat a"], "ccdx"
    logits = logits_of(clip, captions, pictures())
    terms = []
    for scores in (logits.exp(), logits.T.exp()):
        for i in range(4):
            negatives = sum(scores[i, j] for j in range(4) if meanings[j] != meanings[i])
            terms.append(-(scores[i, i] / (negatives + (0 if decoupled else scores[i, i]))).log())
    assert_close(clip(captions, pictures(), return_loss=True), torch.stack(terms).mean())


@pytest.mark.parametrize("decoupled", [False, True])
@pytest.mark.parametrize("count", [1, 3])
def test_a_batch_without_negatives_teaches_nothing(decoupled, count):
    clip = tiny_clip(decoupled_contrastive_learning=decoupled, use_all_token_embeds=True)
    loss = clip(["a cat"] * count, pictures(count), return_loss=True)
    loss.backward()
    assert loss == 0
    assert not any(weight.grad.any() for weight in clip.parameters())


def test_the_temperature_is_bounded():
    clip = tiny_clip().eval()
    clip.log_logit_scale.data.fill_(20)
    cosines = logits_of(clip, CAPTIONS, pictures()).diagonal() * 0.07
    assert_close(clip(CAPTIONS, pictures()), cosines * 100, rtol=1e-4, atol=1e-4)


def test_filip_averages_each_real_tokens_best_match():
    words = torch.tensor([[[1.0, 0], [0, 1], [-1, 0]]])
    patches = torch.tensor([[[0.6, 0.8], [-1, 0]]])
    mask = torch.tensor([[True, True, False]])
    assert token_similarity(words, patches, anchor_mask=mask).item() == pytest.approx((0.6 + 0.8) / 2)
    assert token_similarity(patches, words, candidate_mask=mask).item() == pytest.approx((0.8 + 0) / 2)


def test_cloob_gives_each_direction_its_own_projections():
    clip = tiny_clip(extra_latent_projection=True)
    main = logits_of(clip, CAPTIONS, pictures())
    swapped = tiny_clip(extra_latent_projection=True)
    for projections in (swapped.text_projections, swapped.image_projections):
        projections[0] = projections[1]
    extra, labels = logits_of(swapped, CAPTIONS, pictures()), torch.arange(4)
    wanted = (F.cross_entropy(main, labels) + F.cross_entropy(extra.T, labels)) / 2
    assert_close(clip(CAPTIONS, pictures(), return_loss=True), wanted)


def test_the_weights_are_shares_of_the_loss():
    clip = tiny_clip(use_mlm=True, use_visual_ssl=True, text_ssl_loss_weight=0.2, image_ssl_loss_weight=0.3)
    clip.mlm.register_forward_hook(lambda *_: torch.tensor(10.0))
    clip.visual_ssl.register_forward_hook(lambda *_: torch.tensor(100.0))
    plain = tiny_clip()(CAPTIONS, pictures(), return_loss=True)
    assert_close(clip(CAPTIONS, pictures(), return_loss=True), 0.5 * plain + 2 + 30)


def test_simclr_is_nt_xent():
    simclr = SimCLR(3)
    simclr.projector = nn.Identity()
    # Each view has its partner at cosine 1, and four others at cosine 0.
    assert simclr(torch.eye(3).repeat(2, 1)).item() == pytest.approx(math.log1p(4 * math.exp(-10)), rel=1e-3)
    assert simclr(torch.ones(6, 3)).item() == pytest.approx(math.log(5))


def test_simsiam_compares_across_views_and_stops_the_gradient():
    simsiam = SimSiam(2)
    simsiam.projector = simsiam.predictor = nn.Identity()
    views = torch.eye(2).requires_grad_()
    loss = simsiam(views)
    loss.backward()
    assert loss == 1
    assert_close(views.grad, torch.tensor([[0, -0.5], [-0.5, 0]]))  # twice this without the stop


def test_views_differ_but_keep_sides_and_hues():
    _, images = draw([("red", "top left")] * 32)
    images[:, 0, :8, :8] = 1
    views = random_views(images)
    assert views.shape == images.shape and 0 <= views.min() <= views.max() <= 1
    assert (views - random_views(images)).abs().amax((1, 2, 3)).min() > 0.01
    assert (views[:, 0, 0, 0] >= views[:, 0, -1, -1] - 0.15).all()
    assert (views[:, 0].mean((1, 2)) > views[:, 1].mean((1, 2)) - 0.02).all()


def test_mlm_hides_a_share_of_the_words_and_nothing_else():
    clip = tiny_clip(use_mlm=True, text_seq_len=32)
    ids, inputs = clip.tokenize(["dog " * 20, "a cat", ""]), []
    clip.text_encoder.transformer.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    clip.mlm(clip.text_encoder, ids, ids != 0)
    hidden = (inputs[0] == clip.mlm.mask_vector).all(-1)
    assert hidden.sum(1).tolist() == [3, 1, 0]
    assert not torch.isin(ids[hidden], torch.tensor([0, 1998, 1999])).any()


def test_mlm_learns_to_fill_in_words():
    clip = tiny_clip(use_mlm=True)
    ids = clip.tokenize(draw(SCENES)[0])
    optimizer, losses = torch.optim.Adam(clip.parameters(), 1e-2), []
    for _ in range(120):
        optimizer.zero_grad()
        (loss := clip.mlm(clip.text_encoder, ids, ids != 0)).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[0] == pytest.approx(math.log(2000), abs=0.2)
    assert sum(losses[-10:]) / 10 < 1  # Word frequencies alone would give 2.2.
