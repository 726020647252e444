"""Self-contained HTML pages, autoescaped so that prompts and names cannot inject markup."""

import base64
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from .image_encoding import encode_jpeg

_SHARED_TEMPLATE_DIRECTORY = Path(__file__).parents[1] / "templates"
_THUMBNAIL_SIZE = 384


def render_page(template: Path, **values: Any) -> bytes:
    """Render a Jinja template, which may extend `page.html`, and return UTF-8 HTML."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([template.parent, _SHARED_TEMPLATE_DIRECTORY]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["data_uri"] = _encode_data_uri
    return environment.get_template(template.name).render(values).encode(errors="replace")


def _encode_data_uri(image: Image.Image, max_size: int = _THUMBNAIL_SIZE) -> str:
    jpeg = encode_jpeg(image, max_size, quality=90, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
