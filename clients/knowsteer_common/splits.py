"""Dealing rows into train, validation and test."""

from typing import Literal

Split = Literal["train", "validation", "test"]


def split_of(index: int, count: int) -> Split:
    """50% train, 10% validation and 40% test."""
    return "train" if index < 0.5 * count else "validation" if index < 0.6 * count else "test"


def split_by_turn(index: int) -> Split:
    """The same shares, dealt in turn, so that a longer list keeps a shorter one's splits."""
    return split_of((0, 5, 6, 1, 7, 2, 8, 3, 9, 4)[index % 10], 10)
