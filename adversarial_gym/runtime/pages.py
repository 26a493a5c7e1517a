"""HTML pages. Every value is escaped, so names from users and models stay text."""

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
