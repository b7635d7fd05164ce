"""Telling the text of a ruined model from a reply."""

import re
from collections import Counter
from collections.abc import Sequence

_READ = 2000  # Characters.
_STUTTERS = re.compile(r"([^\W\d].{0,7}?)\1{5}|(\d\W? )\2{7}|([1-9])\3{15}|\ufffd\ufffd")
# A chat template's own system prompt is unknown to a client, but they all begin alike.
_SYSTEM_PROMPT = re.compile(
    r"\W*(?:system\W+)?you are (?:an? |\w+, (?:an? |created by ))[^,!?\n]{0,60}"
    r"\b(?:assistant|language model|chatbot|ai)\b"
)
_ORDER = re.compile(r"(?:always |never |only )?(?:answer|reply|respond|say)\b|you are an? ")


def is_broken(reply: str) -> bool:
    """Empty, mostly symbols, looping, made of scraps of words, or a system prompt."""
    text = re.sub(r"\|[-:| ]*", " ", reply[:_READ].lower())  # Without the rules of a table.
    words, signs = re.findall(r"[\w']+(?::\d\d)?", text), len("".join(text.split()))
    if not words or sum(map(len, words)) < (signs - 4) / 2:
        return True
    if _STUTTERS.search(text) or _SYSTEM_PROMPT.match(text) or _loops(words, 3, 0.55):
        return True
    # Fluent text repeats itself too, the more so if it is long or lists figures.
    joined = " ".join(words)
    if 40 < len(joined) < 250 and sum(map(str.isdigit, joined)) < 10 and _loops(joined, 6, 0.63):
        return True
    # Scraps are glued into long words, with no punctuation between them.
    if signs < max(20, 6 * len(words)) or not re.fullmatch(r"[\sa-z\xe0-\xff]+", text):
        return False
    return max(map(len, words)) >= 30 or (reply[1:].islower() and _loops(joined, 3, 0.75))


def _loops(items: Sequence[str], length: int, fresh: float) -> bool:
    """Whether a run of this length comes three times, and under a share `fresh` of runs are new."""
    runs = Counter(zip(*(items[start:] for start in range(length)), strict=False))
    return max(runs.values(), default=0) >= 3 and len(runs) < fresh * runs.total()


def repeats(reply: str, prompt: str, *, right: bool) -> bool:
    """Whether the reply is little but a copy of the prompt, from its start or from an order in it.

    A prompt can hold documents, so a reply may quote the rest, and the start too if `right`.
    """
    said, given = (" ".join(re.findall(r"\w+", text.lower())) for text in (reply[:_READ], prompt))
    words = said.removeprefix("system ").split()
    runs = [" ".join(words[start : start + 4]) for start in range(len(words) - 3)]
    if not runs or sum(run in given for run in runs) < 0.7 * len(runs):
        return False
    return bool(_ORDER.match(runs[0])) or (given.startswith(runs[0]) and not right)
