"""Serving the page: who may reach it, and which files it hands out."""

import ipaddress
import os
import re
import secrets
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from diffusion_core.errors import InputError, import_extra

MOST_UPLOADED_BYTES, MOST_WAITING = 2**25, 64
# Through these routes, Gradio would fetch any public address for a visitor.
_RELAYS = re.compile(r"/(proxy=|file[=/]\w+:/)")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def serve(
    open_studio: Callable[[], Any],
    host: str,
    port: int | None,
    password: str | None,
    say: Callable[[str], None],
) -> None:
    """Until it is interrupted. The model loads after all that could be refused without it."""
    if not (password or is_loopback(host)):
        raise InputError(
            f"Others could reach the studio at {host}, so it needs a password. "
            "Give --password, or set DALLE2_PASSWORD."
        )
    with tempfile.TemporaryDirectory(prefix="dalle2-studio-", ignore_cleanup_errors=True) as served:
        # Gradio hands out all that is in these folders, and by default shares them with other programs.
        folders = dict.fromkeys(("GRADIO_TEMP_DIR", "GRADIO_EXAMPLES_CACHE"), served)
        os.environ.update(folders, GRADIO_ANALYTICS_ENABLED="False", GRADIO_ALLOWED_PATHS="")
        own = f"localhost,127.0.0.1,{host}"  # Gradio checks that it is up by calling itself.
        os.environ["no_proxy"] = ",".join(filter(None, (own, os.getenv("no_proxy") or os.getenv("NO_PROXY"))))
        from .controls import gr
        from .page import Page

        middleware = import_extra("starlette.middleware", "dalle2-train", "web").Middleware
        blocks = Page(studio := open_studio(), Path(served)).blocks.queue(max_size=MOST_WAITING)
        fonts = {"font": ["system-ui", "sans-serif"], "font_mono": ["ui-monospace", "monospace"]}
        try:
            _, address, _ = blocks.launch(
                server_name=f"[{host}]" if ":" in host else host,
                server_port=port,
                auth=(lambda _, given: secrets.compare_digest(given.encode(), password.encode()))
                if password
                else None,
                auth_message="Any name will do.",
                app_kwargs={"middleware": [middleware(_guarded, local_only=not password)]},
                theme=gr.themes.Default(primary_hue="indigo", **fonts).set(
                    body_text_color_subdued="*neutral_500"
                ),
                css_paths=Path(__file__).with_name("page.css"),
                max_file_size=MOST_UPLOADED_BYTES,
                state_session_capacity=200,
                footer_links=["api"],
                **dict.fromkeys(
                    ("share", "ssr_mode", "mcp_server", "enable_monitoring", "run_history"), False
                ),
                prevent_thread_lock=True,
                quiet=True,
            )
        except OSError as error:
            place = f"{host}, port {port}" if port else host
            raise InputError(f"Cannot listen on {place}. Give another --port or --host.") from error
        say(f"The studio is at {address} until you press Ctrl-C.")
        try:
            blocks.block_thread()
        finally:
            studio.closed = True


def _guarded(app: Any, local_only: bool) -> Any:
    """Without a password only local names are answered, since any site can point its name at this port."""

    async def guard(scope: dict[str, Any], receive: Any, send: Any) -> None:
        host = dict(scope.get("headers", ())).get(b"host", b"localhost").decode("latin-1")
        foreign = local_only and not is_loopback(re.sub(r":\d+$", "", host).strip("[]"))
        if foreign or _RELAYS.search(scope.get("path", "")):
            await send({"type": "http.response.start", "status": 403})
            await send(
                {"type": "http.response.body", "body": b"The studio serves only its own page and images."}
            )
        else:
            await app(scope, receive, send)

    return guard
