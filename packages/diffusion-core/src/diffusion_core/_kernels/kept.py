"""Weights in the form that multiplies fastest, which is kept from one call of `sample` to the next."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from threading import Lock
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..ranks import distributed

TensorMap = Callable[[Tensor], Tensor]

KEPT_BYTES = 1536 * 2**20
# A larger network keeps nothing: the few kernels that would fit save little time, and add to the peak.
_LARGEST_NETWORK = 2304 * 2**20
# The processes of a training job share their machine's memory, and sample only now and then.
_KEPT_BY_ONE_OF_MANY = 64 * 2**20


class _Form(NamedTuple):
    apply: TensorMap
    purpose: object  # All that it depends on besides the weights, such as the shape of the input.
    size: int  # In bytes.
    fingerprint: Tensor


# The forms that no call is using, oldest first. They stand apart from their layers, so that a copy or a
# pickle of a model has none, and they go when their layers do.
_idle: WeakKeyDictionary[nn.Module, _Form] = WeakKeyDictionary()
_idle_lock = Lock()


class Kept:
    """The forms that one call uses. Which layers get one does not depend on the calls before it."""

    def __init__(self, layers: set[nn.Module], limit: int) -> None:
        self.layers, self.limit, self.used = layers, limit, 0
        # For preparing. Fresh memory for each large kernel would cost more in page faults than the work does.
        self.scratch = torch.empty(0, dtype=torch.float32, device="cpu")
        self.forms: dict[nn.Module, _Form] = {}
        self.states: dict[nn.Module, object] = {}

    def form(
        self, layer: Any, purpose: object, size: int, prepare: Callable[[], TensorMap]
    ) -> TensorMap | None:
        """What `prepare` gives for the layer's present weights, if there is room for its `size` in bytes."""
        # Within a call, versions show a change. Tensors made in inference mode have none.
        versions = [(id(each), each.is_inference() or each._version) for each in _weights(layer)]
        if self.states.get(layer) != (state := (purpose, versions)):
            self._renew(layer, purpose, size, prepare)
            self.states[layer] = state
        return self.forms[layer].apply if layer in self.forms else None

    def _renew(self, layer: nn.Module, purpose: object, size: int, prepare: Callable[[], TensorMap]) -> None:
        with _idle_lock:
            form = _idle.pop(layer, None)
        if layer in self.forms:
            form = self.forms.pop(layer)
            self.used -= form.size
        if self.used + size > self.limit:
            return
        self.used += size
        fingerprint = _fingerprint(*_weights(layer))
        if not (form and form.purpose == purpose and form.fingerprint.equal(fingerprint)):
            del form  # Its memory can serve the new one.
            _shrink_idle(self.limit - self.used)
            form = _Form(prepare(), purpose, size, fingerprint)
        self.forms[layer] = form


_current: ContextVar[Kept | None] = ContextVar("fixed_kernels", default=None)


@contextmanager
def fixed_kernels(module: nn.Module, *, limit: int | None = None) -> Iterator[None]:
    """In this thread, let the layers of `module` keep their weights in the form that is fastest.

    Torch otherwise repacks them at every call, which for wide layers takes longer than multiplying.
    All networks together keep `limit` bytes at most, and those that sampled longest ago give way.
    """
    if limit is None:
        limit = KEPT_BYTES if sum(each.nbytes for each in module.parameters()) <= _LARGEST_NETWORK else 0
        limit = min(limit, _KEPT_BY_ONE_OF_MANY) if distributed() else limit
    # peft merges an adapter into its base layer through `.data`, which leaves the version as it is.
    layers = {layer for name, layer in module.named_modules() if not name.endswith("base_layer")}
    token = _current.set(kept := Kept(layers, limit))
    try:
        yield
    finally:
        _current.reset(token)
        with _idle_lock:
            _idle.update(kept.forms)
        _shrink_idle(KEPT_BYTES)  # Other threads may have left theirs in the meantime.


def keeper_of(layer: nn.Module) -> Kept | None:
    """What keeps the forms of this layer, if it is sampling with weights of its own."""
    kept = _current.get()
    if kept and layer in kept.layers and not torch.is_grad_enabled() and type(layer.weight) is nn.Parameter:
        return kept
    return None


def _shrink_idle(size: int) -> None:
    with _idle_lock:
        excess = sum(form.size for form in _idle.values()) - size
        for layer in list(_idle):
            if excess > 0:
                excess -= _idle.pop(layer).size


def _weights(layer: Any) -> tuple[Tensor, ...]:
    return (layer.weight,) if layer.bias is None else (layer.weight, layer.bias)


def _fingerprint(weight: Tensor, *bias: Tensor) -> Tensor:
    """The response to a fixed random input (Freivalds, 1977), which misses only what rounding would hide.

    Between calls, versions prove nothing: EMA libraries write through `.data`, and NumPy shares memory.
    """
    rows = weight.flatten(1)
    return torch.cat((rows @ _probe(rows.shape[1]), *bias))


@lru_cache(maxsize=128)
def _probe(length: int) -> Tensor:
    probe = torch.empty(length, dtype=torch.float32, device="cpu")
    return probe.uniform_(1, 2, generator=torch.Generator().manual_seed(0))
