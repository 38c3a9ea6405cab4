"""The public surface, one promise a line. `python -m tests.release.surface` adds new ones to the list."""

import importlib
import inspect
import json
from collections.abc import Iterator
from pathlib import Path

import typer.main
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from dalle2_train import cli
from dalle2_train.pipeline.sampling import Options
from dalle2_train.trainers.options import KEYWORDS as TRAINER_KEYWORDS
from dalle2_train.workflow.config import RunConfig, sections_in
from diffusion_core.versions import DISTRIBUTIONS

from .projects import PACKAGES, PROJECTS

LIST = Path(__file__).with_name("surface.txt")
SPECIAL_METHODS = {"__call__", "__iter__", "__len__", "__getitem__"}
BUILT_ONLY_BY_US = {"dalle2_data.Source", "dalle2_data.Stream"}


def is_ours(thing):
    return getattr(thing, "__module__", "").partition(".")[0] in DISTRIBUTIONS


def shown(value):
    """Without addresses or anything else that differs between machines."""
    return json.dumps(to_jsonable_python(value, fallback=lambda other: getattr(other, "__name__", "...")))


def parameters(path, function) -> Iterator[str]:
    given = [each for name, each in inspect.signature(function).parameters.items() if name != "self"]
    for place, each in enumerate(given, start=1):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{path}({'*' if each.kind is each.VAR_POSITIONAL else '**'})"
            continue
        name = {each.KEYWORD_ONLY: each.name, each.POSITIONAL_ONLY: f"#{place}"}.get(each.kind)
        default = "" if each.default is each.empty else f"={shown(each.default)}"
        yield f"{path}({name or f'#{place} {each.name}'}{default})"


def keys(section, prefix="") -> Iterator[str]:
    for name, field in section.model_fields.items():
        key, inner = prefix + (field.alias or name), list(sections_in(field.annotation))
        plain = not (field.is_required() or inner)
        yield f"{key}={shown(field.get_default(call_default_factory=True))}" if plain else key
        for each in inner:
            yield from keys(each, f"{key}.")


def members(path, cls) -> Iterator[str]:
    if issubclass(cls, BaseModel):
        yield from (f"{path}({key})" for key in keys(cls))
    elif hasattr(cls, "_fields"):
        yield from parameters(path, cls)
    elif is_ours(cls.__init__) and path not in BUILT_ONLY_BY_US:
        yield from parameters(path, cls.__init__)
    if config := getattr(cls, "config_class", None):
        yield from (f"{path}.config.{key}" for key in keys(config))
    for name in {name for base in filter(is_ours, cls.__mro__) for name in vars(base)}:
        if (name.startswith("_") and name not in SPECIAL_METHODS) or hasattr(BaseModel, name):
            continue
        yield f"{path}.{name}"
        if inspect.isroutine(member := getattr(cls, name, None)) and is_ours(member):
            yield from parameters(f"{path}.{name}", member)


def names() -> Iterator[str]:
    for package in map(importlib.import_module, DISTRIBUTIONS):
        for name in package.__all__:
            path, thing = f"{package.__name__}.{name}", getattr(package, name)
            yield path
            yield from members(path, thing) if inspect.isclass(thing) else parameters(path, thing)
    yield from (f"drawing option {name}" for name in Options.__annotations__)
    yield from (f"trainer option {name}" for name in TRAINER_KEYWORDS)


def flags(path, command) -> Iterator[str]:
    yield path
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    yield from (f"{path} #{place} {each.name.upper()}" for place, each in enumerate(arguments, start=1))
    for each in command.params:
        if each not in arguments:
            default = " (required)" if each.required else f"={shown(each.default)}"
            yield from (f"{path} {flag}{default}" for flag in (*each.opts, *each.secondary_opts))
    for name, inner in getattr(command, "commands", {}).items():
        yield from flags(f"{path} {name}", inner)


def surface():
    presets = PACKAGES.glob("dalle2-train/src/dalle2_train/workflow/presets/*.yaml")
    return {
        *names(),
        *flags("command dalle2-train", typer.main.get_command(cli.app)),
        *flags("command dream", typer.main.get_command(cli.dream_app)),
        *(f"run option {key}" for key in keys(RunConfig)),
        *(f"preset {path.stem}" for path in presets),
        *(f"extra {project.name}[{extra}]" for project in PROJECTS for extra in project.extras),
    }


def promised():
    return set(LIST.read_text(encoding="utf-8").splitlines()) if LIST.exists() else set()


if __name__ == "__main__":
    LIST.write_text("".join(f"{line}\n" for line in sorted(promised() | surface())), encoding="utf-8")
