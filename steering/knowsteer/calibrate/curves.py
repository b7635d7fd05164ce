"""The plots that several stages share."""

from collections.abc import Mapping

import numpy as np
from sklearn.metrics import roc_curve

from knowsteer.calibrate.statistics import bins_of
from knowsteer_common.charts import DIAGONAL, Plot, Series

_FEWEST = 5  # Rows in a bin that is worth a point.


def layer_plot(title: str, curve: Mapping[int, float]) -> Plot:
    series = Series(name="a probe on this layer", x=[*curve], y=[*curve.values()])
    return Plot(title=title, x_label="layer", y_label="AUROC", series=[series])


def roc_plot(title: str, labels: np.ndarray, scores: Mapping[str, np.ndarray]) -> Plot:
    series = [DIAGONAL]
    for name, values in scores.items():
        if len(set(labels)) == 2:
            x, y = np.unique(np.round(roc_curve(labels, values)[:2], 3), axis=1).tolist()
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
