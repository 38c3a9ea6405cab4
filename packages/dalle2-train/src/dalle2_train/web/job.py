"""A command that runs in a thread, so that the page can show its progress and stop it."""

import time
from concurrent.futures import ThreadPoolExecutor, wait

from PIL import Image

from diffusion_core.sampling import Progress

from ..layout import unet_number
from ..pipeline.images import to_pil
from .studio import Command, Studio

_SECONDS_BETWEEN_LOOKS = 0.25
_MOST_TIME_ON_PREVIEWS = 0.1  # A latent stage has to decode them.
_PREVIEW_SIDE = 256
# Always the same thread: torch keeps workers and caches for each thread that has called it.
WORKER = ThreadPoolExecutor(1, "studio")


class Job:
    def __init__(self, studio: Studio, command: Command) -> None:
        self.stage, self.step, self.steps = "", 0, 1
        self.previews: list[Image.Image] = []
        self.stopped, self._next_preview = False, time.monotonic() + _SECONDS_BETWEEN_LOOKS
        self.future = WORKER.submit(studio.generate, command, self._watch)

    def is_running(self) -> bool:
        """It waits a moment for the end."""
        return bool(wait([self.future], _SECONDS_BETWEEN_LOOKS).not_done)

    def _watch(self, now: Progress) -> bool:
        self.stage, self.step, self.steps = now.stage, now.step, now.steps
        if unet_number(now.stage) and (began := time.monotonic()) >= self._next_preview:
            previews = to_pil(now.preview().nan_to_num())
            for image in previews:
                image.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
            pause = max(_SECONDS_BETWEEN_LOOKS, (time.monotonic() - began) / _MOST_TIME_ON_PREVIEWS)
            self.previews, self._next_preview = previews, time.monotonic() + pause
        return not self.stopped
