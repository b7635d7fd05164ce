"""How well scores foretell a label, as plots."""

from collections.abc import Mapping

import numpy as np

from knowsteer_common.charts import DIAGONAL, Plot, Series
from knowsteer_common.statistics import bins_of, roc_curve

_FEWEST = 5  # Rows in a bin that is worth a point.


def roc_plot(title: str, labels: np.ndarray, scores: Mapping[str, np.ndarray]) -> Plot:
    series = [DIAGONAL]
    for name, values in scores.items():
        if len(set(labels)) == 2:
            x, y = np.unique(np.round(roc_curve(labels, values), 3), axis=1).tolist()
            series.append(Series(name=name, x=x, y=y, style="curve"))
    title = f"ROC of {title} (n = {len(labels):,})"
    return Plot(title=title, x_label="false alarms", y_label="recall", series=series)


def reliability_plot(title: str, labels: np.ndarray, chances: Mapping[str, np.ndarray]) -> Plot:
    series = [DIAGONAL]
    for name, values in chances.items():
        bins = bins_of(values)
        full = [rows for index in np.unique(bins) if (rows := bins == index).sum() >= _FEWEST]
        x, y = ([float(each[rows].mean()) for rows in full] for each in (values, labels))
        series.append(Series(name=name, x=x, y=y))
    title = f"Reliability of {title} (n = {len(labels):,})"
    return Plot(title=title, x_label="score", y_label="real frequency", series=series)
