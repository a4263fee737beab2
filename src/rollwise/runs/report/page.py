"""Filling a template. Everything is escaped, since text from models and data ends up in the page."""

import html
from pathlib import Path
from typing import Any

import jinja2

from rollwise.errors import RollwiseError
from rollwise.runs.inspection.quoting import shortened
from rollwise.runs.report.charts import colour, short
from rollwise.storage.files import atomically

_MARK = b"--faint: #8884; --soft: "  # the style of every report there is begins so
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("rollwise.runs.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {"short": short, "shortened": shortened, "percent": "{:.1%}".format}
_TEMPLATES.globals["colour"] = colour


def check_page(folder: Path) -> None:
    """Refuse to replace a `report.html` that rollwise did not write."""
    path = folder / "report.html"
    if path.is_dir() or (path.exists() and _MARK not in path.read_bytes()):
        raise RollwiseError(f"{path} is not a report of rollwise's, and would be overwritten. Move it away.")


def write_page(folder: Path, template: str, **values: Any) -> Path:
    check_page(folder)
    with atomically(folder / "report.html") as partial:
        partial.write_text(_TEMPLATES.get_template(template).render(values), "utf-8", errors="replace")
    return folder / "report.html"


def inline_report(folder: Path) -> str | None:
    """A frame that holds the report, for a notebook. Neither page can reach the other's styles or scripts."""
    path = folder / "report.html"
    if not path.exists():
        return None
    page = html.escape(path.read_text("utf-8"))
    style = "width: 100%; height: 48rem; border: 0; background: Canvas"
    return f'<iframe title="Report" sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'
