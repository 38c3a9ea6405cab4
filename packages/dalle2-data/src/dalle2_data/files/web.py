"""How web servers are asked, and what the errors of remote file systems mean."""

from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from diffusion_core.errors import import_extra

STALL_SECONDS = 60
MAX_ASKED_WAIT = 60
MISSING, DENIED, PASSING = (404, 410), (401, 403, 407), (408, 425, 429)


def web_options(url: str) -> dict[str, Any]:
    """For fsspec. Left alone, aiohttp ignores proxies, and ends any download after five minutes."""
    from urllib.request import getproxies, proxy_bypass

    from fsspec.config import conf

    aiohttp, address = import_extra("aiohttp", "dalle2-data", "http"), urlsplit(url)
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=STALL_SECONDS, sock_read=STALL_SECONDS)
    own = {name: value for scheme in ("http", "https") for name, value in conf.get(scheme, {}).items()}
    options = {"client_kwargs": {"trust_env": True, "timeout": timeout} | own.get("client_kwargs", {})}
    # Even so, it knows neither ALL_PROXY nor a proxy that is written without http://.
    proxies: dict[str, Any] = getproxies()
    proxy = proxies.get(address.scheme) or proxies.get("all", "")
    is_found = proxies.get(address.scheme, "").startswith("http://")
    if proxy and not (is_found or proxy.startswith("socks") or proxy_bypass(address.hostname or "")):
        options["proxy"] = proxy if "://" in proxy else f"http://{proxy}"
    return options | {name: value for name, value in own.items() if name != "client_kwargs"}


@contextmanager
def as_default(options: dict[str, Any]) -> Iterator[None]:
    """For a library that makes its own file system, and takes no options."""
    from fsspec.config import conf

    before = conf.copy()
    conf.update(http=options, https=options)
    try:
        yield
    finally:
        conf.clear()
        conf.update(before)


class Failure(NamedTuple):
    cause: str
    is_missing: bool = False
    is_denied: bool = False
    is_final: bool = False
    """Whether asking again would give the same answer."""
    asked_wait: float = 0


def diagnose(error: BaseException) -> Failure:
    """fsspec raises FileNotFoundError from whatever kept it from opening a file, so its cause counts."""
    from asyncio import TimeoutError as AsyncTimeout

    while isinstance(error, FileNotFoundError) and error.__cause__ and _is_transport(error.__cause__):
        error = error.__cause__
    response = getattr(error, "response", error)  # The Hub's errors hold one, and aiohttp's are like one.
    status = getattr(response, "status", None) or getattr(response, "status_code", None)
    if isinstance(status, int) and status >= 400:
        by_proxy = "Proxy" in type(error).__name__
        phrase = next((each.phrase for each in HTTPStatus if each == status), "")
        asked = (getattr(response, "headers", None) or {}).get("Retry-After", "")
        return Failure(
            f"the {'proxy' if by_proxy else 'server'} answered {status} {phrase}".strip(),
            is_missing=status in MISSING and not by_proxy,
            is_denied=status in DENIED,
            is_final=status < 500 and status not in (*PASSING, *MISSING),
            asked_wait=min(int(asked[:9]), MAX_ASKED_WAIT) if asked.isdecimal() else 0,
        )
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return Failure("it is no longer there", is_missing=True)
    if isinstance(error, AsyncTimeout | TimeoutError):
        return Failure("the connection stalled, and timed out")
    return Failure(str(error) or type(error).__name__, is_denied=isinstance(error, PermissionError))


def _is_transport(error: BaseException) -> bool:
    """Other causes, such as S3's NoSuchKey, are a file system's own way to say that a file is missing."""
    has_status = hasattr(getattr(error, "response", None), "status_code")
    return (
        has_status or isinstance(error, OSError) or type(error).__module__.startswith(("aiohttp", "asyncio"))
    )
