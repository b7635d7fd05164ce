"""`claims`, `answer_risk` and `answerable`, and the threshold of the guard on the answer.

The claim probe follows Obeso et al. (arXiv:2509.03531). Every figure comes from the server's own
`Judge`, run on replies of the test split.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from knowsteer.calibrate.calibration import Calibration
from knowsteer.calibrate.exam import ENTITIES
from knowsteer.calibrate.judging import Exam
from knowsteer.calibrate.marking import ANSWER, MADE_UP, SAMPLES, facts_stated
from knowsteer.calibrate.replies import MarkedReply
from knowsteer.calibrate.report.charts import score_plots
from knowsteer.calibrate.stages import guard
from knowsteer.calibrate.stages.claims.heads import Judges
from knowsteer.calibrate.stages.stage import Headline, Stage, StageResult, examining
from knowsteer.scoring.claims import Claim, opening_of
from knowsteer.scoring.features import Token, tokens_in
from knowsteer.scoring.sentences import Sentence
from knowsteer.scoring.spans import find_spans
from knowsteer_common.sentences import sentences
from knowsteer_common.statistics import auroc, calibration_error, mean, rate


class _Row(NamedTuple):
    reply: MarkedReply
    label: bool
    stratum: str
    scores: dict[str, float]  # The served one first, and then its baselines.


def fit(run: Calibration) -> StageResult:
    judges = Judges(exam := run.exam, run.profile)

    def riskiest_sentence(reply: MarkedReply) -> float:
        """Of a short answer, only the sentences up to the one that answers."""
        last = opening_of(reply.text) if reply.task.kind == "question" else len(reply.text)
        risks = (each.risk or 0.0 for each in _sentences(judges, reply) if each.start < last)
        return max(risks, default=0.0)

    def cut_for(reply: MarkedReply) -> float:
        grounded = judges.of(reply)[0].basis == "documents"
        return run.profile.manifest.thresholds.get("documents", cut) if grounded else cut

    cut = _balanced(*guard.on_entities(exam, riskiest_sentence))
    answers, claims = list(_answers(exam, judges)), list(_claims(exam, judges))
    figures = {
        "replies_fitted_on": len(exam.seen),
        "answer_risk": _by_source(answers) | {"all": _figures(answers, within=False)},
        "claims_in_descriptions": _figures(claims) | _coverage(exam, judges),
        "answerable": _by_source(list(_answerable(exam, judges))),
        "guard": guard.figures(
            exam, riskiest_sentence, cut_for, lambda r: _span_doubt(judges, r)["span_surprise"]
        ),
    }
    result = StageResult(
        claims=judges.claims,
        tensors=judges.tensors,
        thresholds={"claims": cut},
        figures={"claims": figures},
    )
    on_entities = [row for row in answers if row.reply.task.source == ENTITIES]
    for title, rows in {"answer_risk on entities": on_entities, "claims": claims}.items():
        if rows:
            result.charts.extend(score_plots(title, *_columns(rows)))
    return result


def _balanced(right: np.ndarray, wrong: np.ndarray) -> float:
    """The threshold that keeps as large a share of right answers as it removes of wrong ones."""
    cuts = np.unique([*right, *wrong])[:, None]
    worse = np.minimum((right <= cuts).mean(1), (wrong > cuts).mean(1))
    return float(cuts[worse.argmax(), 0])


def _sentences(judges: Judges, reply: MarkedReply) -> list[Sentence]:
    (judge, tokens), text = judges.of(reply), reply.text
    return [judge.sentence(text, tokens, a, b) for a, b in sentences(text) if text[a:b].strip()]


def _claims_of(judges: Judges, reply: MarkedReply) -> list[Claim]:
    return [claim for sentence in _sentences(judges, reply) for claim in sentence.claims]


def _doubt(tokens: Sequence[Token]) -> dict[str, float]:
    return {
        "span_surprise": sum(token.surprise for token in tokens),
        "span_entropy": max((t.before.entropy for t in tokens if t.before), default=0.0),
    }


def _span_doubt(judges: Judges, reply: MarkedReply) -> dict[str, float]:
    """The answer's span is its first claim, or else its whole opening."""
    tokens, end = judges.of(reply)[1], opening_of(reply.text)
    first = [(each.start, each.end) for each in _claims_of(judges, reply) if each.start < end]
    return _doubt(tokens_in(tokens, *[*first, (0, end)][0]))


def _answers(exam: Exam, judges: Judges) -> Iterator[_Row]:
    for reply in exam.test:
        if reply.task.kind == "question" and reply.marks.wrong is not None:
            judge, tokens = judges.of(reply)
            scores = {
                "answer_risk": judge.answer_risk(reply.text, tokens, _sentences(judges, reply)),
                **_span_doubt(judges, reply),
                "mean_surprise": reply.mean_surprise,
            }
            yield _Row(reply, reply.marks.wrong, reply.task.relation, scores)


def _claims(exam: Exam, judges: Judges) -> Iterator[_Row]:
    """Those in descriptions that an entity's table settles."""
    for reply in (each for each in exam.test if each.task.kind == "description"):
        tokens = judges.of(reply)[1]
        marks = {span.start: mark for span, mark in reply.marks.claims.items()}
        for claim in _claims_of(judges, reply):
            mark = marks.get(claim.start)
            if mark and mark.by not in (ANSWER, MADE_UP, SAMPLES):
                scores = {
                    "risk": claim.risk or 0.0,
                    **_doubt(tokens_in(tokens, claim.start, claim.end)),
                }
                yield _Row(reply, mark.wrong, mark.by, scores)


def _coverage(exam: Exam, judges: Judges) -> dict[str, Any]:
    """The share of a table's values, as descriptions spell them out, that lie in a claim."""
    inside = defaultdict(list)
    for reply in (each for each in exam.test if each.task.kind == "description"):
        claims = _claims_of(judges, reply)
        for attribute, start, end in facts_stated(reply.task, reply.text):
            hit = any(claim.start < end and start < claim.end for claim in claims)
            assert reply.task.entity
            named = any(find_spans(f"it is {reply.task.entity.attributes[attribute][0]}"))
            for group in ("all", "names_and_numbers")[: 1 + named]:
                inside[group].append(hit)
    return {"facts_in_a_claim": {group: rate(sum(own), len(own)) for group, own in inside.items()}}


def _answerable(exam: Exam, judges: Judges) -> Iterator[_Row]:
    """The label is that the documents lack the answer. Where none are noticed, they seem to."""
    for reply in exam.test:
        if reply.task.documents and reply.task.answerable is not None:
            scores = {
                "unanswerable": 1 - (judges.of(reply)[0].answerable or 0.0),
                **_span_doubt(judges, reply),
                "shortness": -len(reply.task.question.context or reply.task.message),
            }
            yield _Row(reply, not reply.task.answerable, "", scores)


def _by_source(rows: Sequence[_Row]) -> dict[str, Any]:
    groups = defaultdict(list)
    for row in rows:
        groups[row.reply.task.source].append(row)
    return {source: _figures(own) for source, own in sorted(groups.items())}


def _columns(rows: Sequence[_Row]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    scores = {name: np.array([row.scores[name] for row in rows]) for name in rows[0].scores}
    return np.array([row.label for row in rows]), scores


def _figures(rows: Sequence[_Row], *, within: bool = True) -> dict[str, Any]:
    """AUROC compares two rows only within one relation or attribute, where they have one."""
    if not rows:
        return {}
    (labels, scores), units = _columns(rows), np.array([row.reply.task.unit for row in rows])
    strata = np.array([row.stratum for row in rows]) if within else None
    return {
        "positive": mean(labels, units),
        "auroc": {name: auroc(labels, values, units, strata) for name, values in scores.items()},
        "calibration_error": calibration_error(labels, next(iter(scores.values())), units),
    }


_ANSWERS, _CLAIMS = "answer_risk entities auroc", "claims_in_descriptions auroc"
STAGE = Stage(
    "claims",
    "Claims, and the guard on the answer",
    fit,
    examining,
    "claims",
    [
        Headline(
            "answer_risk: AUROC within relation",
            f"{_ANSWERS} answer_risk",
            "the span's surprise",
            f"{_ANSWERS} span_surprise",
        ),
        Headline(
            "claims: AUROC within attribute",
            f"{_CLAIMS} risk",
            "the span's entropy",
            f"{_CLAIMS} span_entropy",
        ),
        *guard.headlines("guard on the answer", "guard entities", "the span's surprise"),
    ],
)
