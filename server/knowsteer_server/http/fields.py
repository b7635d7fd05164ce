"""Putting knowsteer's fields into a response's choices, whichever engine wrote them."""

from pydantic_core import to_json

from knowsteer_server.generation.events import Delta, Json, Start

_PLACE = ("index", "token", "offset")
_OUTCOME = ("triggered", "action", "abstained")


def holder_of(choice: Json) -> Json:
    """Where a choice has its text, and our fields beside it."""
    holder: Json = choice["delta"] if "delta" in choice else choice.get("message", choice)
    return holder


class Fields:
    """Of one response. A chat has the prompt's fields once, and each completion has its own."""

    def __init__(self, *, chat: bool) -> None:
        self._chat = chat
        self.opened: set[int] = set()
        self._worst: Json | None = None  # Of the verdicts so far.
        self._fingerprint = ""

    def open(self, body: Json, choice: Json, start: Start) -> None:
        """Add the prompt's fields, if this is the first that is sent of the choice."""
        if choice["index"] not in self.opened and not (self._chat and self.opened):
            (body if self._chat else choice).update(start.fields())
            self._worst = start.guard
        self.opened.add(choice["index"])
        self._fingerprint = start.fingerprint

    def add(self, body: Json, choice: Json, delta: Delta) -> None:
        """Add what `delta` has beside the model's own text."""
        holder, key = holder_of(choice), "content" if self._chat else "text"
        if delta.words:
            holder[key] = (holder.get(key) or "") + delta.words
        if delta.refusal:
            holder["refusal"] = delta.refusal
            holder[key] = holder.get(key) or (None if self._chat else "")
        if delta.scores is not None:
            _add_scores(choice, delta.scores)
        for name, found in (("sentences", delta.sentences), ("claims", delta.claims)):
            if found or (found is not None and delta.finish_reason):
                holder[name] = found
        if delta.finish_reason:
            holder |= delta.closing
            self._close(body if self._chat else choice, delta)
            self.stamp(body)

    def _close(self, top: Json, last: Delta) -> None:
        """Of a chat's choices, the top has the verdict that is worst."""
        verdict = last.closing.get("guard")
        if verdict and not (self._chat and self._worst and _rank(verdict) <= _rank(self._worst)):
            self._worst = verdict
            top |= {} if last.receipt is None else {"steering": last.receipt}
        if verdict:
            top["guard"] = self._worst

    def stamp(self, body: Json) -> None:
        """LangChain keeps this field, and drops those that it does not know.

        Tracers label their metrics with it, so it must take only a few values.
        """
        own = (body.get("system_fingerprint") or self._fingerprint).partition(" guard=")[0]
        if self._chat and self._worst:
            outcome = {key: self._worst[key] for key in _OUTCOME if key in self._worst}
            own += f" guard={to_json(outcome).decode()}"
        body["system_fingerprint"] = own


def _rank(verdict: Json) -> tuple[bool, bool, float]:
    return verdict["abstained"], verdict["triggered"], verdict["value"] or 0.0


def _add_scores(choice: Json, scores: list[Json]) -> None:
    holder_of(choice)["token_scores"] = scores
    if logprobs := choice.get("logprobs"):  # LangChain keeps a token's extra fields only in here.
        for logprob, entry in zip(logprobs.get("content") or (), scores, strict=False):
            logprob.update({name: value for name, value in entry.items() if name not in _PLACE})
