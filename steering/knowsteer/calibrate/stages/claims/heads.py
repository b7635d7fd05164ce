"""What judges an answer: the probes as they are served, and the heads on what they read."""

from functools import cache

import numpy as np
from tqdm import tqdm

from knowsteer.artifacts.profile import ClaimProbes, Claims, Head
from knowsteer.calibrate.judging import Exam, opens_wrongly
from knowsteer.calibrate.probes import CannotFit, fit_linear, logistic
from knowsteer.calibrate.replies import MarkedReply
from knowsteer.scoring.claims import Judge, tokens_in
from knowsteer.scoring.features import Context, Evidence, Features, Token

Rows = list[tuple[Features, bool]]
_PENALTY, _LEAST_SPREAD = 1.7, 0.1


class Judges:
    """The claims' part of a profile, fitted on an exam, and the server's `Judge` of each reply."""

    def __init__(self, exam: Exam) -> None:
        names = tqdm(ClaimProbes.model_fields, "Fitting the claim probes")
        self._probes, self._read = {name: exam.probe(name) for name in names}, cache(self._evidence)
        factors = {name: probe.factor(f"claims.{name}") for name, probe in self._probes.items()}
        self.tensors = {key: x for _, own in factors.values() for key, x in own.items()}
        self._fit_heads(exam, ClaimProbes(**{name: probe for name, (probe, _) in factors.items()}))

    def of(self, reply: MarkedReply) -> tuple[Judge, list[Token]]:
        at_end, tokens = self._read(reply)
        return Judge(self.claims, reply.sources, at_end), tokens

    def _evidence(self, reply: MarkedReply) -> tuple[Evidence, list[Token]]:
        """That at the prompt's end, and the tokens with theirs."""
        fold, streams = reply.task.fold, reply.streams().flatten(1).numpy()
        odds = [
            (streams @ p.weights[fold] + p.biases[fold]).tolist() for p in self._probes.values()
        ]
        evidence = [*map(Evidence._make, zip(*odds, reply.entropies, strict=True))]
        pairs = zip(reply.tokens, evidence, [*evidence[1:], None], strict=False)
        return evidence[0], [t._replace(before=before, own=own) for t, before, own in pairs]

    def _fit_heads(self, exam: Exam, probes: ClaimProbes) -> None:
        answerable, factual, claims = Rows(), Rows(), {False: Rows(), True: Rows()}
        for reply in exam.seen:
            at_end, tokens = self._read(reply)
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
        self.claims = Claims(
            probes=probes,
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
                judge, tokens = self.of(reply)
                features = judge.answer_features(reply.text, tokens)
                answers[judge.context.grounded].append((features, wrong))
        update = dict(zip(("answer", "answer_grounded"), _heads(answers), strict=True))
        self.claims = self.claims.model_copy(update=update)


def _heads(rows: dict[bool, Rows]) -> list[Head]:
    """Without documents, and with. A side with only one label borrows the other's rows."""
    both = rows[False] + rows[True]
    return [_head(own if len({y for _, y in own}) == 2 else both) for own in rows.values()]


def _head(rows: Rows) -> Head:
    names = sorted({name for features, _ in rows for name in features})
    values = np.array([[features.get(name, 0.0) for name in names] for features, _ in rows], float)
    labels = np.array([label for _, label in rows])
    if len({*labels}) < 2:
        raise CannotFit(
            "Cannot fit claims: a head has only one kind of example. Raise --exam-size."
        )
    weights, bias = fit_linear(values, logistic(labels), _PENALTY, floor=_LEAST_SPREAD)
    rounded = weights[:, 0].astype(float).round(6).tolist()
    return Head(weights=dict(zip(names, rounded, strict=True)), bias=bias.item())
