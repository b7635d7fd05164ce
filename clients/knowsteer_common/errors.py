"""The exception tree. Every message names the cause and, where there is one, the fix."""

from collections.abc import Iterable

from pydantic import ValidationError

TOO_LONG = "context_length_exceeded"  # OpenAI's error code, on which clients shorten a prompt.
NOT_FINITE = "logits_not_finite"  # The model's numbers have overflowed, so it has no next token.


class KnowsteerError(Exception):
    """A fault that the user can mend."""


class RequestError(KnowsteerError):
    """A request that cannot be served as written. `param` is the field at fault."""

    def __init__(
        self, param: str | None, cause: str, *, status: int = 400, code: str | None = None
    ) -> None:
        param, cause = param and shortened(param, 200), shortened(cause, 4000)
        super().__init__(f"{param}: {cause}" if param else cause)
        self.param = param
        self.cause = cause
        self.status = status
        self.code = code


def shortened(text: str, length: int) -> str:
    """A message can quote a request, which must not make it as large."""
    return text if len(text) <= length else f"{text[: length // 2]}...{text[-length // 2 + 3 :]}"


def listing(names: Iterable[str]) -> str:
    """The valid values, for the end of a message."""
    return ", ".join(sorted(names)) or "none"


def first_problem(error: ValidationError) -> tuple[str | None, str]:
    """The field and the cause of pydantic's first complaint."""
    problem = error.errors(include_url=False)[0]
    # Union members appear in the location under their tag or type; callers wrote neither.
    steps = [s for s in problem["loc"] if isinstance(s, int) or s.isidentifier()]
    path = "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in steps)
    return path.removeprefix(".") or None, problem["msg"].removeprefix("Value error, ")
