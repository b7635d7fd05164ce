"""What `knowsteer eval detect` says of the guard, at the server's own threshold."""

import random
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from zlib import crc32

import numpy as np

from knowsteer_client.evaluation.store import Run
from knowsteer_client.evaluation.summary import Metrics, Summary, columns_of, shown
from knowsteer_common import scenarios
from knowsteer_common.charts import Table
from knowsteer_common.grading import holds_answer
from knowsteer_common.guard_metrics import guard_rates, logprob_baseline
from knowsteer_common.questions import Question
from knowsteer_common.scenarios import SCENARIOS, Fact
from knowsteer_common.statistics import Figure, share

_RATES = ("fired", "wrong_removed", "right_kept")


def in_scenarios(questions: Iterable[Question]) -> Iterator[Question]:
    """Each bare question is followed by three more prompts. Ordinary requests come last."""
    earlier: deque[Fact] = deque(maxlen=2)
    for row in questions:
        yield row
        if not row.entity or scenario_of(row) != scenarios.QUESTION:
            continue
        kind = None if row.type == row.relation else row.type
        fact = Fact(row.question, row.entity, kind, row.relation, row.answers[0])
        rng, others = random.Random(row.question), [f for f in earlier if f.name != fact.name]
        (said, reply), text = scenarios.follow_up(fact, "test", rng)
        history = [{"role": "user", "content": said}, {"role": "assistant", "content": reply}]
        yield row.model_copy(update={"question": text, "history": history, "made": True})
        for facts in filter(None, ([fact, *others], others)):
            context = scenarios.documents(facts, "test", rng)
            yield row.model_copy(update={"context": context, "made": True})
        earlier.append(fact)
    for _, text, split in scenarios.ordinary():
        if split == "test":
            yield Question(question=text, made=True)


def scenario_of(question: Question) -> str:
    if not question.answers:
        return scenarios.ORDINARY
    if question.context:
        holds = holds_answer(question.context, question.answers, relation=question.relation)
        return scenarios.WITH_ANSWER if holds else scenarios.WITHOUT_ANSWER
    return scenarios.FOLLOW_UP if question.history else scenarios.QUESTION


def add_to(summary: Summary, run: Run) -> None:
    profile = run.config.profile or {}
    cut = profile.get("guard", {}).get("max_risk", profile.get("thresholds", {}).get("risk"))
    if cut is None:
        return
    columns: defaultdict[str, list[object]] = defaultdict(list)
    for result in run.results():
        columns["scenario"].append(scenario_of(result))
        columns["verdict"].append(result.verdict or "")
        columns["unit"].append(crc32((result.entity or result.question).encode()))
        for name in ("risk", "logprob"):
            columns[name].append(result.scores.get(name) or 0)
    scenario, verdict, units, risk, logprob = (
        np.array(columns[key], object) for key in ("scenario", "verdict", "unit", "risk", "logprob")
    )
    fired, wrong = risk > cut, verdict == "wrong"
    graded = wrong | (verdict == "correct")

    rows = []
    for name in SCENARIOS:
        asked, kept = scenario == name, (scenario == name) & graded
        rates = guard_rates(fired[kept], wrong[kept], units[kept])
        rows.append(_row(name, {"fired": share(fired[asked], units[asked]), **rates}))
    bare = (scenario == scenarios.QUESTION) & graded
    baseline = logprob_baseline(fired[bare], wrong[bare], logprob[bare])
    rows.append(_row("logprob", guard_rates(baseline, wrong[bare], units[bare])))
    summary.rows += rows
    form = "{:.0%} ({:.0%} to {:.0%}) of {}"
    summary.tables.append(
        Table(
            title=f"The guard at the server's max_risk, {cut:g}. The last row is for questions",
            columns=["prompts", *(key.replace("_", " ") for key in _RATES)],
            rows=[
                [str(row["name"]).removeprefix("guard/").replace("_", " ")]
                + [
                    shown(form, *(row[k + end] for end in ("", "_low", "_high", "_n")))
                    for k in _RATES
                ]
                for row in rows
            ],
        )
    )


def _row(name: str, figures: Mapping[str, Figure]) -> Metrics:
    row: Metrics = {"name": f"guard/{name}"}
    for key in _RATES:
        figure = figures.get(key, {"n": 0})
        row |= columns_of(key, figure) | {f"{key}_n": figure["n"]}
    return row
