"""Fitting what judges an answer: first the probes, and then the heads on what they read.

A head must learn how far to trust a probe on new prompts. So each reply is read by the probes that
were fitted without its fold. Only a test reply is read by their mean, which is what is served.
"""

import random
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from tqdm import tqdm

from knowsteer.artifacts.profile import ClaimProbes, Claims, Head, Probe, Term
from knowsteer.calibrate.collect.replies import Reply
from knowsteer.calibrate.data.exam import Task
from knowsteer.calibrate.fit.lessons import opens_wrongly, teachers
from knowsteer.calibrate.fit.pooled import FOLDS, Folded, fit_probe
from knowsteer.scoring.claims import Judge, tokens_in
from knowsteer.scoring.features import Context, Evidence, Features, Token

Rows = list[tuple[Features, bool]]


def fold_of(task: Task) -> int:
    if task.split == "train":
        return random.Random(f"fold {task.unit.casefold()}").randrange(1, FOLDS)
    return 0 if task.split == "validation" else FOLDS


class Exam:
    """The replies, and the probes that have been fitted on them so far."""

    def __init__(self, replies: Sequence[Reply], layers: list[int]) -> None:
        self.replies, self._layers = replies, layers
        self.seen = [reply for reply in replies if reply.task.split != "test"]
        self.test = [reply for reply in replies if reply.task.split == "test"]
        self._teachers = teachers(self.seen)
        self._folded, self.read = cache(self._fit), cache(self._read)

    def _fit(self, name: str) -> Folded:
        teach = self._teachers[name]
        lessons = [(*each, fold_of(reply.task)) for reply in self.seen for each in teach(reply)]
        labels, folds = np.array([each[1:] for each in lessons], float).reshape(-1, 2).T
        examples = [each[0] for each in lessons]
        return fit_probe(f"the probe {name}", examples, labels, folds.astype(int))

    def probe(self, name: str, prefix: str) -> tuple[Probe, dict[str, np.ndarray]]:
        """As it is served, with its tensors."""
        folded = self._folded(name)
        terms = [Term(weight=f"{prefix}.{name}.{layer}", layer=layer) for layer in self._layers]
        tensors = {t.weight: w.numpy() for t, w in zip(terms, folded.weights[-1], strict=True)}
        return Probe(**dict(terms[0]), bias=float(folded.biases[-1]), plus=terms[1:]), tensors

    def at_prompt(self, name: str, reply: Reply) -> float:
        folded, fold = self._folded(name), fold_of(reply.task)
        return float((folded.weights[fold] * reply.at_end).sum() + folded.biases[fold])

    def _read(self, reply: Reply) -> tuple[Evidence, list[Token]]:
        """The evidence at the prompt's end, and the tokens with theirs."""
        fold, probes = fold_of(reply.task), [*map(self._folded, ClaimProbes.model_fields)]
        weights = torch.stack([each.weights[fold].flatten() for each in probes], 1)
        odds = reply.streams().flatten(1) @ weights + torch.stack([p.biases[fold] for p in probes])
        rows = zip(odds.tolist(), reply.entropies, strict=True)
        evidence = [Evidence._make([*values, entropy]) for values, entropy in rows]
        pairs = zip(reply.tokens, evidence, [*evidence[1:], None], strict=False)
        return evidence[0], [t._replace(before=before, own=own) for t, before, own in pairs]

    def judge(self, fitted: Claims, reply: Reply) -> tuple[Judge, list[Token]]:
        at_end, tokens = self.read(reply)
        return Judge(fitted, reply.sources, at_end), tokens


def fit_claims(exam: Exam) -> tuple[Claims, dict[str, np.ndarray]]:
    probes, tensors = {}, dict[str, np.ndarray]()
    for name in tqdm(ClaimProbes.model_fields, "Fitting the claim probes"):
        probes[name], own = exam.probe(name, "claims")
        tensors |= own

    answerable, factual, claims = Rows(), Rows(), {False: Rows(), True: Rows()}
    for reply in exam.seen:
        at_end, tokens = exam.read(reply)
        context, task = Context(reply.sources, at_end), reply.task
        for span, mark in reply.marks.claims.items():
            if not context.repeats_question(reply.text[span.start : span.end]):
                own_tokens = tokens_in(tokens, span.start, span.end)
                features = context.of_claim(reply.text, span, own_tokens)
                claims[context.grounded].append((features, mark.wrong))
        if not reply.altered:
            factual.append(({"asks": at_end.asks}, task.kind != "ordinary"))
            if task.answerable is not None and context.has_context:
                answerable.append((context.of_prompt, task.answerable))
    claim, claim_grounded = _heads(claims)
    fitted = Claims(
        probes=ClaimProbes(**probes),
        answerable=_head(answerable),
        factual=_head(factual),
        claim=claim,
        claim_grounded=claim_grounded,
        answer=claim,  # An answer's features need the claims' risks, so its heads come last.
        answer_grounded=claim_grounded,
    )

    answers = {False: Rows(), True: Rows()}
    for reply in exam.seen:
        if (wrong := opens_wrongly(reply)) is not None:
            judge, tokens = exam.judge(fitted, reply)
            features = judge.answer_features(reply.text, tokens)
            answers[judge.context.grounded].append((features, wrong))
    update = dict(zip(("answer", "answer_grounded"), _heads(answers), strict=True))
    return fitted.model_copy(update=update), tensors


def _heads(rows: dict[bool, Rows]) -> list[Head]:
    """Without documents, and with. A side with only one label borrows the other's rows."""
    both = rows[False] + rows[True]
    return [_head(own if len({y for _, y in own}) == 2 else both) for own in rows.values()]


def _head(rows: Rows) -> Head:
    names = sorted({name for features, _ in rows for name in features})
    values = np.array([[features.get(name, 0.0) for name in names] for features, _ in rows], float)
    centre, spread = values.mean(0), np.maximum(values.std(0), 0.1)
    model = LogisticRegression(C=0.3, max_iter=500)
    model.fit((values - centre) / spread, [label for _, label in rows])
    weights = model.coef_[0] / spread
    bias = float(model.intercept_[0] - weights @ centre)
    return Head(weights=dict(zip(names, weights.round(6).tolist(), strict=True)), bias=bias)
