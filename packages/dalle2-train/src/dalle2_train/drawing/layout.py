"""Moved to `dalle2_train.layout`."""

from ..layout import *  # noqa: F403
