import csv
import json
import shutil
import unicodedata

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dalle2_data import open_source
from dalle2_data.files.text import decode_text
from dalle2_data.stats import collect_stats
from diffusion_core import InputError

from .numbered import encoded_image, scanned, spelled, write_files, write_folder

NAMES = ["a.png", "sub dir/b.v2.PNG", "sub dir/café 猫.png", "d.png"]
CAPTIONS = ["a café, at night", 'a "big" dog; wet', "NA", "007"]
IMAGES = {name: encoded_image(number) for number, name in enumerate(NAMES)}
CLEAN = dict(enumerate(CAPTIONS))
LITTER = {
    ".DS_Store": b"\0",
    "._a.png": b"\0\5",
    "Thumbs.db": b"\0",
    "__MACOSX/a.png": b"",
    ".git/x.png": b"",
}


def pairs(source):
    batches = source.scan(8, image_size=4)
    return [pair for batch in batches for pair in zip(spelled(batch.images), batch.captions, strict=True)]


def table(delimiter=",", header=("file_name", "text"), names=NAMES, end="\n"):
    quoted = ['"' + caption.replace('"', '""') + '"' for caption in CAPTIONS]
    return "".join(delimiter.join(row) + end for row in [header, *zip(names, quoted, strict=True)])


RECORDS = [{"file_name": name, "text": text} for name, text in zip(NAMES, CAPTIONS, strict=True)]
TABLES = {
    "csv": ("metadata.csv", table()),
    "semicolons and CRLF": ("Metadata.CSV", table(";", end="\r\n")),
    "byte order mark": ("metadata.csv", table().encode("utf-8-sig")),
    "UTF-16 TSV": ("captions.tsv", table("\t", ("filepath", "title")).encode("utf-16")),
    "unquoted TSV": (
        "x.tsv",
        "image\tcaption\n" + "".join(f"{r['file_name']}\t{r['text']}\n" for r in RECORDS),
    ),
    "text file": ("Captions.txt", table(header=("image", "caption"))),
    "other names": ("list.csv", table(header=(" Image Path", "PROMPT "))),
    "title and empty rows": ("metadata.csv", "My photos,\n\n" + table(end="\n,\n\n")),
    "backslashes": ("metadata.csv", table(names=[".\\" + name.replace("/", "\\") for name in NAMES])),
    "another machine": ("metadata.csv", table(names=[f"C:/Users/me/{name}" for name in NAMES])),
    "decomposed": ("metadata.csv", table(names=[unicodedata.normalize("NFD", n).lower() for n in NAMES])),
    "no extensions": ("metadata.csv", table(names=[name[:-4] for name in NAMES])),
    "jsonl": ("metadata.jsonl", "\r\n\r\n".join(map(json.dumps, RECORDS))),
    "json": ("captions.json", json.dumps(RECORDS, indent=2)),
}


@pytest.mark.parametrize("form", TABLES)
def test_untidy_tables_give_the_clean_result(tmp_path, form):
    name, content = TABLES[form]
    write_files(tmp_path, IMAGES | LITTER | {name: content})
    for data in tmp_path, tmp_path / name:
        source = open_source(data)
        assert dict(pairs(source)) == CLEAN and source.problems == []


def test_parquet_metadata_is_relative_to_its_own_folder(tmp_path):
    write_files(tmp_path / "train", IMAGES)
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "train/metadata.parquet")
    write_files(tmp_path / "test", {"a.png": encoded_image(9), "metadata.csv": "file_name,text\na.png,nine"})
    assert dict(pairs(open_source(tmp_path, split="all"))) == CLEAN | {9: "nine"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_sidecars_in_any_encoding(tmp_path, encoding):
    sidecars = ["a.txt", "sub dir/b.v2.TXT", "sub dir/café 猫.png.txt", "D.caption"]
    texts = [(caption.replace(" ", "\r\n", 1) + "\r\n").encode(encoding) for caption in CAPTIONS]
    source = open_source(write_files(tmp_path, IMAGES | LITTER | dict(zip(sidecars, texts, strict=True))))
    assert dict(pairs(source)) == CLEAN and source.problems == []


def test_coco_keeps_every_caption_and_splits_by_image(tmp_path):
    images = [{"id": 50 - n, "file_name": f"{n}.png"} for n in range(10)]
    notes = [{"image_id": 50 - n, "caption": f"view {view} of {n}"} for view in range(3) for n in range(10)]
    files = {f"train2017/{n}.png": encoded_image(n) for n in range(10)}
    files["annotations/captions_train2017.json"] = json.dumps({"images": images, "annotations": notes})
    files["annotations/instances_train2017.json"] = json.dumps({"images": images, "annotations": [{"id": 1}]})
    write_files(tmp_path, files)
    for data in tmp_path, tmp_path / "annotations/captions_train2017.json":
        rest, held = map(scanned, open_source(data).split(5))
        assert sorted(rest + held) == sorted([*range(10)] * 3)
        assert len(held) == 6 and not set(rest) & set(held)


def test_folder_names_are_captions_unless_they_say_nothing(tmp_path):
    pets = write_files(
        tmp_path / "pets", {"train/tabby_cat/1.png": encoded_image(1), "train/dog/2.png": encoded_image(2)}
    )
    assert dict(pairs(open_source(pets))) == {1: "tabby cat", 2: "dog"}
    assert not open_source(pets, captions="none").has_captions
    phone = write_files(
        tmp_path / "phone", {"100APPLE/1.png": encoded_image(1), "2024-05/2.png": encoded_image(2)}
    )
    assert str(open_source(phone)) == "2 pictures with no captions"
    assert next(open_source(phone).scan(2)).captions is None
    assert dict(pairs(open_source(phone, captions="folders"))) == {1: "100APPLE", 2: "2024-05"}


def test_bad_files_are_skipped_and_named(tmp_path):
    write_folder(tmp_path, 30)
    (tmp_path / "0004.txt").unlink()
    bad = {
        "0001.png": b"",
        "0002.png": encoded_image(2)[:45],
        "0003.txt": " \n",
        "0005.jpg": encoded_image(99),
    }
    source = open_source(write_files(tmp_path, bad | {"phone.HEIC": b"?"}))
    assert scanned(source) == [0, *range(6, 30)]
    named = {line.split(":")[0] for line in source.problems}
    assert named >= {"0001.png", "0002.png", "0003.png", "0004.png", "0005.png", "0005.jpg", "phone.HEIC"}


@pytest.mark.parametrize("extension", ["png", "txt"])
def test_too_many_bad_files_stop_the_run(tmp_path, extension):
    write_files(write_folder(tmp_path, 20), {f"{n:04d}.{extension}": b"" for n in range(6)})
    with pytest.raises(InputError, match="6 of 20 samples are unusable, past the limit of 25%"):
        scanned(open_source(tmp_path))
    assert len(scanned(open_source(tmp_path, max_bad_share=0.5))) == 14


def test_a_missing_image_never_takes_a_namesake(tmp_path):
    files = {f"train/{n}.png": encoded_image(n) for n in range(5)} | {"test/5.png": encoded_image(77)}
    files["train/metadata.csv"] = "file_name,text\n" + "".join(f"{n}.png,sample {n}\n" for n in range(6))
    source = open_source(write_files(tmp_path, files))
    assert scanned(source) == list(range(5))
    assert source.problems[0] == "5.png: is in a caption table, but not found (train/metadata.csv)"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("metadata.csv", "foo,bar,baz\na.png,x,y", "columns 'bar', 'baz'. Choose one with --caption-column"),
        ("metadata.csv", "file,text\na.png,red, big", "line 2 has 3 cells"),
        ("metadata.csv", 'file,text\na.png,"red\nd.png,blue"\n', "line 2: a quote is never closed"),
        ("metadata.csv", "file,text,Text\na.png,x,y", "two columns"),
        ("metadata.csv", "file,text\nz.png,x", "none of the files that it lists, such as 'z.png'"),
        ("metadata.jsonl", '{"file": "a.png", "text": "x"}\n{"file"', "line 2"),
        ("metadata.parquet", "not parquet", "Cannot read the table"),
    ],
)
def test_an_ambiguous_table_is_refused_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        open_source(write_files(tmp_path, IMAGES | {name: content}))


def test_missing_and_empty_folders(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        open_source(tmp_path / "nowhere")
    with pytest.raises(InputError, match="no usable pictures"):
        open_source(write_files(tmp_path, LITTER))


def test_odd_folder_names_link_loops_and_runs_inside_the_data(tmp_path):
    folder = write_folder(tmp_path / "photos [2024] {a,b}", 3)
    (folder / "loop").symlink_to(folder)
    write_files(folder / "run", {"run.json": "{}", "samples/1.png": encoded_image(9)})
    source = open_source(folder)
    assert scanned(source) == [0, 1, 2] and source.problems == []


def test_the_fingerprint_follows_the_data_and_not_its_place(tmp_path):
    original = open_source(write_folder(tmp_path / "a", 5)).fingerprint
    moved = shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copy)
    assert open_source(moved).fingerprint == original
    recaptioned = open_source(write_files(moved, {"0001.txt": "sample 2"})).fingerprint
    redrawn = open_source(write_files(moved, {"0001.png": encoded_image(2)})).fingerprint
    assert len({original, recaptioned, redrawn}) == 3


def test_rows_of_missing_images_take_no_other_image(tmp_path):
    files = {f"test/x{n}.png": encoded_image(n) for n in range(5)}
    files["test/metadata.csv"] = "file,text\nX0.png,sample 77\n" + "".join(
        f"x{n}.png,{n}\n" for n in range(5)
    )
    files["train/metadata.csv"] = "file,text\nx1.png,sample 88"
    assert scanned(open_source(write_files(tmp_path, files))) == list(range(5))


@pytest.mark.parametrize(
    ("text", "encoding"), [("собака", "cp1251"), ("ネコの写真", "shift_jis"), ("海滩上的狗", "gbk")]
)
def test_other_code_pages_are_refused_rather_than_misread(tmp_path, text, encoding):
    with pytest.raises(InputError, match="save it as UTF-8"):
        open_source(write_files(tmp_path, {"a.png": encoded_image(0), "a.txt": text.encode(encoding)}))


PARQUET_TABLES = {
    "other names": {"id": [1, 2, 3, 4], " File Path": NAMES, "CAPTION": CAPTIONS},
    "bytes": {"file": [name.encode() for name in NAMES], "text": [text.encode() for text in CAPTIONS]},
    "categories": {
        "file": pa.array(NAMES, pa.large_string()),
        "text": pa.array(CAPTIONS).dictionary_encode(),
    },
    "lists": {"image": NAMES, "captions": [[f" {caption}\r\n"] for caption in CAPTIONS]},
    "empty rows": {"file": [None, *(n.replace("/", "\\") for n in NAMES), ""], "text": [None, *CAPTIONS, ""]},
}


@pytest.mark.parametrize("form", PARQUET_TABLES)
def test_untidy_parquet_gives_the_clean_result(tmp_path, form):
    pq.write_table(pa.table(PARQUET_TABLES[form]), write_files(tmp_path, IMAGES) / "Metadata.PARQUET")
    source = open_source(tmp_path)
    assert dict(pairs(source)) == CLEAN and source.problems == []


def test_what_pandas_makes_of_empty_cells_is_no_caption(tmp_path):
    records = [{"image_id": float(n), "text": f"sample {n}" if n else float("nan")} for n in range(5)]
    files = {f"{n}.png": encoded_image(n) for n in range(5)} | {"metadata.json": json.dumps(records)}
    source = open_source(write_files(tmp_path, files))
    assert scanned(source) == [1, 2, 3, 4] and source.problems == [
        "0.png: has no caption in its table (metadata.json)"
    ]


@pytest.mark.parametrize(
    "files",
    [
        {"album/metadata.json": '{"title": "Summer", "description": "", "access": "protected"}'},
        {"metadata.json": '{"name": "my data set", "description": "three pictures"}'},
        {"metadata.csv": "file_name,width\n0000.png,8"},
    ],
)
def test_metadata_without_captions_hides_no_sidecars(tmp_path, files):
    assert scanned(source := open_source(write_files(write_folder(tmp_path, 3), files))) == [0, 1, 2]
    assert source.has_captions


def test_captions_that_are_not_found_are_named(tmp_path):
    files = {"images/0.png": encoded_image(0), "texts/1.txt": "one", "labels.json": '[{"file": "0.png", '}
    source = open_source(write_files(tmp_path, files))
    assert not source.has_captions
    assert {line.split(":")[0] for line in source.problems} == {"texts/1.txt", "labels.json"}


def test_bare_names_never_take_a_namesake_from_another_folder(tmp_path):
    folders = {"train": range(100, 140), "val": [200, 201, 202, 203]}
    for name, numbers in folders.items():
        write_files(tmp_path / name, {f"{n % 100}.png": encoded_image(n) for n in numbers})
        rows = "".join(f"{n % 100}.png,sample {n}\n" for n in numbers)
        write_files(tmp_path, {f"{name}.csv": f"file,text\n{rows}"})
    (tmp_path / "val/3.png").unlink()
    assert sorted(scanned(open_source(tmp_path, split="all"))) == [*range(100, 140), 200, 201, 202]
    (tmp_path / "val.csv").rename(tmp_path / "other.csv")
    with pytest.raises(InputError, match=r"other\.csv lists '0\.png', but several pictures"):
        open_source(tmp_path, split="all")


def test_full_paths_in_a_folder_that_is_reached_by_a_link(tmp_path):
    real = write_files(tmp_path / "mnt/disk/pets", IMAGES)
    write_files(real, {"metadata.csv": table(names=[f"{real}/{name}" for name in NAMES])})
    (tmp_path / "pets").symlink_to(real)
    source = open_source(tmp_path / "pets")
    assert dict(pairs(source)) == CLEAN and source.problems == []


def test_problems_too_many_to_name_do_not_add_up_over_the_epochs(tmp_path, monkeypatch):
    monkeypatch.setattr("dalle2_data.problems.MAX_NAMED", 1)
    monkeypatch.setattr("dalle2_data.problems.ENOUGH_TO_JUDGE", 20)
    source = open_source(write_files(write_folder(tmp_path, 20), {f"{n}.png": b"" for n in ("0003", "0009")}))
    assert all(len(scanned(source)) == 18 for _ in range(10))
    assert collect_stats(source).bad_share == pytest.approx(0.1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_short_captions_that_statistical_detectors_misread(encoding):
    texts = ["", "NA", "é", "sólo", "värit,", "«à»", "GIF89a dog", "MZ", "a dog\x1a", "€5 ™"]
    texts += [] if encoding == "cp1252" else ["猫", "собака", "😀", "quả"]
    assert [decode_text(text.encode(encoding)) for text in texts] == texts
    assert decode_text("\ufeff猫 cat".encode("utf-16-be")) == "猫 cat"


@pytest.mark.parametrize("content", ["собака".encode("utf-16-le"), "€5".encode("utf-16-be")])
def test_text_that_would_be_garbled_is_refused(content):
    with pytest.raises(ValueError, match="as UTF-8"):
        decode_text(content)


@pytest.mark.parametrize(("delimiter", "caption"), [(",", "Sunset by Monet"), ("\t", '"Sunset" by Monet')])
def test_a_stray_quote_is_named_and_costs_no_row(tmp_path, delimiter, caption):
    content = 'file,text\na.png,"Sunset" by Monet\nd.png,a 12" pizza\n'.replace(",", delimiter)
    source = open_source(
        write_files(tmp_path, {"a.png": encoded_image(0), "d.png": encoded_image(1), "x.csv": content})
    )
    assert dict(pairs(source)) == {0: caption, 1: 'a 12" pizza'}
    assert (
        len(source.problems) == 1 and "stray quote" in source.problems[0] and "line 2" in source.problems[0]
    )


@pytest.mark.parametrize("delimiter", ",\t")
def test_a_stray_quote_leaves_the_quoting_of_other_rows_alone(tmp_path, delimiter):
    content = 'file|text\n0.png|"a ""big"" dog"\n1.png|"Sunset" at sea\n2.png|"two\nlines"\n'
    files = {f"{n}.png": encoded_image(n) for n in range(3)} | {"x.csv": content.replace("|", delimiter)}
    captions = dict(pairs(open_source(write_files(tmp_path, files))))
    assert (captions[0], captions[2]) == ('a "big" dog', "two lines")


def test_a_table_joined_from_files_in_two_encodings_keeps_every_row(tmp_path):
    content = "file,text\n0.png,café 猫\n".encode("utf-8-sig") + "1.png,café €5\r\n".encode("cp1252")
    files = {"0.png": encoded_image(0), "1.png": encoded_image(1), "metadata.csv": content}
    assert dict(pairs(open_source(write_files(tmp_path, files)))) == {0: "café 猫", 1: "café €5"}


def test_a_very_long_cell_is_read_without_changing_the_limit_of_the_csv_module(tmp_path):
    limit, caption = csv.field_size_limit(), "x" * 200_000
    files = {"a.png": encoded_image(0), "metadata.csv": f"file,text\na.png,{caption}"}
    assert pairs(open_source(write_files(tmp_path, files))) == [(0, caption)]
    assert csv.field_size_limit() == limit
