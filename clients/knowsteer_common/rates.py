"""Calibration still imports these from here."""

from knowsteer_common.statistics import threshold, wilson

__all__ = ["threshold", "wilson"]
