"""Drawing SVG files with resvg, which has no network access and runs no scripts."""

import re
from xml.etree import ElementTree

from ..problems import BadSample

MAX_BYTES = 32 << 20
# resvg takes any other link of an image for a path, and would draw that file.
SELF_CONTAINED = re.compile(r"#[^/\\]*|data:image/(png|jpe?g|gif|webp);base64,[\w+/=\s]*")


def is_svg(content: bytes) -> bool:
    start = content[:4096].replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")  # In any Unicode form.
    return start.startswith((b"<?xml", b"<svg", b"<!--", b"<!DOCTYPE svg"))


def draw_svg(content: bytes, side: int, notes: list[str]) -> bytes:
    """A PNG whose longer side is `side`, whatever size the file asks for."""
    from resvg_py import svg_to_bytes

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
    text = ElementTree.tostring(root, "unicode")
    try:
        return bytes(svg_to_bytes(text, width=side, height=side, dpi=96, skip_system_fonts=not has_text))
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # A panic in Rust is no Exception.
        raise ValueError(str(error)) from None
