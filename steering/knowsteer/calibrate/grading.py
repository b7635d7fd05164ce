"""Whether a completion holds a right answer, by the rules of Ferrando et al. (2024)."""

import re
from collections.abc import Sequence

from rapidfuzz import fuzz
from rapidfuzz.utils import default_process

from knowsteer_common.errors import KnowsteerError

# Attribute: (absolute, relative) tolerance.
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
_NUMBER = re.compile(r"[0-9]+(?:,[0-9]{3})*(?:\.[0-9]+)?")
_PATIENCE = 4  # Tokens that a completion gets to begin a right answer.


def _numbers(text: str) -> list[int]:
    """Whole parts, without signs."""
    return [int(number.replace(",", "").partition(".")[0]) for number in _NUMBER.findall(text)]


def _near(attribute: str, said: Sequence[int], truth: int) -> bool:
    absolute, relative = _TOLERANCES[attribute]
    return any(abs(number - truth) <= absolute + relative * truth for number in said)


def takes_numbers(attribute: str, answers: Sequence[str]) -> bool:
    """Whether these answers are graded as numbers, within the attribute's tolerance."""
    return attribute in _TOLERANCES and all(map(_numbers, answers))


def check_answers(attribute: str, answers: Sequence[str], name: str) -> None:
    if attribute in _TOLERANCES and not all(map(_numbers, answers)):
        raise KnowsteerError(f"The {attribute} of {name!r} must be numbers; got {list(answers)}.")


def is_ambiguous(attribute: str, answer: str) -> bool:
    """Whether a spreadsheet's number could be read two ways, as 520.000 or 45,7 could."""
    number = r"-?[0-9]+(\.[0-9]+)?"
    if attribute == "coordinates":
        return not re.fullmatch(rf"{number}(, |;? |;){number}|-?[0-9]+\.[0-9]+,{number}", answer)
    plain = rf"(?!-?[0-9]{{1,3}}\.[0-9]{{3}}$){number}|-?[0-9]{{1,3}}(,[0-9]{{3}})+"
    return attribute in _TOLERANCES and not re.fullmatch(plain, answer.strip())


def is_right(attribute: str, answers: Sequence[str], completion: str) -> bool:
    if attribute in _TOLERANCES:
        said = _numbers(completion)
        # Coordinates need a hit for the latitude and another for the longitude.
        return any(all(_near(attribute, said, n) for n in _numbers(answer)) for answer in answers)
    words = default_process(completion)
    # The token-set ratio is also 100 for a fragment of the answer, such as a first name.
    return any(
        len(words) >= 0.8 * len(answer) and fuzz.token_set_ratio(answer, words) > 90
        for answer in map(default_process, answers)
    )


def settle(
    attribute: str, answers: Sequence[str], text: str, n_tokens: int, *, ended: bool
) -> bool | None:
    """The verdict on a completion still being written, or None if more tokens could change it.

    Dropping a completion that has begun some other answer is what makes labelling affordable.
    """
    if attribute not in _TOLERANCES:
        if is_right(attribute, answers, text):
            return True
        last = (default_process(text).split() or [""])[-1]
        begun = len(last) > 1 and any(last in default_process(answer) for answer in answers)
        return False if ended or (n_tokens >= _PATIENCE and not begun) else None

    whole = text if ended else re.sub(r"(?<![0-9.])[0-9][0-9,]*$", "", text)
    if is_right(attribute, answers, whole):
        return True
    if said := _numbers(whole):
        latitudes = [_numbers(answer)[0] for answer in answers if attribute == "coordinates"]
        halfway = len(said) == 1 and any(_near(attribute, said, n) for n in latitudes)
        return None if halfway and not ended else False
    return False if ended or (n_tokens >= _PATIENCE and whole == text) else None
