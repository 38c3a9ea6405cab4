"""Small folders laid out as popular data sets and trainers lay out theirs."""

import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq

from .numbered import encoded_image, write_tar

NS = range(4)


def say(n, view=0):
    return f"view {view} of dog number {n}"


def images(pattern, numbers=NS, offset=0):
    return {pattern.format(n): encoded_image(n + offset) for n in numbers}


def others(pattern, numbers=NS):
    """Images that must not be read."""
    return images(pattern, numbers, offset=900)


def each(pattern, content=say, numbers=NS):
    return {pattern.format(n): content(n) for n in numbers}


def lines(row, numbers=NS, head=""):
    return head + "".join(f"{row(n)}\n" for n in numbers)


def dumped(row, numbers=NS):
    return json.dumps([row(n) for n in numbers])


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def coco(pattern, numbers):
    notes = [{"image_id": n, "caption": say(n, view)} for n in numbers for view in (0, 1)]
    return json.dumps(
        {"images": [{"id": n, "file_name": pattern.format(n)} for n in numbers], "annotations": notes}
    )


def karpathy(n):
    sentences = [{"tokens": say(n, view).split(), "raw": say(n, view), "imgid": n} for view in (0, 1)]
    split = ["train", "train", "restval", "restval", "val", "test"][n]
    return {
        "filepath": "val2014" if n > 1 else "train2014",
        "filename": f"{n}.png",
        "split": split,
        "sentences": sentences,
    }


def llava(n):
    turns = [{"from": "human", "value": "Describe it.\n<image>"}, {"from": "gpt", "value": say(n)}]
    return {"id": f"{n}", "image": f"00453/{n}.png", "conversations": turns}


def control(n):
    return json.dumps({"source": f"source/{n}.png", "target": f"target/{n}.png", "prompt": say(n)})


def download(n):
    return {
        "caption": say(n),
        "url": f"https://example.org/{9 - n}.png",
        "key": f"{n:09d}",
        "status": "success",
    }


FLAT = images("a{}.png")
NAMES, TEXTS = [f"a{n}.png" for n in NS], [say(n) for n in NS]

ONE_CAPTION = {
    "parallel folders": images("images/x/{}.png") | each("captions/x/{}.txt"),
    "parallel folders in a split": images("train/img/{}.png")
    | each("train/txt/{}.png.txt")
    | others("val/img/{}.png")
    | each("val/txt/{}.txt", lambda n: "held out"),
    "flat captions of nested images": images("images/x/y/a{}.png") | each("texts/a{}.caption"),
    "names like a licence's": images("license_plate{}.png")
    | each("license_plate{}.txt")
    | {"LICENSE.txt": "a0 a b"},
    "a word after the name": FLAT | each("a{}_caption.txt"),
    "an unpacked shard": images("{}.image.png") | each("{}.caption.txt"),
    "JSON beside": FLAT | each("a{}.json", lambda n: json.dumps({"seed": n, "prompt": say(n)})),
    "nested JSON elsewhere": images("img/{}.png")
    | each("meta/{}.json", lambda n: json.dumps({"info": {"caption": say(n), "width": 8}})),
    "EveryDream's YAML": FLAT
    | each("a{}.yaml", lambda n: f"main_prompt: {say(n)}\ntags:\n  - tag: brown\n")
    | {"multiply.txt": "2"},
    "a table for some and files for the rest": images("x/{}.png", [0, 1])
    | images("y/{}.png", [2, 3])
    | each("y/{}.txt", numbers=[2, 3])
    | {"x/metadata.csv": lines(lambda n: f"{n}.png,{say(n)}", [0, 1], "file_name,text\n")},
    "labels do not hide captions": FLAT
    | each("a{}.txt")
    | {"metadata.csv": lines(lambda n: f"a{n}.png,dog", head="file_name,label\n")},
    "fill50k": images("target/{}.png") | others("source/{}.png") | {"prompt.json": lines(control)},
    "ControlNet on the Hub": images("images/{}.png")
    | others("conditioning_images/{}.png")
    | {
        "train.jsonl": lines(
            lambda n: json.dumps(
                {
                    "text": say(n),
                    "image": f"images/{n}.png",
                    "conditioning_image": f"conditioning_images/{n}.png",
                }
            )
        )
    },
    "DiffusionDB's JSON": images("part-000001/a{}.png")
    | {
        "part-000001/part-000001.json": json.dumps(
            {f"a{n}.png": {"p": say(n), "se": n, "c": 7.0, "st": 50, "sa": "k_lms"} for n in NS}
        )
    },
    "a partial download": images("images/part-000001/a{}.png")
    | {"metadata.parquet": parquet([{"image_name": f"a{n}.png", "prompt": say(n)} for n in range(1500)])},
    "kohya's JSON": images("img/a{}.png")
    | {
        "meta_cap.json": json.dumps({f"/mnt/img/a{n}": {"caption": say(n), "tags": "dog, brown"} for n in NS})
    },
    "kohya's masks and regularisation": images("img/10_dog/{}.png")
    | each("img/10_dog/{}.txt")
    | others("img/10_dog/{}-masklabel.png")
    | others("reg/1_dog/r{}.png", range(50)),
    "variants of a picture": FLAT | each("a{}.txt") | others("a{}_mirror.png"),
    "masks with captions elsewhere": images("images/{}.png") | others("masks/{}.png") | each("text/{}.txt"),
    "a phone's two formats": FLAT | each("a{}.txt") | each("a{}.HEIC"),
    "LLaVA": images("images/00453/{}.png") | {"blip_laion_cc_sbu_558k.json": dumped(llava)},
    "Conceptual Captions": FLAT
    | {
        "Train_GCC-training.tsv": lines(
            lambda n: f"{say(n)}\thttp://example.org/x/a{n}.png?w=9", range(9, -1, -1)
        )
    },
    "img2dataset's table": images("00000/{:09d}.png")
    | {"00000.parquet": parquet([download(n) for n in NS]), "00000_stats.json": '{"count": 4}'},
    "numbers that lost their zeros": images("{:012d}.png")
    | {"results.json": dumped(lambda n: {"image_id": n, "caption": say(n)})},
    "TextCaps": images("train_images/a{}.png")
    | {
        "TextCaps_0.1_train.json": json.dumps(
            {
                "dataset_name": "textcaps",
                "data": [
                    {
                        "image_id": f"a{n}",
                        "caption_id": n,
                        "caption_str": say(n),
                        "caption_tokens": ["a", "b"],
                    }
                    for n in NS
                ],
            }
        )
    },
    "unknown headings": FLAT
    | {"x.csv": lines(lambda n: f"{n};a{n}.png;{say(n)};Ann", head="Meine Fotos\n;Bild;Inhalt;Von\n")},
    "no headings": FLAT | {"x.csv": lines(lambda n: f'a{n}.png,"{say(n)}"')},
    "bars": FLAT | {"list.txt": lines(lambda n: f"a{n}.png|{say(n)}")},
    "colons": images("my dog {}.png") | {"notes.txt": lines(lambda n: f"my dog {n}.png: {say(n)}")},
    "stems and spaces": FLAT | {"descriptions.txt": lines(lambda n: f"a{n} {say(n)}")},
    "a dictionary": FLAT | {"x.json": json.dumps(dict(zip(NAMES, TEXTS, strict=True)))},
    "a dictionary on each line": FLAT | {"x.jsonl": lines(lambda n: json.dumps({f"a{n}": say(n)}))},
    "pairs": FLAT | {"x.json": dumped(lambda n: [f"a{n}.png", say(n)])},
    "lists of columns": FLAT | {"x.json": json.dumps({"image": NAMES, "text": TEXTS})},
    "pandas by column": FLAT
    | {"x.json": json.dumps({"file": dict(enumerate(NAMES)), "text": dict(enumerate(TEXTS))})},
    "pandas by index": FLAT | {"x.json": json.dumps({n: {"file": NAMES[n], "text": say(n)} for n in NS})},
    "pandas split": FLAT
    | {
        "x.json": json.dumps(
            {"columns": ["file", "text"], "index": [*NS], "data": [*zip(NAMES, TEXTS, strict=True)]}
        )
    },
    "an empty column with a better name": FLAT
    | {"x.csv": lines(lambda n: f"a{n}.png,,{say(n)}", head="file,description,blip_caption\n")},
    "a row's number beside an image's": images("{}.png")
    | {"x.json": dumped(lambda n: {"id": 3 - n, "photo_id": n, "caption": say(n)})},
    "a compressed table": FLAT
    | {"x.csv.gz": gzip.compress(lines(lambda n: f"a{n}.png,{say(n)}", head="file,text\n").encode())},
    "DOCCI": FLAT
    | {"x.jsonlines": lines(lambda n: json.dumps({"image_file": f"a{n}.png", "description": say(n)}))},
    "images that were converted": FLAT
    | {"metadata.csv": lines(lambda n: f"a{n}.jpg,{say(n)}", head="file_name,text\n")},
    "a part whose images are not there": images("x/{}.png")
    | {"x/metadata.csv": lines(lambda n: f"{n}.png,{say(n)}", head="file_name,text\n")}
    | {"y/metadata.csv": lines(lambda n: f"{n}.png,a hen", head="file_name,text\n")},
    "hashes in another folder": images("train_images/c8d4c8b1a0ff1ee{}.png")
    | {"x.json": dumped(lambda n: {"image_path": f"train/c8d4c8b1a0ff1ee{n}.jpg", "text": say(n)})},
    "captions and boxes in two folders": images("images/{}.png")
    | each("text/{}.txt")
    | each("labels/{}.txt", lambda n: "0 0.5 0.5 0.25 0.1\n"),
    "a word after both kinds of image": images("{}_rgb.png") | others("{}_depth.png") | each("{}_rgb.txt"),
    "a table for each split": FLAT
    | others("b{}.png")
    | {"train.csv": lines(lambda n: f"a{n}.png,{say(n)}", head="file,text\n")}
    | {"test.csv": lines(lambda n: f"b{n}.png", head="file\n")},
    "splits as keys": FLAT
    | others("b{}.png")
    | {"x.json": json.dumps({"train": each("a{}.png"), "val": each("b{}.png")})},
    "a column of splits": FLAT
    | others("a{}.png", [4])
    | {
        "metadata.csv": lines(
            lambda n: f"a{n}.png,{say(n)},{'Test' if n > 3 else 'train'}", range(5), "file,text,split\n"
        )
    },
}

TWO_CAPTIONS = {
    "COCO": images("train2017/{}.png")
    | others("val2017/v{}.png")
    | others("test2017/t{}.png")
    | {"annotations/captions_train2017.json": coco("{}.png", NS)}
    | {"annotations/captions_val2017.json": coco("v{}.png", NS)},
    "Karpathy": images("train2014/{}.png", [0, 1])
    | images("val2014/{}.png", [2, 3, 4, 5])
    | {"dataset_coco.json": json.dumps({"images": [karpathy(n) for n in range(6)], "dataset": "coco"})},
    "Flickr8k": images("Flicker8k_Dataset/a{}.png", range(6))
    | {
        "text/Flickr8k.token.txt": "".join(f"a{n}.png#{v}\t{say(n, v)}\n" for n in range(6) for v in (0, 1)),
        "text/Flickr8k.lemma.token.txt": lines(lambda n: f"a{n}.png#0\tdog be", range(6)),
        "text/ExpertAnnotations.txt": lines(lambda n: f"a{n}.png\ta0.png#1\t1\t2\t1"),
        "text/Flickr_8k.trainImages.txt": lines(lambda n: f"a{n}.png"),
        "text/Flickr_8k.devImages.txt": "a4.png\n",
        "text/Flickr_8k.testImages.txt": "a5.png\n",
    },
    "Flickr30k": images("flickr30k-images/{}.png")
    | {"results_20130124.token": "".join(f"{n}.png#{v}\t{say(n, v)}\n" for n in NS for v in (0, 1))},
    "lists printed in a CSV": FLAT
    | {"x.csv": lines(lambda n: f'"{[say(n), say(n, 1)]}",a{n}.png', head="raw,filename\n")},
    "arrays printed in a CSV": FLAT
    | {"x.csv": lines(lambda n: f"a{n}.png,\"['{say(n)}'\n '{say(n, 1)}']\"", head="file,caption\n")},
    "CUB": images("images/001.Albatross/a{}.png")
    | others("segmentations/001.Albatross/a{}.png")
    | each("text/001.Albatross/a{}.txt", lambda n: f"{say(n)}\n{say(n, 1)}\n")
    | {"images.txt": lines(lambda n: f"{n} 001.Albatross/a{n}.png"), "classes.txt": "1 001.Albatross\n"},
    "two kinds of file beside": FLAT | each("a{}.txt") | each("a{}.caption", lambda n: say(n, 1)),
    "numbered files": FLAT | each("a{}_0.txt") | each("a{}_1.txt", lambda n: say(n, 1)),
    "numbered columns": FLAT
    | {
        "x.csv": lines(lambda n: f"a{n}.png,{say(n)},{say(n, 1)},", head="file,caption,caption_2,caption_3\n")
    },
    "a list in a dictionary": FLAT | {"x.json": json.dumps(each("a{}", lambda n: [say(n), say(n, 1)]))},
}

CLASSES = images("cat/{}.png", [0, 1]) | images("dog/{}.png", [2, 3])
NO_CAPTIONS = {
    "boxes beside": (FLAT | each("a{}.txt", lambda n: "0 0.5 0.5 0.25 0.1\n" if n else ""), "a1.txt"),
    "boxes elsewhere": (
        images("images/{}.png") | each("labels/{}.txt", lambda n: "car 1 2 30 40\n"),
        "labels/0.txt",
    ),
    "an album's records": (
        FLAT
        | each(
            "a{}.png.json", lambda n: json.dumps({"title": NAMES[n], "description": "" if n else "Hi there"})
        ),
        "a0.png.json",
    ),
    "numbers elsewhere": (CLASSES | each("labels/{}.txt", str), "labels/0.txt"),
    "another version's caption": (images("a.v{}.png", [1]) | {"a.v2.txt": "a dog"}, "a.v2.txt"),
    "numbered classes": (CLASSES | {"classes.txt": "0 cat\n1 dog\n2 cow\n3 hen\n"}, "classes.txt"),
    "class numbers": (
        CLASSES | {"x.csv": lines(lambda n: f"{n}.png,{n // 2}", head="file,label\n")},
        "x.csv",
    ),
    "addresses that match by chance": (
        images("{}.png") | {"cc.tsv": lines(lambda n: f"{say(n)}\thttp://example.org/{3 - n}.png")},
        "cc.tsv",
    ),
    "two columns of text": (
        FLAT | {"x.csv": lines(lambda n: f"a{n}.png,a b,c d", head="file,en,de\n")},
        "x.csv",
    ),
    "boxes under a heading": (
        images("images/{}.png") | each("text/{}.txt", lambda n: "gsd:0.14\n1 2 30 40 plane 0\n"),
        "text/0.txt",
    ),
    "calibrations": (
        images("images/{}.png") | each("calib/{}.txt", lambda n: "P0: 7e+02 0 0 1"),
        "calib/0.txt",
    ),
    "addresses elsewhere": (CLASSES | each("from/{}.txt", "https://example.org/{}".format), "from/0.txt"),
    "a log": (CLASSES | {"fetch_log.txt": lines(lambda n: f"{n}.png was fetched well")}, "fetch_log.txt"),
    "a stray word": (CLASSES | {"x.csv": lines(lambda n: f"{n}.png,New York", head="file,city\n")}, "x.csv"),
    "two columns of numbers": (
        images("{}.png") | {"x.json": dumped(lambda n: {"id": 3 - n, "item_id": n, "caption": say(n)})},
        "x.json",
    ),
    "a numbered image that is gone": (FLAT | images("a0_{}.png", [1]) | {"a0_2.txt": "a hen"}, "a0_2.txt"),
    "a spreadsheet": (CLASSES | {"captions.xlsx": b"PK"}, "captions.xlsx"),
    "an archive": (FLAT | {"text.zip": b"PK"}, "text.zip"),
    "namesakes": (
        images("a/{}.png", [0, 1]) | images("b/{}.png", [0, 1]) | each("text/{}.txt"),
        "text/0.txt",
    ),
}


def as_json(record):
    return lambda n: json.dumps(record(n))


def shard(folder, files):
    members = {name: each.encode() if isinstance(each, str) else each for name, each in files.items()}
    return write_tar(folder / "0.tar", members)


SHARDS = {
    "the first dot": images("{}.image.png") | each("{}.caption.txt") | others("{}.depth.png"),
    "the first dot and plain text": images("d.1/{}.rgb.png") | each("d.1/{}.txt"),
    "masks": images("{}.png")
    | others("{}.mask.png")
    | others("{}_seg.png")
    | others("{}.x.png")
    | each("{}.txt"),
    "a prompt": images("{}.png")
    | each("{}.json", as_json(lambda n: {"prompt": say(n), "negative_prompt": "a b"})),
    "nested JSON": images("{}.png") | each("{}.info.json", as_json(lambda n: {"meta": {"text": say(n)}})),
    "named text": images("{}.png") | each("{}.blip.txt") | each("{}.url.txt", lambda n: "http://example.org"),
    "an archive of folders": images("set/images/{}.png")
    | others("set/masks/{}.png")
    | each("set/text/{}.txt"),
}
