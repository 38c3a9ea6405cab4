import os

import numpy as np
import pytest
from PIL import Image

from dalle2_data import open_source
from dalle2_data.problems import Problems
from dalle2_train.cli.check import check
from dalle2_train.workflow.data_notes import data_notes
from diffusion_core import InputError

from .numbered import encoded_image, write_files, write_folder, write_retrieval, write_shards


def test_check_reports_sizes_captions_and_each_problem(tmp_path, capsys, monkeypatch):
    files = {
        "0001.png": b"junk",
        "0002.png": encoded_image(200, (30, 20)),
        "0002.txt": "a much longer caption",
    }
    monkeypatch.chdir(write_files(write_folder(tmp_path, 10), files | {"odd\x1b[2J.png": encoded_image(0)}))
    check(".")
    printed = capsys.readouterr().out
    assert "Read all of them; 9 are usable" in printed
    assert "width 8 to 30 (median 8), height 8 to 20" in printed and "2 to 4 (median 2) words" in printed
    assert "0001.png: is not a JPEG" in printed and r"odd\x1b[2J.png: has no caption" in printed
    with Image.open("contact-sheet.png") as sheet:
        assert (200, 0, 7) in {colour for _, colour in sheet.getcolors(1 << 16)}
    check(".")
    assert capsys.readouterr().out == printed


def test_check_overwrites_no_other_image(tmp_path):
    with pytest.raises(InputError, match="is not a contact sheet"):
        check(str(write_folder(tmp_path, 2)), out=tmp_path / "0001.png")
    assert (tmp_path / "0001.png").read_bytes() == encoded_image(1)


def test_check_lists_everything_before_it_fails(tmp_path, capsys):
    write_files(write_folder(tmp_path, 10), {f"{n:04d}.png": b"" for n in range(8)})
    with pytest.raises(InputError, match="80% of the samples are unusable"):
        check(str(tmp_path), out=tmp_path / "sheet.png")
    assert "Problems: 8" in capsys.readouterr().out


def test_check_on_stored_embeddings(tmp_path, capsys):
    check(str(write_retrieval(tmp_path, [range(9)])), out=tmp_path / "sheet.png", limit=4)
    printed = capsys.readouterr().out
    assert "9 image embeddings with captions and text embeddings" in printed and "Read 4 " in printed
    assert not (tmp_path / "sheet.png").exists()


def test_check_fails_on_as_many_unreadable_shards_as_stop_training(tmp_path):
    write_shards(write_files(tmp_path, {"00001.tar": b"<html>"}), [3])
    with pytest.raises(InputError, match="50% of"):
        check(str(tmp_path), out=tmp_path / "sheet.png")


def test_problems_are_grouped_and_the_whole_list_is_in_a_file(tmp_path, capsys, caplog):
    data = write_files(write_folder(tmp_path / "data", 200), {f"{n:04d}.png": b"junk" for n in range(40)})
    check(str(data), out=tmp_path / "sheet.png")
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "JPEG" in line]
    assert line.startswith("  40 x is not a JPEG") and line.count(".png") == 3
    listed = (tmp_path / "sheet-problems.log").read_text()
    assert all(f"{n:04d}.png: is not a JPEG" in listed for n in range(40))
    list(open_source(data).scan(8, image_size=4))
    assert caplog.text.count("is not a JPEG") == 1

    check(str(write_folder(data, 200)), out=tmp_path / "sheet.png")
    assert not (tmp_path / "sheet-problems.log").exists()
    with pytest.raises(InputError, match="not a list of problems"):
        check(str(data), out=write_files(tmp_path, {"sheet-problems.log": "mine"}) / "sheet.png")


def test_a_warning_comes_before_commoner_problems_and_long_text_is_cut(caplog):
    problems = Problems()
    for n in range(30):
        problems.note(f"{n}.png", f"has fault {n % 10} ({'word ' * 1000})")
    problems.warn("words\x1b.csv", "is not used")
    assert not caplog.messages
    problems.announce()
    assert caplog.messages[0] == r"words\x1b.csv: is not used" and "18 more, of 6 other kinds" in caplog.text
    assert max(map(len, caplog.messages + problems.lines)) < 500


def test_the_loss_to_cropping_is_counted_and_the_sheet_follows_the_fit(tmp_path, capsys):
    wide = Image.new("RGB", (64, 16), "blue")
    wide.paste("red", (0, 0, 8, 16))
    data = write_folder(tmp_path / "data", 4)
    wide.save(data / "0002.png")

    def shows_the_edge(**flags):
        check(str(data), out=tmp_path / "sheet.png", **flags)
        return (np.asarray(Image.open(tmp_path / "sheet.png")) == (255, 0, 0)).all(2).any()

    assert not shows_the_edge()
    assert (
        "loses 19% of the pictures' area. Of 4 read, 1 (25%) lose over a third: 0002.png"
        in capsys.readouterr().out
    )
    assert shows_the_edge(fit="pad") and "fills 19%" in capsys.readouterr().out
    assert shows_the_edge(image_size="64x16") and "Cropping to 64x16 loses 56%" in capsys.readouterr().out
    assert "0002.png" in data_notes(open_source(data), 8)[0]
    assert data_notes(open_source(data, fit="pad"), 8) == data_notes(open_source(data), None) == []


def test_captions_past_the_context_are_counted_and_never_printed_whole(tmp_path, capsys):
    captions = ["cat " * 75, "cat " * 76, "a cat\n" + "1" * 74, "\u732b" * 2000]
    data = write_files(
        write_folder(tmp_path / "data", 4), {f"000{n}.txt": text for n, text in enumerate(captions)}
    )
    check(str(data), out=tmp_path / "sheet.png")
    printed = capsys.readouterr().out
    assert "3 go past the context of 77 tokens" in printed and "0001.png, 0002.png, 0003.png" in printed
    assert len(printed) < 1000
    check(str(data), out=tmp_path / "sheet.png", first_line=True)
    assert "2 go past" in capsys.readouterr().out
    assert "4 go past" in data_notes(open_source(data), 8, context=16)[0]


def test_a_fifo_or_a_dead_link_among_the_pictures_is_named(tmp_path, capsys):
    data = write_folder(tmp_path / "data", 10)
    os.mkfifo(data / "0000a.png")
    (data / "0000b.png").symlink_to(tmp_path / "gone")
    check(str(write_files(data, {"0000a.txt": "a pipe", "0000b.txt": "a link"})), out=tmp_path / "sheet.png")
    printed = capsys.readouterr().out
    assert "10 are usable" in printed and "0000a.png" in printed and "0000b.png" in printed
