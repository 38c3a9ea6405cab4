import pytest
from PIL import Image

from dalle2_train.cli.check import check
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
