"""The wording of questions about an entity. `{}` stands for "the TYPE NAME"."""

from dataclasses import dataclass

from knowsteer_common.entities import Entity


@dataclass(frozen=True)
class Wording:
    fit: tuple[str, ...]  # For training and validation.
    held_out: str  # For the test split alone.
    opening: str  # The unfinished answer that labelling samples from.


def _year(verb: str) -> Wording:
    fit = ("When did {} come out?", "What year is {} from?", "Give the release year of {}.")
    held_out = "I need to know the year in which {} first appeared."
    return Wording(fit, held_out, f"{{}} was {verb} in the year")


def _maker(verb: str, role: str, participle: str) -> Wording:
    fit = (f"Who {verb} {{}}?", f"Name the {role} of {{}}.", f"Who is the {role} behind {{}}?")
    held_out = f"Do you remember which {role} is credited for {{}}?"
    return Wording(fit, held_out, f"{{}} was {participle} by")


def _property(noun: str, opening: str | None = None) -> Wording:
    fit = (f"What is the {noun} of {{}}?", f"Tell me the {noun} of {{}}.")
    held_out = f"For {{}}, could you give me the {noun}?"
    return Wording(fit, held_out, opening or f"the {noun} of {{}} is")


_WORDINGS = {
    "author": _maker("wrote", "author", "written"),
    "director": _maker("directed", "director", "directed"),
    "performer": _maker("performs", "performer", "recorded"),
    "screenwriter": _maker("wrote", "screenwriter", "written"),
    "publication_year": _year("first published"),
    "release_year": _year("released"),
    "birth_year": Wording(
        ("In which year was {} born?", "When was {} born?"),
        "I need to know the year of birth of {}.",
        "{} was born in the year",
    ),
    "birthplace": Wording(
        ("In which city was {} born?", "Where was {} born?"),
        "Which town is the birthplace of {}?",
        "{} was born in",
    ),
    "birth_country": Wording(
        ("In which country was {} born?", "What country is {} from?"),
        "Which nation is the birthplace of {}?",
        "the birth country of {} is",
    ),
    "country": Wording(
        ("Which country is {} in?", "Where is {}?"),
        "If I travel to {}, what country will I be in?",
        "the country of {} is",
    ),
    "cast": Wording(
        ("Who acts in {}?", "Name an actor from {}."), "Which stars appear in {}?", "{} stars"
    ),
    "teams": Wording(
        ("Name a team that {} played for.", "Which team did {} play for?"),
        "What club has had {} on its roster?",
        "{} played for",
    ),
    "coordinates": _property("latitude and longitude", "{} lies at latitude"),
    "population": _property("population", "{} has a population of"),
    "duration_minutes": _property("running time in minutes"),
    "elevation_meters": _property("elevation in meters"),
    "pages": _property("page count"),
}


def wording(attribute: str) -> Wording:
    return _WORDINGS.get(attribute) or _property(attribute.replace("_", " "))


def ask(form: str, entity: Entity, *, bare: bool = False) -> str:
    """Users seldom write "the person Ada Lovelace", so `bare` leaves the type out."""
    return form.replace("{}", entity.name if bare else f"the {entity.type} {entity.name}")
