import json
import os

import pytest

from dalle2_data import open_source
from diffusion_core import InputError

from .layouts import (
    FLAT,
    NO_CAPTIONS,
    NS,
    ONE_CAPTION,
    SHARDS,
    TWO_CAPTIONS,
    as_json,
    each,
    images,
    lines,
    others,
    say,
    shard,
)
from .numbered import encoded_image, spelled, write_files, write_tar

UNUSED = "is not used, though captions are missing"


def read(data, **options):
    """The number of each sample's image, and its caption."""
    batches = open_source(data, **options).scan(64, image_size=4)
    return sorted(
        p for b in batches for p in zip(spelled(b.images), b.captions or [""] * len(b), strict=True)
    )


def expected(views=1):
    return [(n, say(n, view)) for n in NS for view in range(views)]


@pytest.mark.parametrize("layout", [*ONE_CAPTION, *TWO_CAPTIONS])
def test_captions_that_are_there_get_used(tmp_path, layout):
    write_files(tmp_path, (ONE_CAPTION | TWO_CAPTIONS)[layout])
    assert read(tmp_path, max_bad_share=0) == expected(1 + (layout in TWO_CAPTIONS))


@pytest.mark.parametrize("layout", NO_CAPTIONS)
def test_text_that_is_no_caption_is_named_and_not_used(tmp_path, layout):
    files, unused = NO_CAPTIONS[layout]
    assert {caption for _, caption in read(write_files(tmp_path, files))} <= {"", "cat", "dog", "a", "b"}
    assert any(line.startswith(f"{unused}: {UNUSED}") for line in open_source(tmp_path).problems)


def test_a_caption_whose_image_is_missing_takes_no_namesake(tmp_path):
    files = (
        images("images/x/{}.png") | images("images/y/{}.png", [4]) | each("text/x/{}.txt", numbers=range(5))
    )
    assert read(write_files(tmp_path, files)) == expected()


def test_one_stray_caption_does_not_shrink_a_data_set_to_one_image(tmp_path):
    files = images("cat/{}.png", range(11)) | images("art/cover{}.png", [0]) | {"art/cover0.txt": "The cover"}
    with pytest.raises(InputError, match="11 of 12 samples are unusable"):
        open_source(write_files(tmp_path, files))


def test_rows_with_wrong_names_are_not_taken_for_a_partial_download(tmp_path):
    table = lines(lambda n: f"{'ab'[n > 1]}{n}.png,{say(n)}", head="file,text\n")
    with pytest.raises(InputError, match="2 of 4 samples are unusable"):
        open_source(write_files(tmp_path, FLAT | {"metadata.csv": table}))


def test_commas_in_a_table_with_no_headings_and_no_quotes(tmp_path):
    files = images("a{}.png", [0, 1]) | {"captions.txt": "a0.png,a dog, running\na1.png,a cat\n"}
    assert read(write_files(tmp_path, files)) == [(0, "a dog, running"), (1, "a cat")]


def test_the_columns_settle_what_is_ambiguous(tmp_path):
    table = lines(lambda n: f"a{n}.png,b{n}.png,{say(n)},ein Hund", head="day,night,en,de\n")
    write_files(tmp_path, FLAT | others("b{}.png") | {"captions.csv": table})
    with pytest.raises(InputError, match=r"'day', 'night'\. Choose one with --image-column"):
        open_source(tmp_path)
    with pytest.raises(InputError, match=r"'en', 'de'\. Choose one with --caption-column"):
        open_source(tmp_path, image_column="day")
    with pytest.raises(InputError, match="has no column 'fr'"):
        open_source(tmp_path, image_column="day", caption_column="fr")
    assert read(tmp_path, image_column="day", caption_column="EN") == expected()
    assert read(tmp_path, image_column="night", caption_column="de")[0] == (900, "ein Hund")


def test_a_chosen_column_comes_before_other_captions(tmp_path):
    records = each("a{}.json", lambda n: json.dumps({"caption": "alt text", "llava": say(n)}))
    write_files(tmp_path, FLAT | records | each("a{}.txt", lambda n: "alt text"))
    assert read(tmp_path, caption_column="llava") == expected()


@pytest.mark.parametrize(
    "options",
    [
        {"caption_column": "text"},
        {"image_column": "image"},
        {"split": "test"},
        {"caption_lines": "first", "captions": "none"},
        {"caption_lines": "last"},
        {"split": "all", "rules": 1},
    ],
)
def test_an_option_with_no_use_is_refused(tmp_path, options):
    with pytest.raises(InputError, match=next(iter(options))):
        open_source(write_files(tmp_path, FLAT), **options)


def test_the_lines_of_a_caption(tmp_path):
    write_files(tmp_path, FLAT | each("a{}.txt", lambda n: f"\r\n{say(n)}\r\n{say(n, 1)}\r\n"))
    assert read(tmp_path) == [(n, f"{say(n)} {say(n, 1)}") for n in NS]
    assert read(tmp_path, caption_lines="first") == expected()
    assert read(tmp_path, caption_lines="each") == expected(2)
    write_files(tmp_path, each("a{}.txt", lambda n: lines(lambda view: say(n, view), range(5))))
    assert read(tmp_path) == expected(5) and len(read(tmp_path, caption_lines="joined")) == 4
    settings = "Negative prompt: dark and very blurry\nSteps: 20, Sampler: Euler a"
    assert len(read(write_files(tmp_path, each("a{}.txt", lambda n: f"{say(n)}\n{settings}")))) == 4


@pytest.mark.parametrize(
    ("folders", "captions"),
    [
        (["30_cat", "5_black snake"], ["cat", "black snake"]),
        (["img/20_ohwx dog"], ["ohwx dog"]),
        (["001.Black_Tern", "002.Jay"], ["Black Tern", "Jay"]),
        (["3_musketeers", "dog"], ["3 musketeers", "dog"]),
        (["bullet train", "test tube"], ["bullet train", "test tube"]),
        (["bus", "train", "tram", "van"], ["bus", "train", "tram", "van"]),
        (["mask", "no_mask"], ["mask", "no mask"]),
        (["normal", "pneumonia"], ["normal", "pneumonia"]),
        (["seg_train/sea", "seg_train/train_station", "seg_test/sea"], ["sea", "train station"]),
        (["images/cat", "images/dog", "masks/cat", "masks/dog"], ["cat", "dog"]),
        (["target", "source"], [""]),
        (["trainA", "testA"], [""]),
    ],
)
def test_folder_names(tmp_path, folders, captions):
    write_files(tmp_path, {f"{folder}/0.png": encoded_image(n) for n, folder in enumerate(folders)})
    assert read(tmp_path) == list(enumerate(captions))


def test_named_splits(tmp_path):
    for n, split in enumerate(["Training", "valid", "test", "extra"]):
        write_files(
            tmp_path / "folder", images(split + "/{}.png", [n]) | each(split + "/{}.txt", numbers=[n])
        )
        write_tar(tmp_path / f"shards/{split}-000.tar", images("{}.png", [n]))
    for data in tmp_path / "folder", tmp_path / "shards", f"{tmp_path}/shards/*.tar":
        chosen = {
            split: [n for n, _ in read(data, split=split)] for split in (None, "train", "val", "extra", "all")
        }
        assert chosen == {None: [0, 3], "train": [0], "val": [1], "extra": [3], "all": [0, 1, 2, 3]}
        assert "without the test and validation splits" in str(open_source(data))
        with pytest.raises(InputError, match=r"no split 'tset'. Choose from test, train, validation or all"):
            open_source(data, split="tset")
    for data in "folder/test", "shards/test-000.tar":
        assert [n for n, _ in read(tmp_path / data)] == [2]


def test_a_held_out_split_is_read_if_nothing_else_was_downloaded(tmp_path):
    files = {name: content for name, content in TWO_CAPTIONS["COCO"].items() if not name.startswith("train")}
    assert read(write_files(tmp_path, files)) == [(900 + n, caption) for n, caption in expected(2)]
    write_files(tmp_path, TWO_CAPTIONS["COCO"])
    assert read(tmp_path / "annotations/captions_val2017.json")[0] == (900, say(0))


def test_special_files_and_unfinished_downloads_are_named(tmp_path):
    write_files(tmp_path, FLAT | each("a{}.txt") | {"b.png.crdownload": b""})
    special = ["pipe.png", "pipe.txt", "metadata.csv", "0.tar", "x.parquet"]
    for name in special:
        os.mkfifo(tmp_path / name)
    (tmp_path / "gone.png").symlink_to("nowhere")
    (tmp_path / "loop.png").symlink_to("loop.png")
    assert read(tmp_path) == expected()
    named = {line.partition(":")[0] for line in open_source(tmp_path).problems}
    assert named == {*special, "gone.png", "loop.png", "b.png.crdownload"}
    for name in special:
        with pytest.raises(InputError):
            open_source(tmp_path / name)


def test_an_archive_of_pictures_is_named(tmp_path):
    with pytest.raises(InputError, match=r"Unpack images\.zip first"):
        open_source(write_files(tmp_path, {"images.zip": b"PK"}))


@pytest.mark.parametrize("layout", SHARDS)
def test_the_members_of_shards(tmp_path, layout):
    source = open_source(shard(tmp_path, SHARDS[layout]))
    assert source.count == 4 and read(tmp_path) == expected() and source.problems == []


def test_the_columns_choose_among_members(tmp_path):
    files = images("{}.left.png") | others("{}.right.png") | each("{}.txt", lambda n: "alt text")
    shard(tmp_path, files | each("{}.json", as_json(lambda n: {"long": say(n)})))
    with pytest.raises(InputError, match="--image-column"):
        open_source(tmp_path)
    assert read(tmp_path, image_column="left", caption_column="long") == expected()
    assert read(tmp_path, image_column="right.png")[0] == (900, "alt text")
    choices = [
        {"image_column": "left"},
        {"image_column": "right"},
        {"image_column": "left", "caption_column": "long"},
    ]
    write_files(tmp_path, {"0_stats.json": '{"successes": 4}'})
    assert len({open_source(tmp_path, **options).fingerprint for options in choices}) == 3
    for options in {"image_column": "top"}, {"image_column": "left", "caption_column": "short"}:
        with pytest.raises(InputError, match=r"'top'|'short'"):
            open_source(tmp_path, **options)


def test_several_captions_in_a_shard_stay_on_one_side_of_a_split(tmp_path):
    numbers = range(12)
    records = each("{}.json", as_json(lambda n: {"captions": [say(n, view) for view in range(3)]}), numbers)
    shard(write_files(tmp_path, {"0_stats.json": '{"successes": 12}'}), images("{}.png", numbers) | records)
    assert read(tmp_path) == [(n, say(n, view)) for n in numbers for view in range(3)]
    rest, held = (next(part.scan(64)).keys for part in open_source(tmp_path).split(4))
    assert (len(rest), len(held)) == (30, 6) and not set(rest) & set(held)


def test_what_goes_unused_in_and_beside_shards_is_named(tmp_path):
    shard(tmp_path, images("{}.png") | each("{}.cls", str) | {"captions.csv": "file,text"})
    source = open_source(write_files(tmp_path, {"labels.parquet": b"", "README.md": ""}))
    names = ["0.tar: each .cls member", "0.tar: captions.csv", "labels.parquet"]
    assert source.problems == [f"{name}: {UNUSED}" for name in names]
    assert open_source(tmp_path, captions="none").problems == []


def test_a_shard_of_nothing_but_captions_is_named(tmp_path):
    shard(tmp_path, FLAT)
    write_tar(tmp_path / "captions.tar", each("a{}.txt", lambda n: say(n).encode()))
    assert open_source(tmp_path).problems[0].startswith("captions.tar: holds no pictures")


def test_a_label_comes_before_a_column_of_two_words(tmp_path):
    table = lines(lambda n: f"a{n}.png,dog,Van Gogh", head="file,label,artist\n")
    assert read(write_files(tmp_path, FLAT | {"metadata.csv": table})) == [(n, "dog") for n in NS]


def test_a_depth_map_is_no_sample_where_there_are_no_captions(tmp_path):
    files = images("{}_rgb.png") | others("{}_depth.png")
    assert read(write_files(tmp_path, files)) == [(n, "") for n in NS]


def test_a_stray_image_that_cancels_the_class_names_is_named(tmp_path):
    files = images("cat/{}.png") | images("dog/{}.png") | images("cover{}.png", [0])
    (problem,) = open_source(write_files(tmp_path, files)).problems
    assert problem.startswith("cover0.png") and "--captions folders" in problem
