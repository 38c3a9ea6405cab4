"""Fixtures that let a few steps show what the engine's constants spread over hundreds."""

import pytest

from dalle2_train.engine import ema, engine, schedule


@pytest.fixture
def long_ema(monkeypatch):
    """The plain mean of the weights so far."""
    monkeypatch.setattr(ema, "AGE_SHARE", 0.5)


@pytest.fixture
def long_warmup(monkeypatch):
    monkeypatch.setattr(schedule, "WARMUP_SHARE", 0.2)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(engine, "MOST_SKIPPED_IN_A_ROW", 3)
