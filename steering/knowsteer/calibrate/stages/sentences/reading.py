"""The model's reading of given answers, as the server would have it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from knowsteer.calibrate.answers import GivenAnswer
from knowsteer.calibrate.engine.batch import Snippet
from knowsteer.calibrate.model import LanguageModel
from knowsteer.calibrate.probes import CannotFit, Folded, fold_of
from knowsteer.models.text import tokenized
from knowsteer.scoring.evidence import Evidence
from knowsteer.scoring.features import Probed, Token
from knowsteer_common.sentences import sentences, trimmed

_NOTHING = Probed(*[0.0] * len(Probed._fields))


@dataclass(frozen=True, eq=False)
class ReadAnswer:
    given: GivenAnswer
    evidence: Evidence
    ends: np.ndarray  # Each token's, in characters.
    stream: Tensor  # [1 + tokens, layers, d_model], from the prompt's last token on.

    @cached_property
    def fold(self) -> int:
        return fold_of(self.given.unit)

    @cached_property
    def sentences(self) -> list[tuple[int, int]]:
        text = self.given.text
        return [trimmed(text, *each) for each in sentences(text) if text[slice(*each)].strip()]

    def rows(self, start: int, end: int) -> range:
        """Those of `stream` whose tokens have any of these characters."""
        first, last = np.searchsorted(self.ends, [start, end - 1], "right") + 1
        return range(first, min(last + 1, len(self.stream)))

    def probed(self, probes: Mapping[str, Folded]) -> tuple[Probed, list[Token]]:
        """That at the prompt's end, and the tokens, by the probes that never saw its fold."""
        streams = self.stream.flatten(1).numpy()
        odds = [(streams @ p.weights[self.fold] + p.biases[self.fold]) for p in probes.values()]
        rows = np.transpose(odds).tolist()
        read = [_NOTHING._replace(**dict(zip(probes, row, strict=True))) for row in rows]
        places = zip([0, *self.ends.tolist()], self.ends.tolist(), read, read[1:], strict=False)
        return read[0], [Token(start, end, 0.0, *around) for start, end, *around in places]


def read_answers(
    model: LanguageModel, title: str, answers: Sequence[GivenAnswer], layers: Sequence[int]
) -> list[ReadAnswer]:
    """One prefill for each, in which a prompt is shared. Those too long for the model are left."""
    found, snippets, prompts = [], [], {}
    for answer in answers:
        if (key := repr((answer.messages, answer.documents))) not in prompts:
            given = answer.messages, answer.documents
            prompt = model.template.with_documents(*given)
            prompt += model.reasoning.skipped(prompt) if model.reasoning else []
            prompts[key] = prompt, Evidence.of_chat(*given)
        (prompt, evidence), (ids, pieces) = prompts[key], tokenized(model.tokenizer, answer.text)
        if ids and len(prompt) + len(ids) < model.context:
            found.append((answer, evidence, np.cumsum([*map(len, pieces)])))
            snippets.append(Snippet.read_from(prompt + ids, len(prompt) - 1))
    if answers and not found:
        raise CannotFit(f"Cannot fit sentences: no document fits in {model.context} tokens.")
    captures = model.capture(title, snippets, layers)
    return [ReadAnswer(*each, read.stream) for each, read in zip(found, captures, strict=True)]
