"""The studio's HTTP API, and who and what its server answers."""

import json
import os
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from gradio_client import Client

from dalle2_train.pipeline.writer import read_settings
from dalle2_train.web.server import is_loopback

from ..pipeline.command import run
from ..pipeline.models import tiny_dalle2
from .server import serving


@pytest.fixture(scope="module")
def studio(tmp_path_factory):
    folder = tmp_path_factory.mktemp("studio")
    tiny_dalle2().save_pretrained(folder / "model")
    with (
        serving(folder, "model") as (address, _),
        httpx.Client(base_url=address, trust_env=False, timeout=60) as http,
    ):
        yield SimpleNamespace(address=address, folder=folder, http=http)


def generate(http, **options):
    """The last event's name, and its data."""
    event = http.post("/gradio_api/call/v2/generate", json=options).json()["event_id"]
    name, data = re.findall(r"event: (\w+)\ndata: (.*)", http.get(f"/gradio_api/call/generate/{event}").text)[
        -1
    ]
    return name, json.loads(data)


def test_ten_clients_at_once_each_get_their_own_images(studio, tmp_path, capsys):
    def ask(number):
        _, (files,) = generate(studio.http, prompt=f"a cat {number}", seed=number, num=2)
        return [studio.http.get(file["url"]).content for file in files]

    with ThreadPoolExecutor(10) as pool:
        results = list(pool.map(ask, range(10)))
    for number, contents in enumerate(results):
        options = f"a cat {number}", "--seed", number, "--num", 2, "--out", tmp_path
        files = run(capsys, "generate", studio.folder / "model", *options)[1].splitlines()
        assert contents == [Path(file).read_bytes() for file in files]


def test_the_manuals_example_works(studio, tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/studio.md").read_text(encoding="utf-8")
    code, names = re.search(r"```py\n(.*?)```", manual, re.S)[1], {}
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(
        "gradio_client.Client",
        lambda _: Client(studio.address, analytics_enabled=False, download_files=tmp_path),
    )
    exec(code, names)
    assert [read_settings(file)["seed"] for file in names["files"]] == [7, 8]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"prompt": "a cat", "num": 17}, "1 to 16 images"),
        ({"prompt": "a cat" * 401}, "2,000 characters"),
        ({"prompt": "a cat", "steps": 0}, "--steps"),
        ({"prompt": " "}, "prompt is missing"),
    ],
)
def test_a_mistake_is_named(studio, options, words):
    name, data = generate(studio.http, **options)
    assert name == "error" and words in str(data)


def test_it_serves_only_its_own_images_and_only_under_a_local_name(studio):
    _, ((image,),) = generate(studio.http, prompt="a cat")
    assert studio.http.get(image["url"]).status_code == 200
    for file in studio.folder / "model/pipeline.json", "model/pipeline.json":
        assert studio.http.get(f"/gradio_api/file={file}").status_code == 403
    for route in "file=", "proxy=":
        assert "only its own" in studio.http.get(f"/gradio_api/{route}{studio.address}/config").text
    assert studio.http.get(image["url"], headers={"Host": "elsewhere.invalid"}).status_code == 403


def test_an_upload_past_the_limit_is_refused(studio):
    assert (
        studio.http.post("/gradio_api/upload", files={"files": ("a.png", bytes(2**25 + 1))}).status_code
        == 413
    )


def test_a_password_guards_the_page_and_the_api(studio, monkeypatch):
    monkeypatch.setenv("DALLE2_PASSWORD", "sésame")
    with (
        serving(studio.folder, "model") as (address, _),
        httpx.Client(base_url=address, trust_env=False) as http,
    ):
        assert http.post("/login", data={"username": "me", "password": "sesame"}).status_code == 400
        assert http.post("/gradio_api/call/v2/generate", json={"prompt": "a cat"}).status_code == 401
        assert http.post("/login", data={"username": "me", "password": "sésame"}).status_code == 200
        assert generate(http, prompt="a cat")[0] == "complete"


def test_another_host_needs_a_password(capsys, monkeypatch):
    monkeypatch.delenv("DALLE2_PASSWORD", raising=False)
    status, _, error = run(capsys, "serve", "absent", "--host", "0.0.0.0")
    assert status == 2 and "needs a password" in error
    assert all(map(is_loopback, ["localhost", "::1", "127.0.0.2"]))
    assert not any(map(is_loopback, ["", "::", "localhost.invalid"]))


def test_a_port_in_use_is_named(studio, capsys, monkeypatch):
    monkeypatch.chdir(studio.folder)
    monkeypatch.setattr("os.environ", dict(os.environ))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, error = run(capsys, "serve", "model", "--port", taken.getsockname()[1])
    assert status == 2 and "Give another --port" in error
