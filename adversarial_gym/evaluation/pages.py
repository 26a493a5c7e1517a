"""HTML pages. Every value is escaped, so names from users and models stay text."""

from pathlib import Path
from typing import Any

import jinja2

from adversarial_gym.core.checkpoint import write_atomically

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("adversarial_gym.evaluation"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)


def write_page(file: Path, template: str, **values: Any) -> None:
    page = _TEMPLATES.get_template(template).render(values)
    write_atomically(file, page.encode(errors="replace"))  # a file's name may not be Unicode
