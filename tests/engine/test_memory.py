"""A new stage fits its batch to the memory."""

import pytest
import torch
from torch import nn

from dalle2_train.engine.config import EngineConfig
from dalle2_train.engine.engine import Engine

from .toy import Stream, assert_same, train

MB = 10**6


class Wide(nn.Module):
    """It saves 1 MB for each sample, and 4 MB whatever the batch."""

    def __init__(self):
        super().__init__()
        self.gain, self.sizes = nn.Parameter(torch.ones(1)), []

    def forward(self, images):
        self.sizes += [len(images)] * torch.is_grad_enabled()
        wide = images.mean((1, 2, 3))[:, None] + self.gain.expand(MB // 4)
        return wide.square().mean() + (self.gain + torch.ones(MB)).square().mean()


def fit(folder, memory, steps=2, **config):
    engine = Engine(Wide(), EngineConfig(lr=0.01, warmup_steps=0, decay_share=0, **config))
    train(folder, steps, engine=engine, stream=Stream(batch_size=20), memory=memory * MB)
    return engine


# 85% of the memory must hold 1.5 times what is saved: 50 MB hold 24 samples, 30 MB 12 and 20 MB 7.
@pytest.mark.parametrize(("memory", "chunks"), [(50, [20]), (30, [10, 10]), (20, [7, 7, 6]), (5, [1] * 20)])
def test_the_batch_is_cut_into_the_fewest_even_chunks_that_fit(tmp_path, memory, chunks, capsys):
    engine = fit(tmp_path / "fitted", memory)
    assert engine.module.sizes[-len(chunks) :] == chunks
    assert (f"a batch of 20 is taken {chunks[0]} at a time" in capsys.readouterr().out) == (len(chunks) > 1)
    torch.testing.assert_close(engine.module.gain, fit(tmp_path / "whole", float("inf")).module.gain)


def test_a_resumed_stage_keeps_its_chunks_until_the_memory_changes(tmp_path, caplog):
    fit(tmp_path / "resumed", 20)
    resumed = fit(tmp_path / "resumed", 20, steps=3)
    assert resumed.module.sizes == [7, 7, 6] and "changed setting" not in caplog.text
    assert_same(resumed.state_dict(), fit(tmp_path / "unbroken", 20, steps=3).state_dict())
    assert fit(tmp_path / "resumed", 1000, steps=4).module.sizes[-1] == 20


def test_the_users_size_holds_and_so_does_a_batch_that_has_trained_whole(tmp_path):
    assert fit(tmp_path / "own", 5, steps=1, max_batch_size=15).module.sizes == [15, 5]
    fit(tmp_path / "old", float("inf"))
    assert fit(tmp_path / "old", 5, steps=3).module.sizes == [20]
