"""vector-quantize-pytorch's quantizer, without the two places where its step waits for the device."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from diffusion_core.errors import import_extra

library: Any = import_extra("vector_quantize_pytorch.vector_quantize_pytorch", "dalle2-unet", "vqgan")


class _Codebook(library.Codebook):
    wants_kmeans = False  # The library reads this from the device in every pass.

    def init_embed_(self, data: Tensor, mask: Tensor | None = None) -> None:
        if self.wants_kmeans:
            self.wants_kmeans = False
            self.initted.fill_(False)
            super().init_embed_(data, mask)

    @torch.no_grad()
    def expire_codes_(self, batch_samples: Tensor, seq_mask: None = None) -> None:
        """Moves each dead code onto a sample of its own, the least used first. The library counts them."""
        sizes, samples = self.cluster_size[0], batch_samples[0]
        threshold = sizes.mean().clamp(min=self.eps) * self.dead_code_threshold_ratio
        # The processes take turns to offer a sample, so that they all end with the same codes.
        rank, processes = (dist.get_rank(), dist.get_world_size()) if self.use_ddp else (0, 1)
        place = sizes.argsort(stable=True).argsort()
        offered = (place % processes == rank) & (place // processes < len(samples))
        rows = torch.randperm(len(samples), device=samples.device)[place // processes % len(samples)]
        offers = F.pad(samples[rows], (0, 1), value=1) * offered[:, None]
        self.all_reduce_fn(offers)
        codes, revived = self.transform_input(offers[:, :-1]), (offers[:, -1] > 0) & (sizes < threshold)
        for kept, new in (self.embed[0], codes), (self.embed_avg[0], codes * threshold):
            kept.data.copy_(torch.where(revived[:, None], new, kept))
        sizes.data.copy_(torch.where(revived, threshold, sizes))


class Quantizer(library.VectorQuantize):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._codebook.__class__ = _Codebook  # The library has no option for this.

    def start_from_next_batch(self) -> None:
        """The codes will be the k-means of its vectors."""
        self._codebook.wants_kmeans = True
