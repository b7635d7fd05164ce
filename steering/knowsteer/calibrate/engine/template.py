"""A model's chat template, in the one mode that a profile is fitted in."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from inspect import signature
from pathlib import Path
from typing import Any

from knowsteer.models.chat import render_chat, shows_of
from knowsteer.models.documents import Shows
from knowsteer.models.text import pieces_of
from knowsteer.steering.prompt import Layout, MarkedChat, Message, message_text, raw_layout
from knowsteer_common.errors import KnowsteerError, RequestError
from knowsteer_common.reasoning import marks_of
from knowsteer_common.spec import Document

ANY_CHAT: list[Message] = [{"role": "user", "content": "Who painted the Mona Lisa?"}]
_NOT_THINKING = {"enable_thinking": False}


class Template:
    def __init__(self, tokenizer: Any, variables: Mapping[str, Any] | None, cache: Path) -> None:
        """With no `variables`, thinking is turned off if the template has a switch for it."""
        self._tokenizer, self._cache = tokenizer, cache
        self.source = str(tokenizer.chat_template or "")
        for name in variables or {}:
            if (
                name not in self.source
                or name in signature(tokenizer.apply_chat_template).parameters
            ):
                raise KnowsteerError(
                    f"--chat-template-kwargs: the model's chat template has no variable {name!r}."
                )
        self.variables = dict(variables or {})
        if variables is None and marks_of(tokenizer) and not self.is_mode(_NOT_THINKING):
            self.variables = dict(_NOT_THINKING)

    def render(self, messages: Sequence[Message], day: datetime | None = None) -> list[int]:
        return self._render(messages, self.variables, day)

    def laid_out(
        self, turns: Sequence[Message], system: str | None, entities: list[str]
    ) -> tuple[list[int], Layout]:
        """A chat's tokens as the server would make them, and where its parts lie."""
        tokenizer = self._tokenizer
        messages = [*([{"role": "system", "content": system}] if system else []), *turns]
        tokens = self.with_documents(messages, ())
        if not self.source:
            return tokens, raw_layout(pieces_of(tokenizer, tokens), entities)
        marked = MarkedChat(self._fitted(messages), entities)
        text = "".join(pieces_of(tokenizer, self.render(marked.messages)))
        return tokens, marked.layout(pieces_of(tokenizer, tokens), text)

    def with_documents(self, chat: Sequence[Message], documents: Sequence[Document]) -> list[int]:
        """The tokens of a chat that may have documents and tool results."""
        messages, given = self._shows.prepared(self._fitted(chat), documents)
        if self.source:
            return self._render(messages, self.variables | given, None)
        heads = {"user": "Question: ", "assistant": "Answer: "}
        lines = (f"{heads.get(m['role'], '')}{message_text(m)}\n" for m in messages)
        return list(self._tokenizer.encode("".join(lines) + "Answer:"))

    def _fitted(self, messages: Sequence[Message]) -> list[Message]:
        """With no role for it, a system prompt opens the first message."""
        first, *rest = messages
        if first["role"] != "system" or not self.source or self._has_system_role:
            return list(messages)
        return [rest[0] | {"content": f"{first['content']}\n\n{rest[0]['content']}"}, *rest[1:]]

    @cached_property
    def _shows(self) -> Shows:
        return shows_of(self._tokenizer, self.variables)

    def is_mode(self, variables: Mapping[str, Any]) -> bool:
        """Whether these variables give the same prompts as its own."""
        now = datetime.now()
        return not self.source or self._render(ANY_CHAT, variables, now) == self.render(
            ANY_CHAT, now
        )

    @cached_property
    def _has_system_role(self) -> bool:
        try:
            self.render([{"role": "system", "content": "Hi"}, *ANY_CHAT])
        except RequestError:
            return False
        return True

    def _render(
        self, messages: Sequence[Message], variables: Mapping[str, Any], day: datetime | None
    ) -> list[int]:
        clock = {"strftime_now": lambda form: (day or self._first_day).strftime(form)}
        return render_chat(self._tokenizer, messages, **{**clock, **variables})

    @cached_property
    def _first_day(self) -> datetime:
        """Some templates write the date. Were it today's, no pass could be reused tomorrow."""
        if not (path := self._cache / "date").exists():
            self._cache.mkdir(parents=True, exist_ok=True)
            path.write_text(datetime.now().isoformat())
        return datetime.fromisoformat(path.read_text())
