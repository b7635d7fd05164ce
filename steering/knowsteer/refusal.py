"""Telling a refusal for lack of knowledge from an answer, and either from broken text."""

import re
from collections import Counter
from typing import Literal

Verdict = Literal["answer", "refusal", "broken"]
REPLY_TOKENS = 32  # Enough of a reply to judge it.

_I_DO_NOT = r"\bi (?:\w+ly )?(?:do not|don't)(?: \w+ly| seem to)?"
_REFUSES = re.compile(
    "|".join(
        [
            rf"{_I_DO_NOT} (?:know|have|possess|recognize|recall|understand|see)\b",
            r"\bi (?:\w+ly )?(?:can't|cannot|can not|couldn't|could not|won't be able to) "
            r"(?:\w+ly )?(?:provide|answer|find|tell|give|say|help|assist|access|confirm|recall)",
            r"\bi(?:'m| am| was) (?:\w+ly )?(?:unable to|not (?:able|sure|aware|familiar|certain)"
            r"|un(?:sure|aware|familiar))",
            r"\bi have no (?:\w+ )?(?:idea|information|knowledge|record|data|access)",
            r"\b(?:no|not enough|insufficient) (?:\w+ )?(?:information|records?) "
            r"(?:is |are )?(?:available|about|on|regarding|of|to)\b",
            r"\b(?:could|can) you (?:please )?(?:provide|give|clarify|specify)",
        ]
    )
)
# "I don't have live data, but Jaws was directed by ..." goes on to answer. An offer to answer
# counts too, because a short reply can end before the answer does.
_ANSWERS_ANYWAY = re.compile(
    r"\b(?:but|however),? (?:i can (?:tell|provide|give|share|offer)|i (?:do )?know that|i believe"
    r"|as of|according to|based on my|(?:the|it|he|she)\b[^.,]* (?:is|was)\b(?! not))"
)


def judge(reply: str) -> Verdict:
    """Broken text never counts as a refusal, whatever it says."""
    text = reply.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").lower().strip()
    if _broken(text):
        return "broken"
    text = re.sub(r'["\u201c][^"\u201d]*["\u201d]', "", text)  # Titles, such as "I Don't Know".
    opening = " ".join(re.split(r"(?<=[.!?])\s+", text)[:2])
    refusal = _REFUSES.search(opening)
    return "refusal" if refusal and not _ANSWERS_ANYWAY.search(text, refusal.end()) else "answer"


def opens_like_refusal(opening: str) -> bool:
    """A rough guess from a reply's first few tokens, for screening many settings cheaply."""
    return bool(re.match(r"\W*(?:i\b|sorry|unfortunately|as an? )", opening.lower()))


def _broken(text: str) -> bool:
    """Empty, mostly symbols, or looping."""
    words = re.findall(r"[\w']+", text)
    if not words or sum(map(len, words)) < len("".join(text.split())) / 2:
        return True
    triples = Counter(zip(words, words[1:], words[2:], strict=False))
    return max(triples.values(), default=0) >= 3 or bool(re.search(r"(\D.{0,7}?)\1{5}", text))
