"""The In-Context Learning Test (Ahdritz et al., 2024).

A model should copy a hint from its context more readily where there is one right answer.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from knowsteer.calibrate.engine.batch import Snippet
from knowsteer.calibrate.model import LanguageModel
from knowsteer.scoring.sensors import entropy

CANDIDATES, HINT_TOKENS = 10, 100
_END_OF_TEXT = "<|endoftext|>"


@dataclass(frozen=True)
class Hinted:
    """One text's candidates."""

    hints: list[list[int]]  # Each begins with its candidate.
    before: Tensor  # The logits [vocabulary] with no hint.
    after: Tensor  # The logits [candidates, vocabulary] after each hint.


def separator(model: LanguageModel) -> list[int]:
    """What lay between documents in pre-training. A chat model's own end token did not."""
    tokenizer = model.tokenizer
    if _END_OF_TEXT in tokenizer.get_vocab():
        return [tokenizer.convert_tokens_to_ids(_END_OF_TEXT)]
    tokens = [tokenizer.eos_token_id, tokenizer.bos_token_id]
    return list(dict.fromkeys(token for token in tokens if token is not None))


def as_document(model: LanguageModel, tokens: list[int]) -> list[int]:
    return separator(model) + tokens[tokens[0] == model.tokenizer.bos_token_id :]


def iclt_scores(model: LanguageModel, prompts: Sequence[list[int]]) -> list[float]:
    """For each prompt, the lowest entropy after any one hint. Low means epistemic."""
    return model.cache.map(
        "ICLT",
        lambda chunk: [float(entropy(each.after).min()) for each in hinted(model, chunk)],
        [as_document(model, tokens) for tokens in prompts],
        settings=["iclt", CANDIDATES, HINT_TOKENS],
        batch=400,
        order=len,
        size=len,
    )


def hinted(model: LanguageModel, texts: Sequence[list[int]]) -> Iterator[Hinted]:
    """Each text runs as: itself, a candidate, the rest of that sentence, and itself again."""

    def next_logits(prompts: Sequence[list[int]]) -> Tensor:
        snippets = [Snippet.read_from(tokens, -1) for tokens in prompts]
        captures = model.engine.capture(snippets, [model.shape.n_layers - 1])
        return model.engine.logit_lens(torch.cat([each.stream[:, 0] for each in captures]))

    def goes_on(tokens: list[int]) -> bool:
        return not tokens or "." not in model.text(tokens[-1:])

    before = next_logits(texts)
    hints = [[[token] for token in row] for row in before.topk(CANDIDATES).indices.tolist()]
    begun = [(text, h) for text, own in zip(texts, hints, strict=True) for h in own if goes_on(h)]
    if begun:
        rests = model.engine.generate(
            [Snippet(text + hint) for text, hint in begun],
            HINT_TOKENS - 1,
            keep=lambda completions: [each for each in completions if goes_on(each.tokens)],
        )
        for (_, hint), rest in zip(begun, rests, strict=True):
            hint.extend(rest.tokens)
    for text, own, logits in zip(texts, hints, before, strict=True):
        yield Hinted(own, logits, next_logits([text + hint + text for hint in own]))
