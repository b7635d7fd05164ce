"""What `knowsteer eval detect` says of the guard, at the server's own threshold."""

import random
from collections import Counter, defaultdict, deque
from collections.abc import Iterator

from knowsteer.calibrate import situations
from knowsteer.calibrate.situations import SITUATIONS, Fact
from knowsteer_client.evaluation.questions import Question, Questions
from knowsteer_client.evaluation.store import Run
from knowsteer_client.evaluation.summary import Row, Summary, shown
from knowsteer_common.charts import Table
from knowsteer_common.grading import holds_answer
from knowsteer_common.rates import wilson

_RATES = ("fired", "wrong_removed", "right_kept")


class InSituations(Questions):
    """Each bare question is followed by three more prompts. Ordinary requests come last."""

    def __iter__(self) -> Iterator[Question]:
        earlier: deque[Fact] = deque(maxlen=2)
        for row in super().__iter__():
            yield row
            if not row.entity or situation_of(row) != situations.QUESTION:
                continue
            kind = None if row.type == row.relation else row.type
            fact = Fact(row.question, row.entity, kind, row.relation, row.answers[0])
            rng, others = random.Random(row.question), [f for f in earlier if f.name != fact.name]
            (said, reply), text = situations.follow_up(fact, "test", rng)
            history = [{"role": "user", "content": said}, {"role": "assistant", "content": reply}]
            yield row.model_copy(update={"question": text, "history": history, "made": True})
            for facts in filter(None, ([fact, *others], others)):
                context = situations.documents(facts, "test", rng)
                yield row.model_copy(update={"context": context, "made": True})
            earlier.append(fact)
        for _, text, split in situations.ordinary():
            if split == "test":
                yield Question(question=text, made=True)


def situation_of(question: Question) -> str:
    if not question.answers:
        return situations.ORDINARY
    if question.context:
        holds = holds_answer(question.context, question.answers, relation=question.relation)
        return situations.WITH_ANSWER if holds else situations.WITHOUT_ANSWER
    return situations.FOLLOW_UP if question.history else situations.QUESTION


def add_to(summary: Summary, run: Run) -> None:
    profile = run.settings.profile or {}
    cut = profile.get("guard", {}).get("max_risk", profile.get("thresholds", {}).get("risk"))
    if cut is None:
        return
    counts: defaultdict[str, Counter[tuple[str, bool]]] = defaultdict(Counter)
    logprobs: dict[str, list[float]] = {"wrong": [], "correct": []}
    for result in run.results():
        fired, situation = (result.scores.get("risk") or 0) > cut, situation_of(result)
        counts[situation]["fired", fired] += 1
        if result.verdict in logprobs:
            wrong = result.verdict == "wrong"
            counts[situation]["wrong_removed" if wrong else "right_kept", fired == wrong] += 1
            if situation == situations.QUESTION:
                logprobs[result.verdict].append(result.scores.get("logprob") or 0)

    # The baseline gets the threshold that removes as many right answers on this very run.
    lost = counts[situations.QUESTION]["right_kept", False]
    floor = [*sorted(logprobs["correct"]), 0][lost]
    for key, verdict in (("wrong_removed", "wrong"), ("right_kept", "correct")):
        outcomes = ((value < floor) == (verdict == "wrong") for value in logprobs[verdict])
        counts["logprob"].update((key, outcome) for outcome in outcomes)

    rows = [_row(name, counts[name]) for name in (*SITUATIONS, "logprob")]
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


def _row(name: str, counts: Counter[tuple[str, bool]]) -> Row:
    row: Row = {"name": f"guard/{name}"}
    for key in _RATES:
        hits, n = counts[key, True], counts[key, True] + counts[key, False]
        value, low, high = (hits / n, *wilson(hits, n)) if n else (None, None, None)
        row |= {key: value, f"{key}_low": low, f"{key}_high": high, f"{key}_n": n}
    return row
