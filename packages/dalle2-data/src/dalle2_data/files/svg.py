"""Drawing SVG files with resvg, which has no network access and runs no scripts."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from ..problems import BadSample
from .storage import Unavailable

MAX_BYTES, MAX_SECONDS = 32 << 20, 60
# resvg takes any other link of an image for a path, and would draw that file.
SELF_CONTAINED = re.compile(r"#[^/\\]*|data:image/(png|jpe?g|gif|webp);base64,[\w+/=\s]*")
# resvg draws no text if its default fonts are missing, as they are on most Linux machines.
LINUX_FONTS = {
    "font_family": "DejaVu Serif",
    "serif_family": "DejaVu Serif",
    "sans_serif_family": "DejaVu Sans",
    "monospace_family": "DejaVu Sans Mono",
}
PROGRAM = """
import sys
sys.path.append(sys.argv[1])
import json, resvg_py
sys.stdout.buffer.write(resvg_py.svg_to_bytes(**json.loads(sys.stdin.buffer.read())))
"""


def is_svg(content: bytes) -> bool:
    start = content[:4096].replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")  # In any Unicode form.
    return start.startswith((b"<?xml", b"<svg", b"<!--", b"<!DOCTYPE svg"))


def draw_svg(content: bytes, side: int, notes: list[str]) -> bytes:
    """A PNG whose longer side is `side`, whatever size the file asks for."""
    if len(content) > MAX_BYTES:
        raise BadSample(f"is an SVG file larger than {MAX_BYTES >> 20} MiB; convert it to PNG")
    root = ElementTree.fromstring(content)  # It opens no outside entity, and limits the growth of others.
    has_text = False
    for element in root.iter():
        tag = element.tag.rpartition("}")[2]
        has_text |= tag == "text"
        for name, link in element.items():
            if name.endswith("href") and not SELF_CONTAINED.fullmatch(link):
                del element.attrib[name]
                if tag in ("image", "feImage", "use"):
                    notes.append("links to other files, and is drawn without them")
    options = {"width": side, "height": side, "dpi": 96, "skip_system_fonts": not has_text}
    fonts = LINUX_FONTS if sys.platform == "linux" else {}
    return _run_resvg(options | fonts | {"svg_string": ElementTree.tostring(root, "unicode")})


def _run_resvg(options: dict[str, Any]) -> bytes:
    """In a process of its own, because deep nesting crashes it, and filters can take any time."""
    import resvg_py

    command = [sys.executable, "-I", "-S", "-c", PROGRAM, str(Path(resvg_py.__file__).parents[1])]
    try:
        # In a new session, Ctrl-C leaves it to finish the batch.
        done = subprocess.run(
            command,
            input=json.dumps(options).encode(),
            capture_output=True,
            timeout=MAX_SECONDS,
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        raise BadSample(f"takes more than {MAX_SECONDS} s to draw; convert it to PNG") from None
    except OSError as error:
        raise Unavailable(f"Cannot start a process to draw an SVG file: {error}. Try again.") from error
    if done.returncode < 0 and signal.Signals(-done.returncode).name not in ("SIGSEGV", "SIGBUS", "SIGABRT"):
        raise Unavailable("The process that was drawing an SVG file was killed. Run the command again.")
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise BadSample(f"is an SVG file that cannot be drawn ({cause or 'resvg crashed'})")
    return done.stdout
