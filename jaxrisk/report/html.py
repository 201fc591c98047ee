"""Renders self-contained HTML pages."""

import base64
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jinja2

from jaxrisk.core.files import write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PAGE_FILE_NAME = "report.html"


class EmbeddedPlot(NamedTuple):
    """A plot as the templates show it."""

    title: str
    caption: str
    png_base64: str
    width_inches: float

    @classmethod
    def from_png(cls, title: str, caption: str, figure: "Figure", png: bytes) -> Self:
        """Return the plot for `png`, which is a rendering of `figure`."""
        return cls(title, caption, base64.b64encode(png).decode(), figure.get_figwidth())


def write_page(path: Path, template_name: str, **variables: Any) -> None:
    """Render a template of this package to `path`. All text in `variables` is escaped."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxrisk.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["number"] = _format_number
    page = environment.get_template(template_name).render(**variables)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(page, "utf-8")


def _format_number(value: object) -> object:
    return f"{value:.5g}" if isinstance(value, float) else value
