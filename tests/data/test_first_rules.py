"""A run that version 0.1 began must find the same samples. The fingerprints here are that version's own."""

import pytest

from dalle2_data import open_source
from dalle2_data.embeddings.writing import write_embeddings

from .layouts import FLAT, NO_CAPTIONS, NS, ONE_CAPTION, SHARDS, TWO_CAPTIONS, each, images, shard
from .numbered import embed, write_files

LAYOUTS = ONE_CAPTION | TWO_CAPTIONS | SHARDS | {name: files for name, (files, _) in NO_CAPTIONS.items()}
LAYOUTS["repeats"] = images("30_cat/{}.png") | images("40_dog/{}.png")
LAYOUTS["SVG"] = FLAT | each("a{}.txt") | {"b.svg": "<svg/>", "b.txt": "a drawing"}
CHANGED = {
    "COCO": "e2e6a38cfcc8afae",
    "fill50k": "8e154192018a18b4",
    "CUB": "ebe4a6c5ee2dcafd",
    "LLaVA": "0cb0e2fadcf67151",
    "Flickr8k": "f54e6c908ae5e371",
    "repeats": "05c7864aa4ab9036",
    "SVG": "c85677c324c94135",
    "class numbers": "7a3bd53c5bb5078a",
    "boxes beside": "1814e8cc2a5710b3",
    "arrays printed in a CSV": "bb3f75c3e8669485",
    "a column of splits": "98189833bc70268a",
    "a table for some and files for the rest": "f2de06318763662e",
    "labels do not hide captions": "5e82b29dda3a2044",
    "two kinds of file beside": "c85677c324c94135",
    "the first dot": "46ddd6abf9190a2f",
    "masks": "1b5d153d44941a0d",
    "a prompt": "4ecfd4b4796e3ccb",
}
UNCHANGED = {
    "a partial download": "6fc959aec61d8b73",
    "ControlNet on the Hub": "3e02b0c21cd4360e",
    "a phone's two formats": "c85677c324c94135",
    "an album's records": "09c9d438ac18adeb",
}


def write(folder, layout):
    """Names stand in for the images, whose encoding could change with Pillow's version."""
    files = {name: name if name.endswith(".png") else content for name, content in LAYOUTS[layout].items()}
    return shard(folder, files) if layout in SHARDS else write_files(folder, files)


@pytest.mark.parametrize("layout", [*CHANGED, *UNCHANGED])
def test_the_first_rules_find_what_they_always_did(tmp_path, layout):
    data, fingerprint = write(tmp_path, layout), (CHANGED | UNCHANGED)[layout]
    assert open_source(data, rules=1, max_bad_share=1).fingerprint == fingerprint
    assert (open_source(data).fingerprint == fingerprint) == (layout in UNCHANGED)


def test_embeddings_select_the_rules_that_they_were_written_under(tmp_path):
    data = write_files(tmp_path / "data", ONE_CAPTION["fill50k"])
    write_embeddings(open_source(data, rules=1), tmp_path / "stored", embed, "clip", image_size=4)
    batch = next(open_source(data, image_embeddings=tmp_path / "stored").scan(8))
    assert batch.image_embed[:, 0].tolist() == [*range(900, 904), *NS]
