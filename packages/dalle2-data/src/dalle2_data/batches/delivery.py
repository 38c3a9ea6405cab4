"""How loaded samples reach the model: through threads or processes, with their tokens, and on its device."""

import os
import shutil
import sys
import warnings
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from ..store import Sample
from ..threads import map_ahead
from .loading import Batch, Loader, collate

if TYPE_CHECKING:
    import torch

T = TypeVar("T")
Tokenize = Callable[[list[str]], "torch.Tensor"]
Load = Callable[[], tuple[Sequence[Sample], T]]
"""It gives a batch's samples, and whatever else the consumer needs to know of that batch."""

SHARED_MEMORY = "/dev/shm"
_BYTES_BESIDE_PIXELS = 1 << 16  # Of a sample's embeddings, latents and tokens, generously.


@dataclass(frozen=True)
class Delivery:
    """`Source.stream` describes the fields."""

    workers: int = 0
    processes: bool = False
    device: "torch.device | str | None" = None
    tokenize: Tokenize | None = None

    def batches(
        self, loads: Iterable[Load[T]], loader: Loader, batch_size: int
    ) -> Generator[tuple[Batch, T], None, None]:
        """The result of each of `loads`, in order. They read up to `batch_size` samples from `loader`."""
        import torch

        device = torch.device(self.device or "cpu")
        if self._can_fork(loader, batch_size):
            from .workers import in_processes

            jobs = (partial(self._in_worker, load) for load in loads)
            results = in_processes(jobs, self.workers, loader.store.problems, device.type == "cuda")
        else:
            results = map_ahead(partial(_collated, as_bytes=device.type != "cpu"), loads, self.workers)
        with closing(results):
            for fields, facts in results:
                # Threads leave the captions to this one, because a tokenizer need not be thread-safe.
                yield _on_device(Batch(**self._tokenized(fields)), device), facts

    def _in_worker(self, load: Load[T]) -> tuple[dict[str, Any], T]:
        fields, facts = _collated(load, as_bytes=True)
        return self._tokenized(fields), facts

    def _tokenized(self, fields: dict[str, Any]) -> dict[str, Any]:
        if self.tokenize and fields["captions"] and fields["tokens"] is None:
            fields["tokens"] = self.tokenize(fields["captions"])
        return fields

    def _can_fork(self, loader: Loader, batch_size: int) -> bool:
        if not (self.processes and self.workers and sys.platform == "linux" and loader.store.survives_fork):
            return False
        from .workers import PREFETCH

        batches = (PREFETCH * self.workers + 2) * int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        needed = batches * batch_size * (loader.bytes_per_image + _BYTES_BESIDE_PIXELS)
        if os.access(SHARED_MEMORY, os.W_OK) and needed <= shutil.disk_usage(SHARED_MEMORY).free:
            return True
        warnings.warn(
            f"The data is read by threads, which is slower: worker processes need {needed / 1e6:,.0f} MB in "
            f"{SHARED_MEMORY}. Enlarge it (in Docker, with --shm-size), or use fewer workers.",
            stacklevel=1,
        )
        return False


def _collated(load: Load[T], as_bytes: bool) -> tuple[dict[str, Any], T]:
    """The batch is given as a dictionary, in which the DataLoader finds the tensors to pin."""
    samples, facts = load()
    return vars(collate(samples, as_bytes)), facts


def _on_device(batch: Batch, device: "torch.device") -> Batch:
    """Tokens stay on the host, where a CLIP can look at them without waiting for the device."""

    def moved(tensor: "torch.Tensor | None") -> "torch.Tensor | None":
        if tensor is None:
            return None
        is_cuda = device.type == "cuda"
        tensor = (tensor.pin_memory() if is_cuda else tensor).to(device, non_blocking=is_cuda)
        return tensor if tensor.is_floating_point() else tensor.float().div_(255)

    return replace(
        batch,
        images=moved(batch.images),
        image_embed=moved(batch.image_embed),
        text_embed=moved(batch.text_embed),
        latents=moved(batch.latents),
    )
