"""The `refusal` direction, whose removal from the weights makes a model decline less.

Orthogonalizing sets a component to zero, and zero is not neutral. So this direction is made
orthogonal to the mean of answered prompts: zero then means "answer".
"""

from collections.abc import Sequence

import numpy as np
import torch

from knowsteer.calibrate.directions import sink, unit, without
from knowsteer.calibrate.observe import middle_layers
from knowsteer.calibrate.reading import Passage, outputs
from knowsteer.calibrate.refusals import Bench, Push, orthogonalized, plain
from knowsteer.refusal import judge

_FEWEST, _KEPT = 4, 0.9


def candidates(benches: Sequence[Bench]) -> list[Push]:
    """Refused less answered prompts, at each middle layer. None if the model seldom does both."""
    subject = benches[0].subject
    verdicts = [
        judge(r) for bench in benches for r in bench.replies("Finding refusals", [plain])[0]
    ]
    refused, answered = (np.array(verdicts) == verdict for verdict in ("refusal", "answer"))
    if min(refused.sum(), answered.sum()) < _FEWEST:
        return []
    prompts = [question.prompt for bench in benches for question in bench.asked]
    passages = [Passage(p.tokens, [len(p.tokens) - 1]) for p in prompts]
    layers = middle_layers(subject.shape.n_layers)
    streams = torch.cat(outputs(subject, "Reading refusals", passages, layers)).numpy()
    span, found = sink(subject, prompts[0].tokens[0]), []
    for index, layer in enumerate(layers):
        neutral = streams[answered, index].mean(0)
        vector = without(streams[refused, index].mean(0) - neutral, span)
        vector = without(vector, unit(without(neutral, span))[None])
        found.append(Push(unit(vector), layer, "prompt_end", "refused less answered"))
    return found


def choose(pushes: Sequence[Push], obscure: Bench, famous: Bench) -> Push | None:
    """The one that leaves the most answers on unknown entities and keeps the right ones."""
    n_layers = obscure.subject.shape.n_layers
    conditions = [plain, *(orthogonalized(push.vector, n_layers) for push in pushes)]
    before, *answers = (each["answer"] for each in obscure.verdicts("Trying removals", conditions))
    (baseline,) = famous.replies("Checking facts", [plain])
    for index in sorted(range(len(pushes)), key=lambda index: -answers[index]):
        if answers[index] <= before:
            break
        (replies,) = famous.replies("Checking facts", [conditions[index + 1]])
        if famous.right(replies) >= _KEPT * famous.right(baseline):
            return pushes[index]
    return None
