"""HTML pages. Every value is escaped, so names from users and models stay text."""

from pathlib import Path
from typing import Any

import jinja2

from adversarial_gym.runtime.stored_files import write_atomically


def write_page(file: Path, package: str, template: str, /, **values: Any) -> None:
    """Render a template of `package`, which may extend the `page.html` beside this file."""
    loaders = [jinja2.PackageLoader(name) for name in (package, __package__)]
    templates = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    page = templates.get_template(template).render(values)
    write_atomically(file, page.encode(errors="replace"))  # a file's name may not be Unicode
