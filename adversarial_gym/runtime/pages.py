"""HTML pages. Every value is escaped, so names from users and models stay text."""

from base64 import b64encode
from collections.abc import Mapping
from typing import Any

import jinja2


def render_page(package: str, template: str, /, **values: Any) -> bytes:
    """Render a template of `package`, which may extend the `page.html` beside this file."""
    loaders = [jinja2.PackageLoader(name) for name in (package, __package__)]
    templates = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    page = templates.get_template(template).render(values)
    return page.encode(errors="replace")  # a file's name may not be Unicode


def embed(files: Mapping[str, bytes], kind: str) -> dict[str, str]:
    """Images as addresses that hold them, so that a page needs no other file."""
    return {
        name: f"data:image/{kind};base64,{b64encode(file).decode()}" for name, file in files.items()
    }
