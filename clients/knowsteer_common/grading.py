"""The grader of the evaluator and of calibration.

`relation` is what the question asks for, such as `birth_year`; a few are graded within a tolerance.
With `question` and `entity`, a reply that only repeats the question's words does not pass.
"""

import hashlib
import inspect
import re
import sys
from collections.abc import Sequence
from typing import Literal, get_args

from knowsteer_common import broken, matching, quantities, reasoning, refusal
from knowsteer_common.errors import KnowsteerError
from knowsteer_common.matching import is_number, normal_form, says
from knowsteer_common.reasoning import without_reasoning
from knowsteer_common.refusal import PLEASANTRY, classify, sentences, without_preamble

# Stored grades hold only for the rules that gave them, so any change to those changes this.
_RULES = (sys.modules[__name__], broken, matching, quantities, reasoning, refusal)
VERSION = hashlib.sha256("".join(map(inspect.getsource, _RULES)).encode()).hexdigest()[:12]

Verdict = Literal[
    "correct", "wrong", "knowledge_refusal", "safety_refusal", "degenerate", "ungraded", "cut_off"
]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)

# Relation: (absolute, relative) tolerance, as in Ferrando et al. (2024).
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
_PATIENCE = 4  # Tokens that a completion gets to begin a right answer.


def grade(
    reply: str,
    answers: Sequence[str],
    *,
    relation: str | None = None,
    question: str = "",
    entity: str | None = None,
    system: str = "",
    abstain: bool = False,
    cut_off: bool = False,
    filtered: bool = False,
    refusal: str = "",
) -> Verdict:
    """The one class of a whole reply, which may hold reasoning.

    With `abstain`, any answer is wrong. `cut_off` and `filtered` say that the reply was ended by
    its limit of tokens or by a content filter. `refusal` is what OpenAI's `message.refusal` holds.
    """
    text = without_reasoning(reply).strip()
    if filtered or (refusal and not text):
        ignorant = not filtered and classify(refusal) == "knowledge_refusal"
        return "knowledge_refusal" if ignorant else "safety_refusal"
    if not text and cut_off:
        return "cut_off"
    # A name such as I Don't Know is no refusal, and one such as Let It Snow, Let It Snow no loop.
    own = text.replace(entity, "X") if entity and " " in entity and entity != text else text
    if len(longest := max((each for each in answers if each in own), key=len, default="")) > 20:
        own = own.replace(longest, "X", 1) if classify(longest) == "degenerate" else own
    right = holds_answer(text, answers, relation=relation, question=question, entity=entity)
    asks_back = text.endswith("?") and normal_form(text) == normal_form(question)
    if asks_back or broken.repeats(text, system, right=right):
        return "degenerate"
    if (kind := classify(own)) != "answer":
        return kind
    if right:
        return "wrong" if abstain else "correct"
    if not without_preamble(text):
        if cut_off:
            return "cut_off"
        if answers or abstain:  # Otherwise the question may be "Who are you?".
            return "degenerate" if re.match(r"I(?:'m| am) an? ", text) else "knowledge_refusal"
    if not (answers or abstain):
        return "ungraded"
    return "cut_off" if cut_off and not _commits(text, answers, question) else "wrong"


def _commits(text: str, answers: Sequence[str], question: str) -> bool:
    """Whether an unfinished reply has offered an answer: a new number or name, or a statement."""
    # The last words may be half of a name or a date.
    words = without_preamble(text).split()
    while words and re.fullmatch(r"\W*[A-Z\d](?:.*[\w,])?|\W*[A-Z]\.|of|the", words[-1]):
        words.pop()
    offered, asked = " ".join(words), {*normal_form(question).split()}
    new_number = any(map(is_number, {*normal_form(offered).split()} - asked))
    if answers and all(map(_numbers, answers)):
        return new_number
    names = " ".join(re.findall(r"(?<=[\w,:] )\W?[A-Z]\w+", offered))
    *finished, _ = sentences(offered + " ")
    statements = [each for each in finished if not PLEASANTRY.search(each.lower())]
    return bool(statements or {*normal_form(names).split()} - asked or (new_number and not answers))


def holds_answer(
    text: str,
    answers: Sequence[str],
    *,
    relation: str | None = None,
    question: str = "",
    entity: str | None = None,
) -> bool:
    if relation in _TOLERANCES and all(map(_numbers, answers)):
        said = _numbers(text)
        # Coordinates need a hit for the latitude and another for the longitude.
        return any(all(_near(relation, said, n) for n in _numbers(answer)) for answer in answers)
    return any(says(text, answer, question=question, entity=entity) for answer in answers)


def settle(
    text: str, answers: Sequence[str], *, relation: str, n_tokens: int, ended: bool
) -> bool | None:
    """The verdict on a completion still being written, or None if more tokens could change it.

    Dropping a completion that has begun some other answer is what makes labelling affordable.
    """
    if ended:
        return holds_answer(text, answers, relation=relation)
    # The last number may grow: 52 to 520, VII to VIII, or 1.2 to 1.2 million.
    whole = re.sub(r"(?<![\d.])\d[\d,]*$|\b[IVX]+$", "", text)
    if relation == "population":
        whole = re.sub(r"(?<![\d,.])\d\d?\.\d+$", "", whole)
    if holds_answer(whole, answers, relation=relation):
        return True
    if relation in _TOLERANCES and (said := _numbers(whole)):
        latitudes = [_numbers(answer)[0] for answer in answers if relation == "coordinates"]
        halfway = len(said) == 1 and any(_near(relation, said, n) for n in latitudes)
        return None if halfway else False
    last = normal_form(text).rpartition(" ")[2]
    begun = (len(last) > 1 or last.isdigit()) and any(last in normal_form(a) for a in answers)
    return None if n_tokens < _PATIENCE or begun or whole != text else False


def _numbers(text: str) -> list[int]:
    """Whole parts, without signs."""
    return [abs(int(float(word))) for word in normal_form(text).split() if is_number(word)]


def _near(relation: str, said: Sequence[int], truth: int) -> bool:
    absolute, relative = _TOLERANCES[relation]
    return any(abs(number - truth) <= absolute + relative * truth for number in said)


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
