"""Data sets that are Python objects."""

import io
import itertools
import json
import random

import datasets
import numpy as np
import pytest
import torch
import webdataset as wds
from PIL import Image
from torch.utils.data import DataLoader, Subset
from torchvision.datasets import ImageFolder

from dalle2_data import open_source
from dalle2_data.embeddings.writing import write_embeddings
from dalle2_data.objects import store
from dalle2_data.stats import collect_stats
from diffusion_core import CheckpointError, InputError

from .numbered import embed, encoded_image, numbers_of, scanned, take, write_files, write_shards

COUNT = 24
ALL = list(range(COUNT))


def pil(number):
    return Image.open(io.BytesIO(encoded_image(number, (8, 6))))


def tensor(number):
    return torch.tensor(np.array(pil(number))).permute(2, 0, 1)


def pairs(image=pil, count=COUNT):
    return [(image(n), f"sample {n}") for n in range(count)]


class Computed:
    def __init__(self, item):
        self.item = item

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return self.item(index)


def hugging_face(**columns):
    columns = columns or {"text": [f"sample {n}" for n in ALL]}
    images = [{"bytes": encoded_image(n), "path": None} for n in ALL]
    return datasets.Dataset.from_dict({"photo": images, **columns}).cast_column("photo", datasets.Image())


def pipeline(folder, **options):
    write_shards(folder, [COUNT], json=lambda n: json.dumps({"caption": f"sample {n}"}).encode())
    return wds.WebDataset(str(folder / "00000.tar"), shardshuffle=False, **options)


def noisy(number):
    image = tensor(number)
    image[2] = torch.randint(256, ()) // 2 + random.randrange(64) + np.random.randint(64)
    return image, f"view {random.randrange(1000)} of {number}"


KINDS = {
    "PIL": lambda _: pairs(),
    "uint8": lambda _: pairs(tensor),
    "0 to 1": lambda _: pairs(lambda n: tensor(n) / 255),
    "-1 to 1": lambda _: pairs(lambda n: tensor(n) / 127.5 - 1),
    "0 to 255": lambda _: pairs(lambda n: tensor(n).double()),
    "channels last": lambda _: pairs(lambda n: np.array(pil(n))),
    "files": lambda folder: pairs(lambda n: write_files(folder, {f"{n}.png": encoded_image(n)}) / f"{n}.png"),
    "dictionaries": lambda _: Computed(lambda n: {"id": "x", "image": pil(n), "Caption": f"sample {n}"}),
    "random transforms": lambda _: Computed(noisy),
    "generator": lambda _: (pair for pair in pairs()),
    "DataFrame": lambda _: hugging_face().to_pandas(),
    "Dataset": lambda _: hugging_face(),
    "Dataset of tensors": lambda _: hugging_face().with_format("torch"),
    "Dataset with a transform": lambda _: hugging_face().with_transform(lambda batch: batch),
    "DatasetDict": lambda _: datasets.DatasetDict(test=hugging_face().take(2), train=hugging_face()),
    "IterableDataset": lambda _: hugging_face().to_iterable_dataset(3).shuffle(),
    "undecoded": lambda _: (
        hugging_face().cast_column("photo", datasets.Image(decode=False)).to_iterable_dataset()
    ),
    "ClassLabel": lambda _: hugging_face(kind=[f"sample_{n}" for n in ALL]).class_encode_column("kind"),
    "pipeline": lambda folder: pipeline(folder).shuffle(100),
    "pipeline of tuples": lambda folder: pipeline(folder).shuffle(100).to_tuple("png", "txt"),
    "decoded pipeline": lambda folder: pipeline(folder).decode("rgb").to_tuple("png", "json"),
    "JSON captions": lambda folder: pipeline(folder).map(lambda s: {"png": s["png"], "json": s["json"]}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_embeds_splits_and_resumes_exactly(tmp_path, kind):
    source = open_source(KINDS[kind](tmp_path))
    assert sorted(scanned(source)) == ALL and source.has_captions and source.problems == []
    assert len(collect_stats(source).sizes) == COUNT
    write_embeddings(source, tmp_path / "stored", embed, "clip", image_size=4)
    options = {"image_size": 4, "embeddings": tmp_path / "stored"}
    stream = source.split(4)[0].stream(5, workers=2, **options)
    take(stream, 2)
    state = stream.state_dict()

    torch.manual_seed(random.randrange(1000))
    rest, held = open_source(KINDS[kind](tmp_path)).split(4)
    resumed = rest.stream(5, **options)
    resumed.load_state_dict(state)
    for batch, expected in zip(take(resumed, 5), take(stream, 5), strict=True):
        assert torch.equal(batch.images, expected.images) and batch.captions == expected.captions
        assert numbers_of([batch]) == numbers_of([expected])
    ranks = [take(rest.stream(5, rank=r, world_size=2, embeddings=tmp_path / "stored"), 2) for r in (0, 1)]
    assert sorted(numbers_of(ranks[0] + ranks[1]) + scanned(held)) == ALL


def test_images_alone_have_no_captions():
    for data in [pil(n) for n in ALL], torch.stack([tensor(n) for n in ALL]), hugging_face(width=ALL):
        source = open_source(data)
        assert not source.has_captions and scanned(source) == ALL
    assert not open_source([(pil(0), 7)], captions="none").has_captions


def test_torchvision_labels_become_their_class_names(tmp_path):
    folder = ImageFolder(write_files(tmp_path, {f"sample_{n}/a.png": encoded_image(n) for n in (3, 10, 2)}))
    assert next(open_source(Subset(folder, [0, 2])).scan(9)).captions == ["sample 10", "sample 3"]
    with pytest.raises(InputError, match="name of the class"):
        open_source(ImageFolder(tmp_path, target_transform=lambda label: 2 - label))


def test_each_of_several_captions_is_a_sample_on_one_side_of_the_split():
    source = open_source(hugging_face(captions=[[f"a {n}", f"the {n}"] for n in ALL]))
    rest, held = map(scanned, source.split(5))
    assert sorted(rest + held) == sorted(ALL * 2) and not set(rest) & set(held)


def test_the_range_is_that_of_the_data_set_and_not_of_one_image():
    data = [torch.full((3, 8, 8), value) for value in (-1.0, 0.0, 1.0)]
    levels = next(open_source(data).scan(3, image_size=4)).images[:, 0, 0, 0]
    assert levels.tolist() == pytest.approx([0, 0.5, 1], abs=0.003)


def test_opening_reads_few_items_and_leaves_the_random_state_alone():
    class Large(Computed):
        def __len__(self):
            return 100_000

    read = []
    assert open_source(Large(lambda n: read.append(n) or (pil(n % 999), "x"))).count == 100_000
    assert len(read) < 200
    before = torch.get_rng_state(), random.getstate()
    open_source(Computed(noisy))
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()


def test_a_data_set_that_ignores_its_index_is_never_mispaired_and_cannot_resume(tmp_path):
    generator = np.random.default_rng(0)
    data = Computed(lambda _: pairs()[generator.integers(COUNT)])
    source = open_source(data)
    write_embeddings(source, tmp_path, embed, "clip", image_size=4)
    assert len(scanned(source, embeddings=tmp_path)) == COUNT
    with pytest.raises(CheckpointError, match="other data"):
        open_source(data).stream(4).load_state_dict(source.stream(4).state_dict())
    with pytest.raises(InputError, match="other data"):
        scanned(open_source(data), embeddings=tmp_path)


def test_a_pipeline_that_gives_other_samples_each_time_is_refused_on_resuming(tmp_path):
    data = pipeline(tmp_path).shuffle(100).with_epoch(COUNT // 2)
    state = open_source(data).stream(4).state_dict()
    with pytest.raises(CheckpointError, match="other data"):
        open_source(data).stream(4).load_state_dict(state)


def test_a_change_that_the_fingerprint_misses_is_caught_at_its_embedding(tmp_path):
    data = pairs(count=200)
    source = open_source(data)
    write_embeddings(source, tmp_path, embed, "clip", image_size=4)
    assert (
        len({source.fingerprint, *(open_source(other).fingerprint for other in (data[1:], data[::-1]))}) == 3
    )
    data[1] = (pil(77), "sample 1")
    with pytest.raises(InputError, match="item 1 is not the sample"):
        scanned(open_source(data), embeddings=tmp_path)


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: (data[n] for n in ALL)])
def test_bad_items_are_skipped_and_named(wrap):
    bad = {0: (None, "sample 0"), 1: (pil(1), " "), 2: (torch.full((3, 8, 8), torch.nan), "sample 2")}
    source = open_source(wrap(Computed(lambda n: bad.get(n) or pairs()[n])))
    assert sorted(scanned(source)) == ALL[3:]
    assert [line.partition(":")[0] for line in source.problems] == ["item 0", "item 1", "item 2"]


def test_every_rank_reads_the_whole_pipeline(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for options in {}, {"nodesplitter": wds.split_by_node}:
        assert sorted(scanned(open_source(pipeline(tmp_path, **options)))) == ALL


REFUSED = {
    "resampled": (lambda folder: pipeline(folder, resampled=True), "endless"),
    "repeated": (lambda folder: pipeline(folder).repeat(), "endless"),
    "cycle": (lambda _: itertools.cycle(pairs()), "endless"),
    "batched pipeline": (lambda folder: pipeline(folder).to_tuple("png", "txt").batched(4), "not a batch"),
    "DataLoader": (lambda _: DataLoader(pairs(tensor), 4), "not a batch"),
    "normalised": (lambda _: pairs(lambda n: (tensor(n) / 255 - 0.45) / 0.22), "Remove the normalisation"),
    "numbers": (lambda _: [(pil(0), 3)], "name of the class"),
    "swapped": (lambda _: [("a dog", pil(0))], "where an image should be"),
    "two texts": (
        lambda _: hugging_face(en=["a"] * COUNT, de=["b"] * COUNT),
        r"\['en', 'de'\] holds the cap",
    ),
    "two images": (lambda _: [{"before": pil(0), "after": pil(1)}], "holds the image"),
    "no split": (lambda _: datasets.DatasetDict(a=hugging_face(), b=hugging_face()), "no 'train' split"),
    "empty": (lambda _: hugging_face().select([]), "no readable items"),
    "empty list": (lambda _: [], "no readable items"),
    "no data": (lambda _: 3, "Give a path"),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_what_cannot_be_read_safely_is_refused_with_its_cause(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(store, "MAX_REPEATS", 50)
    make, message = REFUSED[kind]
    with pytest.raises(InputError, match=message):
        open_source(make(tmp_path))


def test_paths_of_shards_may_still_come_from_a_generator(tmp_path):
    numbers = write_shards(tmp_path, [2, 3])
    assert sorted(scanned(open_source(tmp_path.glob("*.tar")))) == numbers
