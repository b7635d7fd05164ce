"""Adding the receipt and the scores to an engine's OpenAI response, whole or chunk by chunk."""

from collections.abc import Callable

from knowsteer_server.asgi import Json
from knowsteer_server.exchange import Exchange
from knowsteer_server.transcript import Transcript

_PLACE = ("index", "token", "offset")


class Annotator:
    def __init__(self, exchange: Exchange, note_epistemic: Callable[[float], None]) -> None:
        self._exchange, self._note_epistemic = exchange, note_epistemic
        self._summarised: set[int] = set()
        self._opened: set[int] = set()

    def finished(self) -> bool:
        """Whether the rest of the stream needs nothing: an unscored chat has only a receipt."""
        call = self._exchange.call
        plain = call.chat and not call.scores_tokens and not call.preset_name
        return plain and bool(self._summarised)

    def __call__(self, body: Json) -> Json:
        exchange, call = self._exchange, self._exchange.call
        if call.preset_name and "model" in body:
            body["model"] = call.preset_name
        for choice in body.get("choices", []):
            prompt, place = divmod(choice["index"], int(call.body.get("n") or 1))
            # A chat has one summary, at the top. Each completion has its own.
            key, holder = (0, body) if call.chat else (choice["index"], choice)
            if key not in self._summarised:
                self._summarised.add(key)
                holder.update(exchange.summary(prompt))
            if exchange.jobs and (transcripts := exchange.jobs[prompt].transcripts):
                for entry in self._score(choice, transcripts[place]):
                    if (epistemic := entry.get("epistemic")) is not None:
                        self._note_epistemic(epistemic)
        return body

    def _score(self, choice: Json, transcript: Transcript) -> list[Json]:
        releases = transcript.releases
        if not self._exchange.call.chat and choice["finish_reason"] is None:
            # vLLM reads one step ahead here, but makes exactly one chunk of each release.
            entries = choice["token_scores"] = releases.popleft()
            return entries
        if self._opens(choice):
            choice["delta"]["token_scores"] = []
            return []
        # A tool or reasoning parser can swallow a release. Its scores ride on the next chunk.
        entries = [entry for release in releases for entry in release]
        releases.clear()
        holder = choice["delta"] if "delta" in choice else choice.get("message", choice)
        holder["token_scores"] = entries
        # LangChain keeps extra fields only inside logprobs.
        logprobs = (choice.get("logprobs") or {}).get("content") or []
        for logprob, entry in zip(logprobs, entries, strict=False):
            logprob.update({name: value for name, value in entry.items() if name not in _PLACE})
        return entries

    def _opens(self, choice: Json) -> bool:
        """Whether this is a choice's first chunk, which holds only the role."""
        opens = "delta" in choice and choice["index"] not in self._opened
        self._opened.add(choice["index"])
        return opens
