"""Files of options as people save them."""

import json

import pytest

from dalle2_train.workflow.config import merged, parse_assignment, read_settings
from diffusion_core import ConfigError

from .commands import refuse

YAML = "# café\nseed: 3\nprior:\n  train: {lr: 1e-3}\n"
MEANING = {"seed": 3, "prior": {"train": {"lr": 0.001}}}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [YAML, YAML.replace("\n", "\r\n"), YAML.replace("  ", "\xa0\xa0"), json.dumps(MEANING, indent="\t")],
)
def test_every_way_of_saving_gives_the_same_options(tmp_path, text, encoding):
    (tmp_path / "options.txt").write_bytes(text.encode(encoding))
    assert read_settings(tmp_path / "options.txt") == MEANING


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "seed: 1\nseed: 2", "twice"),
        ("a.json", '{"seed": 1, "seed": 2}', "twice"),
        ("a.json", '{"seed": 1,}', "line 1"),
        ("a.yaml", "a: &x [1]\nb: *x", "aliases"),
        ("a.yaml", "seed: !!python/name:os.getcwd", "not valid YAML"),
        ("a.yaml", "- seed", "keys and values"),
        ("a.yaml", "", "keys and values"),
        ("a.yaml", "[" * 5000, "not valid YAML"),
        ("a.yaml", "#" * (2 << 20), "1 MiB"),
        ("a.json", '{"seed": 1' + "0" * 5000 + "}", "not valid JSON"),
    ],
    ids=range(10),
)
def test_an_ambiguous_file_is_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ConfigError, match=message):
        read_settings(tmp_path / name)


def test_a_section_whose_lines_are_commented_out_is_not_dropped_in_silence(tmp_path):
    (tmp_path / "a.yaml").write_text("seed: 1\nprior:\n#  train: {lr: 1}\n")
    with pytest.warns(UserWarning, match="'prior' in line 2 .* turned off"):
        read_settings(tmp_path / "a.yaml")


def test_an_unknown_encoding_is_named(tmp_path):
    (tmp_path / "a.yaml").write_bytes("# Мой запуск на ночь\nseed: 1".encode("cp1251"))
    with pytest.raises(ConfigError, match="save it as UTF-8"):
        read_settings(tmp_path / "a.yaml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps: 10.000", "Write 10 or 10000"),
        ('{"steps": 10.000}', "Write 10 or 10000"),
        ("decoder: {train: {ema_beta: off}}", "decoder.train.0.ema_beta is false, but should be a number"),
    ],
)
def test_what_only_looks_like_a_number_is_refused(pictures, tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    assert message in refuse("run", pictures, "--out", tmp_path / "run", "--config", tmp_path / "a.yaml")


@pytest.mark.parametrize("value", ["010", "1:30", "2024-01-01"])
def test_yaml_does_not_guess_at_octals_times_and_dates(value):
    assert parse_assignment(f"x={value}") == {"x": value}


def test_a_number_changes_one_entry_of_a_list_and_a_name_all():
    base = {"train": [{"lr": 1}, {"lr": 2}]}
    assert merged(base, parse_assignment("train.1.lr=5")) == {"train": [{"lr": 1}, {"lr": 5}]}
    assert merged(base, parse_assignment("train.lr=5")) == {"train": [{"lr": 5}, {"lr": 5}]}
    assert merged(base, {"train": {"0": {"lr": 7}, "lr": 5}}) == {"train": [{"lr": 7}, {"lr": 5}]}
    assert base == {"train": [{"lr": 1}, {"lr": 2}]}


def test_the_predecessors_config_is_sent_to_its_own_flag(tmp_path):
    (tmp_path / "old.json").write_text('{"decoder": {"unets": [{"dim": 8}]}}')
    assert "--config_file" in refuse("decoder", "--config", tmp_path / "old.json")
