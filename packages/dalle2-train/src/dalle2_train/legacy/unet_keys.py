"""Moved."""

from .importing.unet_keys import *  # noqa: F403
