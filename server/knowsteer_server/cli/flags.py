"""Deriving a command's flags from a config class, and the config from what was typed."""

from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from functools import partial
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, TypeAdapter, ValidationError

from knowsteer_common.errors import KnowsteerError, first_problem

C = TypeVar("C", bound=BaseModel)


def flag_of(field: str) -> str:
    return "--" + field.removesuffix("_").replace("_", "-")


def add_flags(parser: ArgumentParser, config: type[BaseModel]) -> None:
    """A bool is a switch, a list is a repeatable flag, and a tuple takes several words."""
    for name, field in config.model_fields.items():
        kind: Any = field.annotation
        options: dict[str, Any] = {"metavar": field.title}
        if kind is bool:
            options = {"action": "store_true"}
        elif kind == bool | None:
            options = {"action": BooleanOptionalAction}
        elif literals := [each for each in (kind, *get_args(kind)) if get_origin(each) is Literal]:
            options["choices"] = get_args(literals[0])
        elif get_origin(kind) is list:
            options |= {"action": "append", "type": partial(_parsed, get_args(kind)[0])}
        elif get_origin(kind) is tuple:
            options["nargs"] = "+"
        else:
            options["type"] = partial(_parsed, field.rebuild_annotation())
        stated = field.default and not (field.default_factory or field.is_required())
        shown = " (default: %(default)s)" if stated else ""
        parser.add_argument(
            flag_of(name),
            dest=name,
            required=field.is_required(),
            default=field.get_default(call_default_factory=True),
            help=f"{field.description}{shown}",
            **options,
        )


def config_of(config: type[C], args: Namespace) -> C:
    try:
        return config.model_validate(vars(args))
    except ValidationError as error:
        raise KnowsteerError(first_problem(error)[1]) from None


def _parsed(kind: Any, text: str) -> Any:
    try:
        return TypeAdapter(kind, config={"allow_inf_nan": False}).validate_python(text)
    except ValidationError as error:
        raise ArgumentTypeError(f"{first_problem(error)[1]}; got {text[:80]!r}") from None
