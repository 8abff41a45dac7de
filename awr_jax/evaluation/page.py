"""Renders the HTML reports, which share a style, a script and a comparison slider."""

import base64
import hashlib
from importlib import resources
from typing import Any, NamedTuple

import jinja2
from etils import epath

from awr_jax.images.decoding import from_pixels
from awr_jax.images.rgb import Rgb
from awr_jax.storage import write_bytes

PAGE = "index.html"


class Picture(NamedTuple):
    label: str
    uri: str


def write_page(path: epath.PathLike, template_name: str, **context: Any) -> None:
    """Renders the template `template_name` with `context`, escaping every value, to `path`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("awr_jax.evaluation", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    script = resources.files(__package__).joinpath("page.js").read_text(encoding="utf-8")
    # The content security policy allows only the script with this hash.
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    template = environment.get_template(template_name)
    page = template.render(script=script, script_hash=script_hash, **context)
    write_bytes(path, page.encode(errors="backslashreplace"))  # File names need not be Unicode.


def encode_preview(pixels: Rgb, max_size: int) -> bytes:
    """Returns `pixels` as a JPEG without metadata, of at most `max_size` in height and width."""
    image = from_pixels(pixels).thumbnail_image(max_size, size="down")
    return bytes(image.jpegsave_buffer(Q=88, keep="none"))
