"""The torch data sets that scripts written for the predecessor use."""

import pickle
from itertools import islice

import numpy as np
import pytest
import torch
import webdataset as wds
from torch.utils.data import DataLoader

from dalle2_data import (
    ImageEmbeddingDataset,
    create_image_embedding_dataloader,
    get_reader,
    make_splits,
)
from dalle2_data.datasets import prior as reading
from diffusion_core import InputError

from . import numbered

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture
def data(tmp_path):
    numbers = numbered.write_shards(tmp_path, [20, 13, 10], json=lambda n: b'{"exif": null}')
    numbered.write_shard_arrays(tmp_path / "images", [20, 13, 10])
    numbered.write_shard_arrays(tmp_path / "texts", [20, 13, 10], mark=2)
    return tmp_path, numbers


def loader(folder, workers=0, **options):
    folders = {"img_embeddings_url": folder / "images", "text_embeddings_url": folder / "texts"}
    options = {"index_width": 4, "extra_keys": ["txt"], **folders, **options}
    return create_image_embedding_dataloader(f"{folder}/{{00000..00002}}.tar", workers, 4, **options)


def batches_of(loader):
    batches = []
    for images, embeds, captions in loader:
        batches.append(numbered.spelled(images))
        assert embeds["img"][:, :2].tolist() == [[n, 1] for n in batches[-1]]
        assert embeds["text"][:, :2].tolist() == [[n, 2] for n in batches[-1]]
        assert captions == [f"sample {n}" for n in batches[-1]]
    return batches


def flat(batches):
    return [number for batch in batches for number in batch]


@pytest.mark.parametrize("workers", [0, 2, 4])
def test_each_sample_once_and_a_new_order_each_pass(data, workers):
    shuffled = loader(data[0], workers, shuffle_num=100)
    first, second = flat(batches_of(shuffled)), flat(batches_of(shuffled))
    assert sorted(first) == sorted(second) == data[1] and first != second
    shuffled.dataset.set_epoch(1)
    assert flat(batches_of(shuffled)) == second


@pytest.mark.parametrize(("world_size", "workers"), [(8, 0), (2, 4)])
def test_ranks_get_equal_shares_and_the_remainder_changes(data, world_size, workers):
    ranks = [
        loader(data[0], workers, rank=r, world_size=world_size, shuffle_shards=False)
        for r in range(world_size)
    ]
    passes = [[batches_of(rank) for rank in ranks] for _ in range(2)]
    assert len({len(batches) for batches in passes[0]}) == 1
    first, second = (set(flat(flat(one_pass))) for one_pass in passes)
    assert len(first) == len(second) == 43 - 43 % world_size and first != second


def test_gaps_are_skipped_alone_and_filled_among_ranks(data):
    rows = numbered.embeddings(range(20))
    rows[:6] = 0
    np.save(data[0] / "images/img_emb_0.npy", rows)
    assert sorted(flat(batches_of(loader(data[0])))) == data[1][6:]
    ranks = [flat(batches_of(loader(data[0], rank=rank, world_size=3))) for rank in range(3)]
    assert {len(numbers) for numbers in ranks} == {14} and min(flat(ranks)) == 6


def test_resampling_is_endless_and_seeded(data):
    def order(seed):
        return flat(batches_of(islice(loader(data[0], resample_shards=True, shuffle_num=9, seed=seed), 30)))

    assert len(order(0)) == 120 and order(0) == order(0) != order(1)


def test_items_and_older_keywords(data):
    folder = data[0]
    options = {"embedding_folder_url": folder / "images", "shard_width": 5, "shuffle_shards": False}
    dataset = ImageEmbeddingDataset(str(folder / "00001.tar"), extra_keys=["json", "__key__"], **options)
    image, embeds, record, key = next(iter(dataset))
    number = image.getpixel((0, 0))[0]
    assert list(embeds) == ["img"] and embeds["img"][0] == number
    assert (record, key) == ({"exif": None}, f"00001{number - 100:04d}")
    older = create_image_embedding_dataloader(
        folder, 0, 2, embeddings_url=folder / "images", img_preproc=np.array
    )
    assert next(iter(older))[0].shape == (2, 8, 8, 3)
    with pytest.raises(InputError, match="Did you mean 'txt'"):
        ImageEmbeddingDataset(folder, extra_keys=["text"])


def test_an_unreadable_embedding_file_goes_to_the_handler(data):
    (data[0] / "images/img_emb_1.npy").write_bytes(b"junk")
    with pytest.raises(InputError, match=r"img_emb_1\.npy"):
        loader(data[0])
    heard = []
    numbers = flat(batches_of(loader(data[0], handler=lambda error: heard.append(error) or True)))
    assert sorted(numbers) == [n for n in data[1] if n // 100 != 1] and "img_emb_1.npy" in str(heard[0])


def test_the_handler_decides_about_a_bad_image(tmp_path):
    files = numbered.members({str(n): n for n in range(8)}) | {"5.png": b""}
    path = numbered.write_tar(tmp_path / "a.tar", files)

    def reraise(error):
        raise error

    assert len(list(ImageEmbeddingDataset(path))) == 7
    assert len(list(ImageEmbeddingDataset(path, handler=lambda error: False))) == 5
    with pytest.raises(InputError, match=r"a\.tar: 5"):
        list(ImageEmbeddingDataset(path, handler=reraise))


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "RUN_ROWS", 16)
    return numbered.write_retrieval(tmp_path, [range(0, 35), range(35, 70), range(70, 110)])


def splits(folder, text_conditioned, *shares, **options):
    readers = get_reader(text_conditioned, folder / "img_emb", folder / "metadata", folder / "text_emb")
    readers = [readers] if text_conditioned else readers
    return make_splits(text_conditioned, 8, 1e2, *(shares or (0.7, 0.2)), *readers, **options)


def rows_of(loader):
    batches = []
    for images, text in loader:
        batches.append(images[:, 0].long().tolist())
        expected = numbered.embeddings(batches[-1], 2).tolist()
        assert (
            text.tolist() == expected
            if torch.is_tensor(text)
            else text == [f"sample {n}" for n in batches[-1]]
        )
    return batches


@pytest.mark.parametrize("text_conditioned", [True, False])
def test_splits_are_exact_and_training_is_shuffled(stored, text_conditioned):
    train, evaluation, test = splits(stored, text_conditioned)
    first, second = flat(rows_of(train)), flat(rows_of(train))
    assert sorted(first) == sorted(second) == list(range(70)) and sorted(first) != first != second
    assert flat(rows_of(evaluation)) + flat(rows_of(test)) == list(range(70, 100))
    in_workers = DataLoader(train.dataset, batch_size=None, num_workers=2)
    assert sorted(flat(rows_of(in_workers))) == list(range(70))


def test_ranks_share_out_the_splits(stored):
    readers = get_reader(False, stored / "img_emb", txt_url=stored / "text_emb")
    ranks = [list(map(rows_of, make_splits(False, 2, 100, 0.7, 0.2, *readers, 3, r, 8))) for r in range(8)]
    train, evaluation, _ = zip(*ranks, strict=True)
    assert len({len(batches) for batches in train}) == len({len(batches) for batches in evaluation}) == 1
    assert len(set(flat(flat(train)))) == 64 and min(flat(flat(train))) >= 3
    assert flat(flat(evaluation)) == list(range(70, 90))


def test_zero_rows_tokenizers_and_bad_options(stored):
    rows = numbered.embeddings(range(35))
    rows[4] = 0
    np.save(stored / "img_emb/img_emb_0.npy", rows)
    assert sorted(flat(rows_of(splits(stored, True)[0]))) == [n for n in range(70) if n != 4]
    assert [len(flat(rows_of(splits(stored, True, rank=r, world_size=2)[0]))) for r in (0, 1)] == [35, 35]
    tokenized = splits(stored, True, tokenizer=lambda texts: torch.tensor([[int(t[7:])] for t in texts]))[1]
    assert next(iter(tokenized))[1][:2].tolist() == [[70], [71]]
    with pytest.raises(InputError, match="add up"):
        splits(stored, True, 0.9, 0.2)
    with pytest.raises(InputError, match="start is -1"):
        splits(stored, True, start=-1)
    np.save(stored / "img_emb/img_emb_0.npy", rows.astype(np.float16))
    with pytest.raises(InputError, match="float16"):
        splits(stored, True)


def test_training_ranks_stay_in_step_through_long_gaps(stored, monkeypatch):
    monkeypatch.setattr(reading, "RUN_ROWS", 4)
    np.save(stored / "img_emb/img_emb_0.npy", np.zeros((35, 4), np.float32))
    np.save(
        stored / "img_emb/img_emb_1.npy", numbered.embeddings(range(35, 70)) * (np.arange(35) > 30)[:, None]
    )
    ranks = [rows_of(splits(stored, True, rank=rank, world_size=2)[0]) for rank in (0, 1)]
    assert [len(flat(batches)) for batches in ranks] == [35, 35]
    assert set(flat(flat(ranks))) == {66, 67, 68, 69}


def test_workers_that_are_spawned_get_a_whole_copy(tmp_path):
    numbers = numbered.write_shards(tmp_path / "shards", [3])
    stored = numbered.write_retrieval(tmp_path / "stored", [numbers], key="{:09d}".format)
    dataset = ImageEmbeddingDataset(tmp_path / "shards", stored, extra_keys=["__url__"])
    assert {url for *_, url in dataset} == {str(tmp_path / "shards/00000.tar")}
    copied = pickle.loads(pickle.dumps(dataset))
    assert sorted(embeds["img"][0] for _, embeds, _ in copied) == numbers


def test_the_data_set_composes_like_a_webdataset_pipeline(data):
    dataset = ImageEmbeddingDataset(data[0], data[0] / "images", extra_keys=["txt"])
    even = dataset.shuffle(10).select(lambda item: item[1]["img"][0] % 2 == 0)
    batched = even.map_tuple(np.array, lambda embeds: embeds["img"], None).batched(4)
    numbers = []
    for images, embeds, captions in wds.WebLoader(batched, batch_size=None, num_workers=2):
        numbers += embeds[:, 0].long().tolist()
        assert images[:, 0, 0, 0].tolist() == embeds[:, 0].tolist() == [int(c[7:]) for c in captions]
    assert sorted(numbers) == [n for n in data[1] if n % 2 == 0]

    captions = dataset.map(lambda item: item[2])
    captions.set_epoch(3)
    third = list(captions)
    dataset.set_epoch(3)
    assert [caption for *_, caption in dataset] == third and len(third) == 43
    assert len(list(dataset.compose(wds.slice(5)))) == 5
    captions.append(wds.map(str.upper))
    assert [caption[:6] for caption in captions.with_epoch(100)] == ["SAMPLE"] * 100
