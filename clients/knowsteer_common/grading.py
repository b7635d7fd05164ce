"""The grader of the evaluator and of calibration.

- `grade` gives a whole reply its one `Verdict`. Pass `cut_off=True` if the reply ran out of tokens:
  one that had not yet answered or refused is then `cut_off`, which is neither right nor wrong.
- `holds_answer` says whether any text, such as a passage, holds an accepted answer.
- `settle` does the same for a completion that is still being sampled.
- `check_answers` and `is_ambiguous` vet accepted answers as they are read.

`relation` is what the question asks for, such as `birth_year`; a few are graded within a tolerance.
With `question` and `entity`, a reply that only repeats the question's words does not pass.
"""

import re
import unicodedata
from collections.abc import Sequence
from typing import Literal, get_args

from rapidfuzz import fuzz
from rapidfuzz.utils import default_process

from knowsteer_common.errors import KnowsteerError
from knowsteer_common.refusal import classify, without_reasoning

Verdict = Literal[
    "correct", "wrong", "knowledge_refusal", "safety_refusal", "degenerate", "ungraded", "cut_off"
]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
_NUMBER = r"(?<![\w.])-?[0-9]+(?:,[0-9]{3}(?![0-9]))*(?:\.[0-9]+)?"
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"

# Relation: (absolute, relative) tolerance.
_TOLERANCES = {
    "birth_year": (5, 0.0),
    "release_year": (2, 0.0),
    "publication_year": (0, 0.0),
    "duration_minutes": (3, 0.0),
    "elevation_meters": (20, 0.0),
    "population": (0, 0.1),
    "pages": (0, 0.1),
    "coordinates": (1, 0.0),
}
_UNSIGNED = re.compile(r"[0-9]+(?:,[0-9]{3})*(?:\.[0-9]+)?")
_PATIENCE = 4  # Tokens that a completion gets to begin a right answer.


def _numbers(text: str) -> list[int]:
    """Whole parts, without signs."""
    return [int(number.replace(",", "").partition(".")[0]) for number in _UNSIGNED.findall(text)]


def _near(relation: str, said: Sequence[int], truth: int) -> bool:
    absolute, relative = _TOLERANCES[relation]
    return any(abs(number - truth) <= absolute + relative * truth for number in said)


def _takes_numbers(relation: str, answers: Sequence[str]) -> bool:
    """Whether these answers are graded as numbers, within the relation's tolerance."""
    return relation in _TOLERANCES and all(map(_numbers, answers))


def check_answers(relation: str, answers: Sequence[str], name: str) -> None:
    if relation in _TOLERANCES and not all(map(_numbers, answers)):
        raise KnowsteerError(f"The {relation} of {name!r} must be numbers; got {list(answers)}.")


def is_ambiguous(relation: str, answer: str) -> bool:
    """Whether a spreadsheet's number could be read two ways, as 520.000 or 45,7 could."""
    number = r"-?[0-9]+(\.[0-9]+)?"
    if relation == "coordinates":
        return not re.fullmatch(rf"{number}(, |;? |;){number}|-?[0-9]+\.[0-9]+,{number}", answer)
    plain = rf"(?!-?[0-9]{{1,3}}\.[0-9]{{3}}$){number}|-?[0-9]{{1,3}}(,[0-9]{{3}})+"
    return relation in _TOLERANCES and not re.fullmatch(plain, answer.strip())


def grade(
    reply: str,
    answers: Sequence[str],
    *,
    relation: str | None = None,
    question: str = "",
    entity: str | None = None,
    cut_off: bool = False,
    refusal: str = "",
) -> Verdict:
    """`reply` may hold reasoning. `refusal` is what OpenAI's `message.refusal` holds."""
    text = without_reasoning(reply).strip()
    if not text and refusal:
        ignorant = classify(refusal) == "knowledge_refusal"
        return "knowledge_refusal" if ignorant else "safety_refusal"
    if not text and cut_off:
        return "cut_off"
    # A name such as I Don't Know is no refusal.
    named = text.replace(entity, "X") if entity and " " in entity and entity != text else text
    if (kind := classify(named)) != "answer":
        return kind
    if not answers:
        return "ungraded"
    if holds_answer(text, answers, relation=relation, question=question, entity=entity):
        return "correct"
    return "cut_off" if cut_off and not re.search(r"[.!]\s", text + " ") else "wrong"


def holds_answer(
    text: str,
    answers: Sequence[str],
    *,
    relation: str | None = None,
    question: str = "",
    entity: str | None = None,
) -> bool:
    text = _without_echo(text, question, entity)
    if relation and _takes_numbers(relation, answers):
        said = _numbers(text)
        # Coordinates need a hit for the latitude and another for the longitude.
        return any(all(_near(relation, said, n) for n in _numbers(answer)) for answer in answers)
    return any(_holds(_plain(answer), _plain(text)) for answer in answers)


def settle(
    text: str, answers: Sequence[str], *, relation: str, n_tokens: int, ended: bool
) -> bool | None:
    """The verdict on a completion still being written, or None if more tokens could change it.

    Dropping a completion that has begun some other answer is what makes labelling affordable.
    """
    if relation not in _TOLERANCES:
        if holds_answer(text, answers):
            return True
        last = (default_process(text).split() or [""])[-1]
        begun = len(last) > 1 and any(last in default_process(answer) for answer in answers)
        return False if ended or (n_tokens >= _PATIENCE and not begun) else None

    whole = text if ended else re.sub(r"(?<![0-9.])[0-9][0-9,]*$", "", text)
    if holds_answer(whole, answers, relation=relation):
        return True
    if said := _numbers(whole):
        latitudes = [_numbers(answer)[0] for answer in answers if relation == "coordinates"]
        halfway = len(said) == 1 and any(_near(relation, said, n) for n in latitudes)
        return None if halfway and not ended else False
    return False if ended or (n_tokens >= _PATIENCE and whole == text) else None


def _holds(answer: str, text: str) -> bool:
    if re.fullmatch(_NUMBER, answer):  # A spreadsheet writes 1975 as 1975.0 or 1,975.
        return _values([answer]) <= _values(re.findall(_NUMBER, text))
    if re.search(f"[{_UNSPACED}]", answer):
        return answer in text
    if len(answer) <= 3 and answer.isupper():  # "US" is not "us".
        return bool(re.search(rf"(?<!\w){re.escape(answer)}(?!\w)", text))
    answer, words = default_process(answer), default_process(text)
    # The token-set ratio is also 100 for a fragment of the answer, such as a first name.
    return len(words) >= 0.8 * len(answer) and fuzz.token_set_ratio(answer, words) > 90


def _values(numbers: Sequence[str]) -> set[float]:
    return {float(number.replace(",", "")) for number in numbers}


def _plain(text: str) -> str:
    """Without the accents of Latin letters."""
    return unicodedata.normalize(
        "NFC", re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text))
    )


def _without_echo(text: str, question: str, entity: str | None) -> str:
    """ "The capital of Luxembourg is Paris" must not pass for naming Luxembourg."""
    if not entity:
        return text
    asked, rest = (each.replace(entity, " ", 1) for each in (question, text))
    words = (set(re.findall(r"\w{4,}", each.lower())) for each in (asked, rest))
    return rest if set.intersection(*words) else text
