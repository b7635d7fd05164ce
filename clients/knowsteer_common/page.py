"""Reports as one HTML page with nothing to fetch. Every value is escaped."""

import base64
from collections.abc import Mapping
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from knowsteer_common.charts import Drawn, Table
from knowsteer_common.drawing import svg


def render(package: str, terms: Mapping[str, str] | None = None, **values: Any) -> str:
    """Fill the package's `report.html`, which extends `page.html`.

    Each of `terms` is explained under the first table that has it as a heading or a row's name.
    """
    unexplained = dict(terms or {})

    def new_terms(table: Table) -> dict[str, str]:
        used = [*table.columns, *(row[0] for row in table.rows)]
        return {term: unexplained.pop(term) for term in used if term in unexplained}

    loader = ChoiceLoader([PackageLoader(package, "."), PackageLoader("knowsteer_common", ".")])
    pages = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    pages.tests["table"], pages.filters["image"] = (lambda chart: isinstance(chart, Table)), _image
    pages.filters["new_terms"] = new_terms
    return pages.get_template("report.html").render(values)


def _image(chart: Drawn) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(svg(chart).encode()).decode()
