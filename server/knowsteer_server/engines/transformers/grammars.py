"""Holding a choice to JSON, with llguidance."""

import subprocess
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from json import dumps
from typing import Any

import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.hf import from_tokenizer
from torch import Tensor

from knowsteer_common.errors import RequestError
from knowsteer_server.generation.events import Json

# Where any white space is allowed, a small model can write it until it runs out of tokens.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LIMITS = LLParserLimits(verbose_errors=False)
_TRIAL_SECONDS = 5
_TRIAL = """
import sys, threading
from llguidance import LLMatcher
if sys.platform == "linux":
    import resource
    resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
threading.stack_size(2**20)
threading.Thread(target=LLMatcher.validate_grammar, args=[sys.stdin.read()]).start()
"""


def of_schema(schema: Json) -> str:
    """A grammar, in Lark's syntax."""
    return f"start: {_value(schema)}"


def of_calls(schemas: Mapping[str, Json], *, several: bool) -> str:
    """A list of calls, each a name and its arguments. A `$ref` stays within its own schema."""
    openings = (f'{{"name": {dumps(name)}, "arguments": ' for name in schemas)
    calls = [f"{dumps(o)} {_value(s)}" for o, s in zip(openings, schemas.values(), strict=True)]
    more = '(", " call "}")*' if several else ""
    return f'start: "[" call "}}" {more} "]"\ncall: {" | ".join(calls)}'


def _value(schema: Json) -> str:
    return f"%json {dumps(schema | {'x-guidance': _STYLE})}"


@lru_cache(16)
def _compiles_safely(source: str) -> bool:
    """Some schemas end the process that compiles them, so a small one of its own tries first."""
    command = [sys.executable, "-c", _TRIAL]
    trial = subprocess.run(
        command, input=source.encode(), capture_output=True, timeout=_TRIAL_SECONDS
    )
    return trial.returncode == 0


@dataclass(frozen=True)
class Grammar:
    """How far one choice has come in its format. It is one of a sampler's adjustments."""

    param: str  # The field of the request that it comes from.
    matcher: LLMatcher

    def copy(self) -> "Grammar":
        return replace(self, matcher=self.matcher.deep_copy())

    def adjusted(self, logits: Tensor) -> Tensor:
        return logits.masked_fill(self.banned()[: len(logits)], -torch.inf)

    def note(self, token: int) -> None:
        self.matcher.consume_token(token)

    def banned(self) -> Tensor:
        allowed = bytearray(self.matcher.compute_logit_bias())
        if error := self.matcher.get_error():
            cause = " ".join(error.partition("\n   ")[0].split())[:300]
            raise RequestError(self.param, f"the schema cannot be followed: {cause}")
        return torch.frombuffer(allowed, dtype=torch.uint8) == 0


class Grammars:
    """It compiles them for one model."""

    def __init__(self, tokenizer: Any, vocabulary: int, end_tokens: Collection[int]) -> None:
        self._tokenizer, self._vocabulary, self._end_tokens = tokenizer, vocabulary, end_tokens

    @cached_property
    def _tokens(self) -> LLTokenizer:
        """It takes a second to make, so it waits for the first request that needs it."""
        size = max(self._vocabulary, len(self._tokenizer))
        return from_tokenizer(self._tokenizer, size, sorted(self._end_tokens))

    def compile(self, param: str, lark: str) -> Grammar:
        source = LLMatcher.grammar_from_lark(lark)
        try:
            safe = _compiles_safely(source)
        except subprocess.TimeoutExpired:
            safe = False
        if not safe:
            cause = "the schema takes too much time or memory to compile. Lower its counts."
            raise RequestError(param, cause)
        grammar = Grammar(param, LLMatcher(self._tokens, source, log_level=0, limits=_LIMITS))
        grammar.banned()  # It raises if the schema is at fault.
        return grammar
