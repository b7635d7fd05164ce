"""The In-Context Learning Test (Ahdritz et al., 2024).

A model should copy a hint from its context more readily where there is one right answer.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from knowsteer.calibrate.collect.answering import greedy
from knowsteer.calibrate.collect.model import Subject, packed_rows
from knowsteer.scoring.sensors import entropy

CANDIDATES, HINT_TOKENS = 10, 100
_END_OF_TEXT = "<|endoftext|>"


@dataclass(frozen=True)
class Hinted:
    """One text's candidates."""

    hints: list[list[int]]  # Each begins with its candidate.
    before: Tensor  # The logits [vocabulary] with no hint.
    after: Tensor  # The logits [candidates, vocabulary] after each hint.


def separator(subject: Subject) -> list[int]:
    """What lay between documents in pre-training. A chat model's own end token did not."""
    tokenizer = subject.tokenizer
    if _END_OF_TEXT in tokenizer.get_vocab():
        return [tokenizer.convert_tokens_to_ids(_END_OF_TEXT)]
    tokens = [tokenizer.eos_token_id, tokenizer.bos_token_id]
    return list(dict.fromkeys(token for token in tokens if token is not None))


def as_document(subject: Subject, tokens: list[int]) -> list[int]:
    return separator(subject) + tokens[tokens[0] == subject.tokenizer.bos_token_id :]


def iclt_scores(subject: Subject, prompts: Sequence[list[int]]) -> list[float]:
    """For each prompt, the lowest entropy after any one hint. Low means epistemic."""
    return subject.cache.map(
        "ICLT",
        lambda chunk: [float(entropy(each.after).min()) for each in hinted(subject, chunk)],
        [as_document(subject, tokens) for tokens in prompts],
        settings=["iclt", CANDIDATES, HINT_TOKENS],
        batch=400,
        order=len,
        size=len,
    )


def hinted(subject: Subject, texts: Sequence[list[int]]) -> Iterator[Hinted]:
    """Each text runs as: itself, a candidate, the rest of that sentence, and itself again."""
    model, unshared = subject.packed, [0] * len(texts)

    def full_stop(token: int) -> bool:
        return "." in subject.text([token])

    with subject.prefilled(texts, unshared) as (contexts, hidden):
        last = hidden[packed_rows(texts, unshared, [[len(text) - 1] for text in texts])]
        before = model.logits(last)
        hints = [[token] for token in before.topk(CANDIDATES).indices.flatten().tolist()]
        forks = [context.fork() for context in contexts for _ in range(CANDIDATES)]
        contexts += forks  # Released with the prompts.
        hidden = model.forward(zip(forks, hints, strict=True))
        live = [i for i, (token,) in enumerate(hints) if not full_stop(token)]
        if live:
            rests, _ = greedy(
                subject, [forks[i] for i in live], hidden[live], HINT_TOKENS - 1, stop=full_stop
            )
            for i, rest in zip(live, rests, strict=True):
                hints[i] += rest
        for index, text in enumerate(texts):
            own = slice(index * CANDIDATES, (index + 1) * CANDIDATES)
            # A hint's last token may not have been fed yet.
            feeds = [
                (fork, [*text, *hint][len(fork.slots) :] + text)
                for fork, hint in zip(forks[own], hints[own], strict=True)
            ]
            fed = [tokens for _, tokens in feeds]
            ends = packed_rows(fed, [0] * len(fed), [[len(tokens) - 1] for tokens in fed])
            yield Hinted(hints[own], before[index], model.logits(model.forward(feeds)[ends]))
