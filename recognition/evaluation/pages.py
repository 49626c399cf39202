"""Self-contained HTML pages. What their templates are given is escaped, and so stays text."""

import base64
import io

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image


def render_page(template: str, **values: object) -> str:
    """`template` is a path within this package."""
    loader = PackageLoader(__package__, ".")
    templates = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    templates.filters["inline"] = _data_address
    # A file name that is not valid Unicode must not stop the page from being written.
    return templates.get_template(template).render(values).encode(errors="replace").decode()


def _data_address(picture: Image.Image, kind: str = "png") -> str:
    encoded = io.BytesIO()
    picture.save(encoded, kind, quality=90)
    return f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}"
