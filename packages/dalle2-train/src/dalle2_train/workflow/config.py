"""The config of a run, and the layers of plain nested options from which it is merged."""

import copy
import json
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, get_args, get_origin

import yaml
from pydantic import Field, create_model

from dalle2_data.files.text import decode_text
from diffusion_core.config import Config
from diffusion_core.errors import ConfigError, unknown_name
from diffusion_core.files import PathLike

from ..stages import SPECS
from ..stages.spec import RunOptions, Settings

Section = TypeVar("Section", bound=Config)

MAX_FILE_BYTES = 1 << 20
# 10.000 is ten thousand in much of the world. It stays text, and is refused where an integer is expected.
_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.000")
NO_PRESET = "none"
# These have no models of their own, and train those of --from.
FINETUNE, FINETUNE_LARGE, ADAPT, ADAPT_GPU, DISTILL, DISTILL_LARGE = TUNING_PRESETS = (
    "finetune",
    "finetune-large",
    "adapt",
    "adapt-gpu",
    "distill",
    "distill-large",
)
TINY, COLLECTION = "tiny", "collection"
_BENEATH = {FINETUNE_LARGE: FINETUNE, COLLECTION: TINY}
_VARIANTS = "from_nothing", "with_adamw"
PRESETS = {path.stem: path for path in sorted(Path(__file__).with_name("presets").glob("*.yaml"))}

if TYPE_CHECKING:
    RunConfig = RunOptions
else:
    RunConfig = create_model(
        "RunConfig",
        __base__=RunOptions,
        __module__=__name__,
        __doc__="A preset, fitted to the data and the device, with the user's options on top.",
        **{name: (spec | None, Field(None, description=spec.__doc__)) for name, spec in SPECS.items()},
    )


def sections_in(annotation: Any) -> Iterator[type[Config]]:
    """The config classes that an option's type holds."""
    if get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, Config):
        yield annotation
    for argument in get_args(annotation):
        yield from sections_in(argument)


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which YAML would keep the last, and aliases, which can explode."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise yaml.YAMLError(f"aliases are not supported {self.peek_event().start_mark}")
        return super().compose_node(parent, index)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, value in node.value:
            if value.tag == "tag:yaml.org,2002:null" and not value.value:
                warnings.warn(
                    f"{key.value!r} in line {key.start_mark.line + 1} of the options has no value, so it is "
                    "turned off. If you mean that, write null; else remove it, or check the indentation.",
                    stacklevel=1,
                )
            if str(key.value) in seen:
                raise yaml.YAMLError(f"{key.value!r} is given twice {key.start_mark}")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        # YAML 1.1 reads 010 as 8, 1:30 as 90 and 2024-01-01 as a date, and 1e-3 as no number.
        if kind is yaml.ScalarNode and implicit[0]:
            if re.fullmatch(r"[-+]?(0\d+|\d[\d_]*[:-]\d.*)", value) or _THOUSANDS.fullmatch(value):
                return self.DEFAULT_SCALAR_TAG
            if re.fullmatch(r"[-+]?\d+\.?\d*[eE][-+]?\d+", value):
                return "tag:yaml.org,2002:float"
        return super().resolve(kind, value, implicit)


def read_settings(file: PathLike) -> Settings:
    """A YAML or JSON file of options."""
    path = Path(file).expanduser()
    if not path.is_file():
        raise ConfigError(f"{path} is not a file. Check the path.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ConfigError(f"{path} is larger than 1 MiB, so it is no config. Check the path.")
    try:
        text = decode_text(path.read_bytes()).replace("\xa0", " ")
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
    except ValueError as error:
        raise ConfigError(f"Cannot read {path}: {error}.") from None
    try:
        settings = json.loads(
            text,
            object_pairs_hook=lambda pairs: _once_each(pairs, path),
            parse_float=lambda number: number if _THOUSANDS.fullmatch(number) else float(number),
        )
    except ConfigError:
        raise
    except (ValueError, RecursionError) as error:
        if path.suffix.lower() == ".json":
            near = text[getattr(error, "pos", 0) :][:30]
            raise ConfigError(
                f"{path} is not valid JSON: {error}, at {near!r}. It allows no comments or trailing commas."
            ) from None
        settings = _parse(text, path)
    if not isinstance(settings, dict):
        raise ConfigError(f"{path} should be YAML or JSON that holds keys and values, such as `seed: 1`.")
    return settings


def load_preset(name: str, **variants: bool) -> Settings:
    """Each of the `_VARIANTS` that is asked for, and that the preset has, lies on top of it."""
    if name not in (names := [*PRESETS, NO_PRESET]):
        raise ConfigError(f"There is an {unknown_name('preset', name, names)}")
    beneath = load_preset(_BENEATH[name]) if name in _BENEATH else {}
    own = {"preset": name} | ({} if name == NO_PRESET else read_settings(PRESETS[name]))
    further = {variant: own.pop(variant, {}) for variant in _VARIANTS}
    for layer in own, *(further[variant] for variant, wanted in variants.items() if wanted):
        beneath = merged(without_replaced(beneath, merged(beneath, layer)), layer)
    return beneath


def has_variants(name: str) -> bool:
    return load_preset(name) != load_preset(name, **dict.fromkeys(_VARIANTS, True))


def parse_assignment(text: str) -> Settings:
    """`prior.train.lr=1e-3` as nested settings."""
    path, equals, value = text.partition("=")
    if not equals or not path.strip():
        raise ConfigError(f"--set {text} should be KEY=VALUE, such as prior.train.lr=1e-3.")
    return nested(path.strip(), _parse(value, f"--set {text}"))


def with_assignments(section: Section, name: str, assignments: Iterable[str]) -> Section:
    """For a command that reads only the section `name` of a run's options."""
    settings = section.model_dump()
    for text in assignments:
        layer = parse_assignment(text)
        if name not in layer:
            raise ConfigError(f"--set {text} does not apply. Here each key starts with `{name}.`.")
        settings = merged(settings, layer[name])
    return type(section).model_validate(settings)


def check_readings(given: Any, read: Any, path: str = "") -> None:
    """Refuses what pydantic would take for a number, but hardly was one. `read` is the validated config."""
    if isinstance(given, list) and isinstance(read, list):
        given, read = dict(enumerate(given)), dict(enumerate(read))
    if isinstance(given, dict) and isinstance(read, dict):
        for key in given.keys() & read.keys():
            check_readings(given[key], read[key], f"{path}.{key}" if path else key)
    elif isinstance(given, bool) and type(read) in (int, float):
        raise ConfigError(f"{path} is {str(given).lower()}, but should be a number.")
    elif isinstance(given, str) and type(read) is int and _THOUSANDS.fullmatch(given):
        raise ConfigError(f"{path} is {given}, which is ambiguous. Write {read} or {read}000.")


def _once_each(pairs: list[tuple[str, Any]], source: object) -> Settings:
    settings: Settings = {}
    for key, value in pairs:
        if key in settings:
            raise ConfigError(f"{source} gives {key!r} twice. Keep one.")
        settings[key] = value
    return settings


def _parse(text: str, source: object) -> Any:
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{source} is not valid YAML: {' '.join(str(error).split())}") from None


def nested(path: str, value: Any) -> Settings:
    """Settings that hold only `value`, at a dotted path."""
    key, dot, rest = path.partition(".")
    return {key: nested(rest, value) if dot else value}


def from_paths(values: Mapping[str, Any]) -> Settings:
    """Settings from dotted paths. `None` is left out."""
    return merged({}, *(nested(path, value) for path, value in values.items() if value is not None))


def lookup(settings: Any, path: str) -> Any:
    """The value at a dotted path, or `None`."""
    for key in path.split("."):
        settings = settings.get(key) if isinstance(settings, dict) else None
    return settings


def trainings(settings: Settings) -> list[Settings]:
    """The `train` options of every stage, to change in place."""
    sections = [lookup(settings, f"{name}.train") for name in SPECS]
    found = [each for section in sections for each in (section if isinstance(section, list) else [section])]
    return [each for each in found if isinstance(each, dict)]


def merged(base: Any, *layers: Any) -> Any:
    """A copy of `base` with each layer on top."""
    result = copy.deepcopy(base)
    for layer in layers:
        if isinstance(layer, Mapping) and isinstance(result, dict):
            result |= {key: merged(result.get(key), value) for key, value in layer.items()}
        elif isinstance(layer, Mapping) and isinstance(result, list):
            result = _merged_entries(result, layer)
        else:
            result = copy.deepcopy(layer)
    return result


def without_replaced(base: Any, final: Any) -> Any:
    """`base` without the options of each network that has another `kind` in `final`."""
    if isinstance(base, list) and isinstance(final, list) and len(base) == len(final):
        return list(map(without_replaced, base, final))
    if not (isinstance(base, dict) and isinstance(final, dict)):
        return base
    if base.get("kind") != final.get("kind"):
        return {}
    return {key: without_replaced(value, final.get(key)) for key, value in base.items()}


def differences(old: Any, new: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """The dotted path, old value and new value of each option that differs."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from differences(old.get(key), new.get(key), f"{path}.{key}" if path else key)
    elif old != new:
        yield path, old, new


def _merged_entries(entries: list[Any], layer: Mapping[Any, Any]) -> list[Any]:
    """A name changes every entry, and then a number that entry, whatever the order of the keys."""
    for key, value in sorted(layer.items(), key=lambda item: str(item[0]).isdecimal()):
        if not str(key).isdecimal():
            entries = [merged(entry, {key: value}) for entry in entries]
        elif int(key) < len(entries):
            entries[int(key)] = merged(entries[int(key)], value)
        else:
            raise ConfigError(f"An option names entry {key} of a list of {len(entries)}. Count from 0.")
    return entries
