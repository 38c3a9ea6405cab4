"""An embedding that holds the layout."""

import torch
import torch.nn.functional as F

from dalle2_clip_adapters import CLIP

SMALL = {"dim_text": 8, "dim_image": 32, "dim_latent": 16, "text_enc_depth": 0, "num_text_tokens": 600}
SMALL |= {"visual_type": "conv", "visual_image_size": 8, "visual_enc_depth": 0}


def test_the_embedding_keeps_what_no_caption_says():
    torch.manual_seed(0)
    clip = CLIP(**SMALL, reconstruction_loss_weight=1)

    def loss():
        # Equal captions are not each other's negatives, so only the reconstruction is left.
        return clip(["a field"] * 32, F.interpolate(torch.rand(32, 3, 2, 1), (8, 8)), return_loss=True)

    optimizer, first = torch.optim.Adam(clip.parameters(), 5e-3), loss().item()
    for _ in range(100):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    assert 0.9 < first < 1.2  # The mean image leaves all of the variance.
    assert loss() < 0.25
