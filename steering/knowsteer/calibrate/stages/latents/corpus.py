"""What an SAE is trained on: general text and chats, and the last tokens of names."""

import random
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import count

from knowsteer.calibrate.activations import DOCUMENT_TOKENS
from knowsteer.calibrate.engine.batch import Snippet
from knowsteer.calibrate.model import LanguageModel
from knowsteer.calibrate.phrasing import mention, system_prompt, unfinished_answer
from knowsteer_common.entities import Entity
from knowsteer_common.questions import Question
from knowsteer_common.scenarios import ordinary
from knowsteer_common.wording import ask, wording

_TEXT_SHARE, _CHAT_SHARE, _ROUNDS = 0.5, 0.2, 3


def name_ends(model: LanguageModel, entities: Iterable[Entity]) -> list[Snippet]:
    return [Snippet.read_from(model.tokenizer.encode(mention(each)), -1) for each in entities]


def training_snippets(
    model: LanguageModel,
    entities: Sequence[Entity],
    documents: Sequence[str],
    questions: Sequence[Question],
    n_tokens: int,
) -> list[Snippet]:
    """About `n_tokens` positions to read. No label is used, and nothing is generated.

    Where text or chats fall short of their share, entities fill it.
    """
    chats = _Chats(model, random.Random(0))
    snippets = _first(_windows(model, documents), _TEXT_SHARE * n_tokens)
    snippets += _first(chats.everyday(questions), _CHAT_SHARE * n_tokens)
    left = n_tokens - sum(len(snippet.positions) for snippet in snippets)
    return snippets + _first(chats.about(entities), left)


def _first(snippets: Iterable[Snippet], n_tokens: float) -> list[Snippet]:
    kept = []
    for snippet in snippets:
        if n_tokens <= 0:
            break
        if snippet.positions:
            kept.append(snippet)
            n_tokens -= len(snippet.positions)
    return kept


def _windows(model: LanguageModel, documents: Sequence[str]) -> Iterator[Snippet]:
    """Every document's opening, then the next part of each, and so on.

    A window's first token is an attention sink, and is not read.
    """
    opening = model.tokenizer.encode("")[:1]  # The beginning-of-text token, if the model has one.
    texts = [model.tokenizer.encode(d, add_special_tokens=False, verbose=False) for d in documents]
    size = DOCUMENT_TOKENS - len(opening)
    for start in count(0, size):
        if not (texts := [tokens for tokens in texts if len(tokens) > start]):
            return
        yield from (Snippet.read_from(opening + t[start : start + size], 1) for t in texts)


class _Chats:
    """Each is read from the user's first token. The system prompts before that run only once."""

    def __init__(self, model: LanguageModel, rng: random.Random) -> None:
        self._model, self._rng = model, rng
        self._start = cache(lambda system: model.prompt("Q", "Q", system).name_end)

    def everyday(self, questions: Sequence[Question]) -> Iterator[Snippet]:
        turns = [(text, "") for _, text, split in ordinary() if split == "train"]
        turns += [(each.question, each.answers[0]) for each in questions]
        return (self._chat(*turn) for turn in self._rng.sample(turns, len(turns)))

    def about(self, entities: Sequence[Entity]) -> Iterator[Snippet]:
        """Each entity is asked about a few times."""
        rng = self._rng
        for turn in range(_ROUNDS):
            for entity in rng.sample(entities, len(entities)):
                attribute = rng.choice(sorted(entity.attributes))
                question = ask(rng.choice(wording(attribute).fit), entity, bare=rng.random() < 0.5)
                answer = f"{unfinished_answer(attribute, entity)} {entity.attributes[attribute][0]}"
                yield self._chat(question, answer if turn else "")

    def _chat(self, question: str, answer: str) -> Snippet:
        model, system = self._model, system_prompt("train", self._rng)
        tokens = model.prompt(question, None, system).tokens
        tokens += model.tokenizer.encode(answer, add_special_tokens=False)
        return Snippet.read_from(tokens[: model.context], max(self._start(system), 1))
