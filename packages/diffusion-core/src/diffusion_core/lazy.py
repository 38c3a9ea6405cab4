"""Exports that are imported on first use, so that light callers never wait for torch."""

import ast
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any


def lazy_exports(package: str) -> Callable[[str], Any]:
    """A module-level `__getattr__` for `package`, which also gives its `__all__`.

    The exports are listed once, where type checkers read them: as `from .module import Name as Name`
    under `if TYPE_CHECKING`.
    """
    nodes = ast.walk(ast.parse(inspect.getsource(sys.modules[package])))
    imports = (node for node in nodes if isinstance(node, ast.ImportFrom))
    exports = {each.name: f".{node.module}" for node in imports for each in node.names if each.asname}

    def resolve(name: str) -> Any:
        if name == "__all__":
            return sorted(exports)
        if name not in exports:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(exports[name], package), name)

    return resolve
