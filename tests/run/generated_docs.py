"""The parts of the docs that are made from the code. `python -m tests.run.generated_docs` renews them."""

import inspect
import json
import re
import types
from pathlib import Path
from typing import Annotated, Literal, Union, get_args, get_origin

import torch
from pydantic_core import to_jsonable_python

from dalle2_clip_adapters import CLIP
from dalle2_prior import DiffusionPrior
from dalle2_train.engine.fsdp import blocks_of
from dalle2_train.engine.memory import state_bytes
from dalle2_train.stages.cascade import with_sizes
from dalle2_train.workflow.config import RunConfig, load_preset, sections_in
from dalle2_train.workflow.resolving import fitted
from dalle2_unet import Decoder

DOCS = Path(__file__).parents[2] / "docs"
SIZES = re.compile(r"^\| Preset \| Stage \|.*?\n(?!\|)", re.DOTALL | re.MULTILINE)
SHARDED = re.compile(r"^\| Sharded stage \|.*?\n(?!\|)", re.DOTALL | re.MULTILINE)
INTRODUCTION = """# Options

Every option of `--config` and `--set`; [configs.md](configs.md) says how to give them. The defaults
apply where the preset is silent. The options under `model` are also the keywords of the Python classes.

`python -m tests.run.generated_docs` writes this page from the code.
"""
WORDS = {int: "integer", float: "number", bool: "flag", str: "text", type(None): "null"}
GPUS = 8, 16, 64, 512


def places(section=RunConfig, path="", found=None):
    found = {} if found is None else found
    found.setdefault(section, []).append(path)
    for name, field in section.model_fields.items():
        for inner in dict.fromkeys(sections_in(field.annotation)):
            index = ".N" if get_origin(field.annotation) is tuple else ""
            places(inner, f"{path}.{name}{index}".lstrip("."), found)
    return found


def title(paths):
    return ", ".join(f"`{path}`" for path in paths if path) or "The run"


def type_name(annotation, titles):
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return ", ".join(f"`{value}`" for value in arguments)
    if origin is Annotated:
        return type_name(arguments[0], titles)
    if origin in (Union, types.UnionType):
        return " or ".join(dict.fromkeys(type_name(each, titles) for each in arguments))
    if origin is tuple:
        return "[" + ", ".join("..." if each is ... else type_name(each, titles) for each in arguments) + "]"
    if origin is dict:
        return "mapping"
    if annotation in titles:
        return "[section](#" + re.sub(r"[^\w -]", "", titles[annotation].lower()).replace(" ", "-") + ")"
    return WORDS[annotation]


def default_of(field):
    if field.is_required() or (field.default is not None and any(sections_in(type(field.default)))):
        return ""
    return f"`{json.dumps(to_jsonable_python(field.get_default(call_default_factory=True)))}`"


def options_page():
    titles = {section: title(paths) for section, paths in places().items()}
    parts = [INTRODUCTION]
    for section, heading in titles.items():
        rows = ["| Option | Takes | Default | Meaning |", "|---|---|---|---|"]
        for name, field in section.model_fields.items():
            assert field.description, f"{section.__name__}.{name} has no docstring"
            meaning = " ".join(field.description.split()).replace("|", "\\|")
            rows.append(
                f"| `{name}` | {type_name(field.annotation, titles)} | {default_of(field)} | {meaning} |"
            )
        summary = inspect.cleandoc(section.__doc__ or "").partition("\n\n")[0]
        parts.append("\n\n".join(filter(None, [f"## {heading}", summary, "\n".join(rows)])) + "\n")
    return "\n".join(parts)


def stages_of(preset):
    """Each stage's label, its model without memory, and how it trains."""
    settings = load_preset(preset, from_nothing=True)
    model = settings["decoder"]["model"]
    sizes = [model["image_sizes"][0] * 4**index for index in range(len(model["unets"]))]
    settings |= {"vqgan": None, "decoder": with_sizes(settings["decoder"], sizes)}
    config = fitted(RunConfig(**settings), source=None, clip=None)
    with torch.device("meta"):
        models = {
            "clip": CLIP.from_config(config.clip.model),
            "prior": DiffusionPrior.from_config(config.prior.model),
        }
        stages = Decoder.from_config(config.decoder.model).stages
    for name, model in (models | {f"unet{stage.plan.number}": stage for stage in stages}).items():
        yield name if name in models else f"{name}, {model.plan.size[0]} px", model, config.stages[name]


def count(module):
    return sum(weight.numel() for weight in module.parameters())


def sizes_table():
    rows = [
        "| Preset | Stage | Parameters | Batch per process | Memory before activations |",
        "|---|---|--:|--:|--:|",
    ]
    for preset in "tiny", "small", "base", "paper":
        for label, model, training in stages_of(preset):
            memory = f"{state_bytes(model, training) / 1e9:.2f} GB"
            cells = preset, label, f"{count(model) / 1e6:,.1f} M", training.batch_size, memory
            rows.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(rows) + "\n"


def sharded_table():
    rows = [
        f"| Sharded stage | {' | '.join(f'{gpus} GPUs' for gpus in GPUS)} |",
        "|---|" + "--:|" * len(GPUS),
    ]
    for label, model, training in stages_of("paper"):
        blocks = sorted(map(count, blocks_of(model)))
        whole = 12 * (count(model) - sum(blocks[:-2])), 4 * count(model)
        state = state_bytes(model, training)
        cells = [" / ".join(f"{(state / gpus + each) / 1e9:.1f}" for each in whole) + " GB" for gpus in GPUS]
        rows.append(f"| {label} | {' | '.join(cells)} |")
    return "\n".join(rows) + "\n"


def pages():
    clusters = (DOCS / "clusters.md").read_text(encoding="utf-8")
    for pattern, table in (SIZES, sizes_table()), (SHARDED, sharded_table()):
        clusters, replaced = pattern.subn(table, clusters)
        assert replaced == 1
    return {DOCS / "options.md": options_page(), DOCS / "clusters.md": clusters}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
