"""Trial passes before a command's first step, which change no weight and no buffer.

They show how many samples fit in memory at once, and whether DDP must search for unused parameters.
"""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from . import ranks
from .batches import batch_size, chunks
from .checkpoints.file import Record
from .engine import Engine
from .memory import state_bytes

Inputs = Mapping[str, Any]

_USABLE_SHARE = 0.85  # The rest is for the libraries, their workspaces and the allocator's gaps.
_PEAK_FACTOR = 1.5  # Beside what it has saved, a pass holds gradients and passing results.
_FEWEST = 2  # Batch norm may refuse a single sample.


def fit_batch(engines: Sequence[Engine], inputs: Inputs, memory: float, before: Record | None) -> Record:
    """Sets `max_batch_size`, and returns what a later command passes as `before`.

    A stage keeps the chunks that it began with, and so its rounding, for as long as their grounds stay.
    """
    memory, runtime = min(ranks.gather([memory])), engines[0].runtime
    grounds = [round(memory / 1e9, 1), batch_size(inputs.values()), runtime.shards, runtime.precision]
    if not (before and before["grounds"] == grounds):
        before = {"grounds": grounds, "max_batch_size": _fitting_size(engines, inputs, memory)}
    for engine in engines:
        engine.config = engine.config.replace(max_batch_size=before["max_batch_size"])
    return before


def _fitting_size(engines: Sequence[Engine], inputs: Inputs, memory: float) -> int | None:
    """The size of the fewest even chunks that fit in `memory` bytes, or None if the whole batch does.

    It measures what a few samples save for the backward pass. Trying until memory runs out would not do: a
    CPU process is then killed, and one of several would leave the others waiting.
    """
    if (size := batch_size(inputs.values())) <= _FEWEST:
        return None
    state = sum(state_bytes(each.module, each.config, each.runtime.shards) for each in engines)
    room = (_USABLE_SHARE * memory - state) / _PEAK_FACTOR

    def saved_by(count: int) -> float:
        return ranks.largest(max(_saved_bytes(each, engines, inputs, count) for each in engines))[0]

    if (few := saved_by(_FEWEST)) * size / _FEWEST <= room:
        return None
    # Some of what is saved, such as weights cast to bf16, does not grow with the batch.
    most = _FEWEST + int((room - few) / max(saved_by(_FEWEST + 1) - few, 1)) if few <= room else 1
    return None if most >= size else math.ceil(size / math.ceil(size / most))


def settle_replicas(engines: Sequence[Engine], inputs: Inputs) -> None:
    """Spares DDP its search in each engine that uses all of its parameters."""
    for engine in engines:
        # A backbone's own loss may train other parts at each step.
        if any(getattr(part, "has_own_loss", False) for part in engine.module.modules()):
            continue
        with _trial(engine, engines, inputs, _FEWEST) as few:
            used = _leaves(engine.loss_fn(**few))
        if all(
            ranks.gather([all(each in used for each in engine.module.parameters() if each.requires_grad)])
        ):
            engine.make_static(inputs)


def _saved_bytes(engine: Engine, engines: Sequence[Engine], inputs: Inputs, count: int) -> int:
    saved: dict[int, Any] = {}  # It keeps each storage alive, so that no two have one address.

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with _trial(engine, engines, inputs, count) as few, saved_tensors_hooks(note, lambda tensor: tensor):
        engine.loss_fn(**few)
        for weight in (weight for each in engines for weight in each.module.parameters()):
            saved.pop(weight.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in saved.values())


@contextmanager
def _trial(engine: Engine, engines: Sequence[Engine], inputs: Inputs, count: int) -> Iterator[Inputs]:
    """Yields the first `count` samples, each in memory of its own, as a whole batch would be."""
    _, few, _, _ = next(chunks((), inputs, min(count, engine.config.max_batch_size or count), engine.device))
    with ExitStack() as stack:
        # A library's warnings about so small a batch would mislead.
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        for each in engines:
            stack.enter_context(each.buffers_kept())
            stack.enter_context(each.gathered())
        stack.enter_context(engine.autocast())
        yield {name: value.clone() if isinstance(value, Tensor) else value for name, value in few.items()}


def _leaves(loss: Tensor) -> set[Tensor]:
    """The tensors that would get a gradient."""
    seen, waiting = {loss.grad_fn}, [loss.grad_fn]
    while waiting:
        following = {node for node, _ in getattr(waiting.pop(), "next_functions", ())} - seen
        seen |= following
        waiting += following
    return {node.variable for node in seen if node and hasattr(node, "variable")}
