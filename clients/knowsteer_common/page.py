"""Reports as one HTML page with nothing to fetch. Every value is escaped."""

import base64
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from knowsteer_common.charts import Drawn, Table
from knowsteer_common.drawing import svg


def render(package: str, **values: Any) -> str:
    """Fill the package's `report.html`, which extends `page.html`."""
    loader = ChoiceLoader([PackageLoader(package, "."), PackageLoader("knowsteer_common", ".")])
    pages = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    pages.tests["table"], pages.filters["image"] = (lambda chart: isinstance(chart, Table)), _image
    return pages.get_template("report.html").render(values)


def _image(chart: Drawn) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(svg(chart).encode()).decode()
