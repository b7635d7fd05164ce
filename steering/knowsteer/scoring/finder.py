"""Finding the names in a text, from what the model makes of each of its tokens.

Three probes give each token's log-odds, against being an ordinary token, of starting a name, of
continuing one, and of following one. The names are the spans whose log-odds sum highest.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from knowsteer_common.errors import RequestError
from knowsteer_common.spec import MAX_ENTITIES, EntitySpan
from knowsteer_common.words import MID_WORD


@dataclass(frozen=True)
class Region:
    """One message's text, and the tokens that spell it."""

    message: int
    text: str
    first: int  # The position of its first token.
    edges: list[tuple[int, int]]  # Each token's characters in the text, less any leading space.

    @staticmethod
    def ending(pieces: Sequence[str], text: str, message: int = 0) -> "Region":
        """`pieces` is the text of each token of a prompt, up to the message's last."""
        at = "".join(pieces).rfind(text.strip())
        if at < 0:
            raise RequestError("entities", "the tokenizer rewrites this text, so list the names.")
        opening, end = len(text) - len(text.lstrip()), len(text.rstrip())
        cuts = pairwise(accumulate(map(len, pieces), initial=opening - at))
        own = {
            position: (max(high - len(piece.lstrip()), opening), min(high, end))
            for position, (piece, (low, high)) in enumerate(zip(pieces, cuts, strict=True))
            if high > opening and low < end
        }
        return Region(message, text, min(own, default=len(pieces) - 1), list(own.values()))

    def can_cut(self, index: int, side: int) -> bool:
        """Whether a name can start (side 0) or end (side 1) with this token."""
        start, end = edges = self.edges[index]
        return start < end and not MID_WORD.match(self.text, edges[side])


@dataclass(frozen=True)
class Name:
    text: str
    span: EntitySpan
    last_token: int


def find_names(region: Region, odds: Sequence[Sequence[float]]) -> list[Name]:
    """`odds` has (start, inside, after) for each of the region's tokens, and for one more."""
    # Each is the best path so far: its sum, and its names as a chain of (first, last, earlier).
    closed: tuple[float, Any] = (0.0, None)
    opened: tuple[float, Any, int] = (-math.inf, None, 0)
    for index, (start, inside, after) in enumerate(odds):
        total, earlier, first = opened
        opened = (total + inside, earlier, first)
        if index < len(region.edges) and region.can_cut(index, 0) and closed[0] + start > opened[0]:
            opened = (closed[0] + start, closed[1], index)
        if total + after > closed[0] and region.can_cut(index - 1, 1):
            closed = (total + after, (first, index - 1, earlier))

    names, chain = list[Name](), closed[1]
    while chain and len(names) < MAX_ENTITIES:
        first, last, chain = chain
        start, end = region.edges[first][0], region.edges[last][1]
        span = EntitySpan(message=region.message, start=start, end=end)
        names.append(Name(region.text[start:end], span, region.first + last))
    return names[::-1]
