import json
import shutil

import pytest

from dalle2_train.cli import main

from .toy import write_bars


def command(capsys, *words):
    with pytest.raises(SystemExit) as end:
        main([str(word) for word in words])
    printed = capsys.readouterr()
    return end.value.code, printed.out + printed.err


def record(run):
    return json.loads((run / "evaluation.json").read_text())


def test_a_run_is_evaluated_on_its_own_split_wherever_the_data_is(tmp_path, capsys):
    run, data, moved = tmp_path / "run", tmp_path / "data", tmp_path / "moved"
    write_bars(data, 24)
    options = "--preset", "debug", "--steps", 2, "--set", "data.held_out=6"
    assert command(capsys, "run", data, "--out", run, *options)[0] == 0
    first = record(run)
    shutil.move(data, moved)
    status, said = command(capsys, "evaluate", run)
    assert (status, "--data" in said) == (2, True)

    status, said = command(capsys, "evaluate", run, "--data", moved)
    assert (status, record(run)["samples"]) == (0, 6)
    assert "Unet 1 (weak): it generates noise" in said
    assert record(run)["scores"]["ema"] == first["scores"]["ema"]
    assert "<th>online</th>" in (run / "report.html").read_text(encoding="utf-8")

    # A run from someone else must not get to run a command.
    stored = json.loads((run / "run.json").read_text()) | {"data": f"pipe:touch {tmp_path / 'ran'}"}
    (run / "run.json").write_text(json.dumps(stored))
    status, said = command(capsys, "evaluate", run)
    assert (status, "records a command" in said, (tmp_path / "ran").exists()) == (2, True, False)


def test_a_folder_of_models_is_evaluated_on_given_data(run, data, capsys):
    assert "does not record its data" in command(capsys, "evaluate", run)[1]
    options = (
        "--no-online",
        "--set",
        "evaluation.samples=9",
        "--set",
        "evaluation.pictures=2",
        "--set",
        "evaluation.fid.feature=64",
    )
    status, said = command(capsys, "evaluate", run, "--data", data, *options)
    assert (status, record(run)["samples"], list(record(run)["scores"])) == (0, 9, ["ema"])
    assert "The metric fid is left out" in said
    (run / "report.html").unlink()
    assert command(capsys, "report", run)[0] == 0
    assert "The metric fid is left out" in (run / "report.html").read_text(encoding="utf-8")


def test_a_misspelt_option_suggests_the_nearest(run, data, capsys):
    status, said = command(capsys, "evaluate", run, "--data", data, "--set", "evaluation.sample=9")
    assert (status, "Did you mean 'samples'" in said) == (2, True)


@pytest.mark.parametrize("name", ["evaluate", "report"])
def test_a_folder_without_a_run_is_refused_and_left_alone(name, tmp_path, capsys):
    for folder in tmp_path, tmp_path / "missing":
        status, said = command(capsys, name, folder)
        assert (status, "holds no run" in said) == (2, True)
    assert not list(tmp_path.iterdir())
