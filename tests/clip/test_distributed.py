"""Two processes on the CPU, against one process with the whole batch."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from .models import pictures, tiny_clip

# The halves have texts of different lengths, and share one caption.
CAPTIONS = ["a cat", "red", "a dog", "the green house at night", "a cat", "blue"]
EXACT = {
    "plain": {},
    "filip, dcl, cloob": {
        "use_all_token_embeds": True,
        "decoupled_contrastive_learning": True,
        "extra_latent_projection": True,
    },
}


def step(model, part=slice(None)):
    loss = model(CAPTIONS[part], pictures(6)[part], return_loss=True)
    loss.backward()
    return loss.detach(), [weight.grad for weight in model.parameters()]


def work(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", (folder / "group").as_uri(), timedelta(minutes=2), world_size=2, rank=rank
    )
    part = slice(3 * rank, 3 * rank + 3)
    results = {name: step(DistributedDataParallel(tiny_clip(**EXACT[name])), part) for name in EXACT}

    clip = tiny_clip(visual_type="conv", use_mlm=True, use_visual_ssl=True, visual_ssl_type="simclr")
    wrapped, optimizer = DistributedDataParallel(clip), torch.optim.SGD(clip.parameters(), 0.1)
    torch.manual_seed(rank)
    for _ in range(3):
        optimizer.zero_grad()
        step(wrapped, part)
        optimizer.step()
    results["conv"] = dict(clip.named_parameters()), clip.text_encoder.seen
    if rank == 0:  # Validation on one process must not wait for the other.
        results["alone"] = clip.eval()(CAPTIONS, pictures(6), return_loss=True)
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(work, (folder,), nprocs=2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("name", EXACT)
def test_loss_and_gradients_are_those_of_the_whole_batch(ranks, name):
    loss, gradients = step(tiny_clip(**EXACT[name]))
    assert_close((ranks[0][name][0] + ranks[1][name][0]) / 2, loss)
    for rank in ranks:
        assert_close(rank[name][1], gradients, atol=1e-4, rtol=1e-3)


def test_a_conv_clip_stays_in_step_and_knows_every_processs_words(ranks):
    assert_close(ranks[0]["conv"], ranks[1]["conv"])
    assert ranks[0]["conv"][1][tiny_clip().tokenize(CAPTIONS)].all()
    assert ranks[0]["alone"].isfinite()
