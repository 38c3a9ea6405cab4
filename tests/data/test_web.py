import io
import os
from urllib.parse import urlsplit

import pytest

from dalle2_data import get_reader, open_source
from dalle2_data.files import storage, web

from .numbered import scanned, write_files, write_retrieval, write_shards
from .servers import QuietHandler, web_server


@pytest.fixture(autouse=True)
def quick_and_direct(monkeypatch):
    monkeypatch.setattr(storage, "RETRY_WAITS", (0, 0))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


def answering(statuses, **headers):
    """Takes a status from the list for each request, and serves files once it is empty."""

    class Handler(QuietHandler):
        def send_head(self):
            if not statuses:
                return super().send_head()
            self.send_response(statuses.pop(0))
            for name, value in headers.items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()
            return None

        do_CONNECT = send_head

    return Handler


def download(url):
    storage.download(url, target := io.BytesIO())
    return target.getvalue()


def peek(url):
    def read():
        with storage.open_file(url, start_only=True) as file:
            return file.read(4)

    return storage.retrying(url, read)


@pytest.mark.parametrize(
    "read", [download, peek, storage.read_bytes, lambda url: storage.find(f"{url}/*.tar")]
)
@pytest.mark.parametrize(
    ("status", "error", "message"),
    [
        (401, storage.Denied, "401 Unauthorized"),
        (403, storage.Denied, "403 Forbidden"),
        (429, storage.Unavailable, "429 Too Many Requests"),
        (503, storage.Unavailable, "503 Service Unavailable"),
    ],
)
def test_a_status_is_reported_as_what_it_is(tmp_path, read, status, error, message):
    with web_server(tmp_path, answering([status] * 50)) as url, pytest.raises(error, match=message):
        read(f"{url}/a")


@pytest.mark.parametrize("read", [download, peek, storage.read_bytes])
def test_only_an_absent_file_is_missing_and_a_busy_server_is_asked_again(tmp_path, read):
    with web_server(write_files(tmp_path, {"a": "data"}), answering([429, 503])) as url:
        assert read(f"{url}/a") == b"data"
        with pytest.raises(storage.Missing):
            read(f"{url}/b")
    with pytest.raises(storage.Unavailable, match="connect"):
        read(f"{url}/a")


def test_the_wait_that_a_server_asks_for_is_kept_within_bounds(tmp_path, monkeypatch):
    waits = []
    monkeypatch.setattr(storage.time, "sleep", waits.append)
    for asked in "7", "86400":
        with web_server(write_files(tmp_path, {"a": "data"}), answering([429], Retry_After=asked)) as url:
            assert download(f"{url}/a") == b"data"
    assert waits == [7, web.MAX_ASKED_WAIT]


def test_a_download_has_no_time_limit_but_a_stall_ends_it(tmp_path, monkeypatch):
    class Stalling(QuietHandler):
        def copyfile(self, source, target):
            target.write(source.read(2))
            self.rfile.read(1)  # Until the client hangs up.

    assert web.web_options("http://127.0.0.1")["client_kwargs"]["timeout"].total is None
    monkeypatch.setattr(web, "STALL_SECONDS", 0.05)
    folder = write_files(tmp_path, {"a": "data"})
    with web_server(folder, Stalling) as url, pytest.raises(storage.Unavailable, match="stalled"):
        download(f"{url}/a")


def test_a_cut_download_is_fetched_again(tmp_path):
    cuts = [3000]

    class Cutting(QuietHandler):
        def copyfile(self, source, target):
            target.write(source.read(cuts.pop() if cuts else None))

    numbers = write_shards(tmp_path, [8])
    with web_server(tmp_path, Cutting) as url:
        source = open_source(f"{url}/00000.tar")
        assert sorted(scanned(source)) == numbers and not source.problems and not cuts


def test_a_server_without_ranges_still_gives_any_piece(tmp_path):
    with (
        web_server(write_files(tmp_path, {"a": bytes(200_000) + b"end"})) as url,
        storage.open_file(f"{url}/a") as file,
    ):
        file.seek(-3, io.SEEK_END)
        assert file.read() == b"end"


@pytest.mark.parametrize(
    ("variable", "scheme", "start"),
    [
        ("HTTPS_PROXY", "https", "http://"),
        ("http_proxy", "http", "http://"),
        ("ALL_PROXY", "https", "http://"),
        ("https_proxy", "https", ""),
    ],
)
def test_proxies_are_honoured(tmp_path, monkeypatch, variable, scheme, start):
    folder = write_files(tmp_path, {"a": "data"})
    with web_server(folder) as url, web_server(folder, answering([407])) as proxy:
        monkeypatch.setenv(variable, proxy.replace("http://", start))
        with pytest.raises(storage.Denied, match="407 Proxy Authentication"):
            download(f"{url}/a".replace("http", scheme))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert download(f"{url}/a") == b"data"


def test_embedding_reader_uses_the_proxy_too(tmp_path, monkeypatch):
    class Proxy(QuietHandler):
        def translate_path(self, path):
            return super().translate_path(urlsplit(path).path)

    folder = write_retrieval(tmp_path, [range(3)])
    with web_server(folder, answering([403] * 50)) as url, web_server(folder, Proxy) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy)
        assert get_reader(False, f"{url}/img_emb", txt_url=f"{url}/text_emb")[0].count == 3
