"""One piece of work, for one library or several, in a process of its own. All get the very same calls.

Each line on standard input is a request in JSON: a library, and for sampling its steps. It runs the work
once, and is answered with seconds and peak memory.
"""

import json
import resource
import sys
import time
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

Work = Callable[..., object]
TEXT_POSITIONS, PRIOR_STEPS, DECODER_STEPS, FEW_STEPS = 77, 64, 24, 4


def names(library: str) -> Any:
    if library == "predecessor":
        import dalle2_pytorch

        return dalle2_pytorch
    import dalle2_prior
    import dalle2_train
    import dalle2_unet

    packages = dalle2_prior, dalle2_train, dalle2_unet
    return SimpleNamespace(
        **{
            n: getattr(p, n)
            for p in packages
            for n in p.__all__
            if n.startswith(("Diffusion", "Decoder", "Unet"))
        }
    )


def prior_and_text(
    lib: Any, width: int, depth: int, heads: int, batch: int, device: str
) -> tuple[Any, dict[str, Any]]:
    net = lib.DiffusionPriorNetwork(dim=width, depth=depth, heads=heads, max_text_len=TEXT_POSITIONS)
    text = {
        "text_embed": torch.randn(batch, width, device=device),
        "text_encodings": torch.randn(batch, TEXT_POSITIONS, width, device=device),
    }
    return lib.DiffusionPrior(net, image_embed_dim=width).to(device), text


def prior_sampling(library: str, device: str, batch: int = 8) -> Work:
    if library == "diffusers":
        return _diffusers_prior(device, batch)
    prior, text = prior_and_text(names(library), 768, 12, 12, batch, device)
    return lambda steps=PRIOR_STEPS: prior.eval().p_sample_loop((batch, 768), text_cond=text, timesteps=steps)


def _diffusers_prior(device: str, batch: int) -> Work:
    """The network's calls alone, without a sampler's arithmetic."""
    from diffusers import PriorTransformer

    net = PriorTransformer(num_attention_heads=12, attention_head_dim=64, num_layers=12).to(device).eval()
    x, tokens = torch.randn(batch, 768, device=device), torch.randn(batch, TEXT_POSITIONS, 768, device=device)
    return torch.no_grad()(lambda steps=PRIOR_STEPS: [net(x, t, x, tokens) for t in range(steps)])


def decoder_sampling(
    library: str, device: str, batch: int = 2, side: int = 64, steps: int = DECODER_STEPS
) -> Work:
    lib = names(library)
    unet = lib.Decoder(lib.Unet(dim=128, image_embed_dim=768, cond_dim=64), image_size=side).unets[0]
    # A whole schedule of few steps, so that both make the same number of calls. All share one Unet.
    decoders = {n: lib.Decoder(unet, image_size=side, timesteps=n).to(device) for n in (steps, FEW_STEPS)}
    embed = torch.randn(batch, 768, device=device)
    return lambda steps=steps: decoders[steps].sample(image_embed=embed, cond_scale=2.0)


def decoder_step(library: str, device: str, batch: int = 32, side: int = 32) -> Work:
    lib = names(library)
    unet = lib.Unet(dim=32, image_embed_dim=64, cond_dim=32, dim_mults=(1, 2, 4))
    trainer = lib.DecoderTrainer(lib.Decoder(unet, image_size=side).to(device))
    images, embed = torch.rand(batch, 3, side, side, device=device), torch.randn(batch, 64, device=device)
    return lambda: (trainer(images, image_embed=embed, unet_number=1), trainer.update(1))


def prior_step(library: str, device: str, batch: int = 32) -> Work:
    lib = names(library)
    prior, text = prior_and_text(lib, 512, 6, 8, batch, device)
    trainer, embed = lib.DiffusionPriorTrainer(prior), torch.randn(batch, 512, device=device)
    return lambda: (trainer(image_embed=embed, **text), trainer.update())


WORK = {work.__name__: work for work in (prior_sampling, decoder_sampling, decoder_step, prior_step)}


def _peak_bytes(device: str) -> int:
    if device.startswith("cuda"):
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _operations(work: Work) -> int:
    """Floating-point operations in matrix products, as the plain layers compute them."""
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


def main() -> None:
    libraries, name, device, sizes = json.loads(sys.argv[1])
    answers, sys.stdout = sys.stdout, sys.stderr
    for library in set(libraries) - {"diffusers"}:
        names(library)
    imports = _peak_bytes(device)
    torch.manual_seed(0)
    works = {library: WORK[name](library, device, **sizes) for library in libraries}
    print("{}", file=answers, flush=True)
    for request in map(json.loads, sys.stdin):
        library = request.pop("library")
        if request.pop("count", False):
            # A trainer reads its loss, which the meta device cannot give.
            counted = works[library] if name.endswith("step") else WORK[name](library, "meta", **sizes)
            print(
                json.dumps({"operations": _operations(partial(counted, **request))}), file=answers, flush=True
            )
            continue
        started = time.perf_counter()
        works[library](**request)
        if device != "cpu":
            torch.accelerator.synchronize()
        answer = {"seconds": time.perf_counter() - started, "bytes": _peak_bytes(device) - imports}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
