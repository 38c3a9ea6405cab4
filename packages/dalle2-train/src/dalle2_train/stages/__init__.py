"""The stages of a run. Each is one module, which names its `StageSpec` as `SPEC`."""

from importlib import import_module

from .spec import StageSpec

# In the order in which they train. To add a stage, write its module and name it here.
_MODULES = ("clip", "prior", "autoencoder", "decoder")

SPECS: dict[str, type[StageSpec]] = {
    spec.name: spec for spec in (import_module(f".{module}", __name__).SPEC for module in _MODULES)
}
