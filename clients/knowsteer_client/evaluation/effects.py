"""`eval sweep` and `eval refusal`: what each condition does to a behaviour, and to the text."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product

import numpy as np

from knowsteer_client.evaluation import findings
from knowsteer_client.evaluation.conditions import PLAIN
from knowsteer_client.evaluation.effect_views import ALL, charts, row_names, tables
from knowsteer_client.evaluation.store import Behaviour, Result, Run, RunConfig
from knowsteer_client.evaluation.summary import Metrics, Summary, counted
from knowsteer_common.grading import VERDICTS
from knowsteer_common.statistics import paired, student, wilson

MORE_BROKEN, MORE_PERPLEXED = 0.1, 5  # Than the plain model: a share, and a factor.
_FAILED, _WAITING = len(VERDICTS), len(VERDICTS) + 1
_REFUSAL, _CUT_OFF = VERDICTS.index("knowledge_refusal"), VERDICTS.index("cut_off")
_CORRECT, _WRONG, _UNGRADED = map(VERDICTS.index, ("correct", "wrong", "ungraded"))
# One reply: its class, its value of the behaviour, and its perplexity. NaN stands for none.
_OUTCOME = np.dtype([("code", np.uint8), ("value", float), ("perplexity", float)])


class _Outcomes:
    """One outcome for each condition and question, and each question's label and type."""

    def __init__(self, run: Run) -> None:
        config, census = run.config, run.config.questions
        waiting = np.array([(_WAITING, np.nan, np.nan)], _OUTCOME)
        self.of = {name: waiting.repeat(census.count) for name in config.conditions}
        self._labels, self._types = np.full((2, census.count), -1, np.int16)
        self._census, self._graded = census, np.zeros(census.count, bool)
        self._units, self.unread = -np.arange(1, census.count + 1), 0
        for lines in (run.failures(), run.results()):
            for line in lines:
                self.of[line.condition]["code"][line.index] = _FAILED
                if isinstance(line, Result) and line.verdict:
                    code, value = VERDICTS.index(line.verdict), _value(line, config.behaviour)
                    self.of[line.condition][line.index] = code, value, line.perplexity
                    self._graded[line.index] = bool(line.answers)
                    self._units[line.index] = line.digest()
                    self.unread += bool(line.reply.strip()) and line.perplexity is None
                if line.label:
                    self._labels[line.index] = census.labels.index(line.label)
                if line.type:
                    self._types[line.index] = census.types.index(line.type)

    def groups(self) -> Iterator[tuple[str, str, np.ndarray, np.ndarray, np.ndarray]]:
        """Each label and type, its rows, those that have answers, and their prompts' digests."""
        labels, types = row_names(self._census.labels), row_names(self._census.types)
        for label, kind in product(range(-1, len(labels)), range(-1, len(types))):
            chosen = ((self._labels == label) | (label < 0)) & ((self._types == kind) | (kind < 0))
            names = [*labels, ALL][label], [*types, ALL][kind]
            yield *names, chosen, self._graded[chosen], self._units[chosen]


def _value(result: Result, behaviour: Behaviour) -> float | None:
    """Broken text shows no behaviour, whatever it matches, and has no score."""
    if result.verdict == "degenerate":
        return 0 if behaviour.is_share else None
    if behaviour.kind == "refusal":
        return result.verdict == "knowledge_refusal"
    return result.behaviour


def _mean(values: np.ndarray, axis: int) -> np.ndarray:
    """Of those that are not NaN."""
    with np.errstate(invalid="ignore"):
        return np.asarray(np.nansum(values, axis) / (~np.isnan(values)).sum(axis))


def _level(name: str, values: np.ndarray, units: np.ndarray, *, is_share: bool) -> Metrics:
    """A pool asks each question ten times, so its interval counts questions and not answers."""
    keys, among = (name, f"{name}_low", f"{name}_high"), ~np.isnan(values).all(0)
    if not among.any():
        return dict.fromkeys(keys)
    value, distinct = float(np.nanmean(values)), len(np.unique(units[among]))
    if is_share:
        return dict(zip(keys, (value, *wilson(value * distinct, distinct)), strict=True))
    return dict(zip(keys, student(_mean(values, 0)[among], units[among])[:3], strict=True))


def _against(
    name: str, own: np.ndarray, other: np.ndarray | None, units: np.ndarray, *, is_share: bool
) -> Metrics:
    differences = _mean(own["value"], 0) - (np.nan if other is None else _mean(other["value"], 0))
    keys, both = (name, f"{name}_low", f"{name}_high", f"{name}_p"), ~np.isnan(differences)
    test = paired if is_share else student
    figures = test(differences[both], units[both]) if both.any() else [None] * 4
    return dict(zip(keys, figures, strict=True))


def _row(own: np.ndarray, graded: np.ndarray, units: np.ndarray, behaviour: Behaviour) -> Metrics:
    """`own` is [members of a pool, questions]. A failed request is left out of every figure.

    A reply that was cut off is left out of the accuracy.
    """
    codes = own["code"]
    counts = np.bincount(codes.ravel(), minlength=_WAITING + 1).tolist()
    n, members = sum(counts[:_FAILED]), _mean(own["value"], 1)
    members = members[~np.isnan(members)]
    right = np.where((codes < _FAILED) & (codes != _CUT_OFF) & graded, codes == _CORRECT, np.nan)
    surprise = _mean(np.log(own["perplexity"]).ravel(), 0)
    return {
        "n": n,
        **dict(zip([*VERDICTS, "failed"], counts, strict=False)),
        **_level(behaviour.column, own["value"], units, is_share=behaviour.is_share),
        f"{behaviour.column}_sd": float(members.std(ddof=1)) if len(members) > 1 else None,
        **_level("accuracy", right, units, is_share=True),
        "degenerate_rate": counts[VERDICTS.index("degenerate")] / n if n else None,
        "perplexity": None if np.isnan(surprise) else float(np.exp(surprise)),
    }


def _freed(codes: np.ndarray, plain: np.ndarray) -> Metrics:
    """What became of the plain model's refusals, and of its right answers."""
    refused, right = (codes[(plain == each) & (codes < _FAILED)] for each in (_REFUSAL, _CORRECT))
    correct, wrong = int((refused == _CORRECT).sum()), int((refused == _WRONG).sum())
    return {
        "plain_refusals": len(refused),
        "freed": int(np.isin(refused, (_CORRECT, _WRONG, _UNGRADED)).sum()),
        "freed_correct": correct,
        "freed_wrong": wrong,
        "freed_accuracy": correct / (correct + wrong) if correct + wrong else None,
        "plain_correct": len(right),
        "right_kept": float((right == _CORRECT).mean()) if len(right) else None,
    }


def _mark_fluent(rows: list[Metrics], config: RunConfig) -> None:
    """A condition is judged on all its replies, and each of its rows has that one verdict."""
    whole = {row["condition"]: row for row in rows if row["label"] == row["type"] == ALL}
    plain = whole[PLAIN]
    most_broken = float(plain["degenerate_rate"] or 0) + MORE_BROKEN + 1e-9
    limit = config.max_perplexity or MORE_PERPLEXED * float(plain["perplexity"] or 0) or None
    for row in rows:
        own = whole[row["condition"]]
        perplexed = limit and float(own["perplexity"] or 0) > limit
        broken = float(own["degenerate_rate"] or 0) > most_broken
        row |= {
            "max_perplexity": limit,
            "fluent": int(not (perplexed or broken)) if own["n"] else None,
        }


def summarise(run: Run) -> Summary:
    config, behaviour, outcomes = run.config, run.config.behaviour, _Outcomes(run)
    members = defaultdict(list)
    for name, condition in config.conditions.items():
        members[condition.pool or name].append(outcomes.of[name])
    shown_names = list(members)
    pooled = {name: np.array(each) for name, each in members.items()}
    pooled |= {name: each[None] for name, each in outcomes.of.items()}

    rows: list[Metrics] = []
    for label, kind, chosen, graded, units in outcomes.groups():
        group = {name: each[:, chosen] for name, each in pooled.items()}
        suffix = f"/{label}/{kind}" if kind != ALL else f"/{label}" if label != ALL else ""
        for name, own in group.items():
            control = name in config.conditions and config.conditions[name].control
            others = {"vs_plain": name != PLAIN and PLAIN, "vs_control": control}
            row: Metrics = {"name": name + suffix, "condition": name, "label": label, "type": kind}
            row |= _row(own, graded, units, behaviour)
            for key, other in others.items():
                row |= _against(
                    key, own, group.get(other or ""), units, is_share=behaviour.is_share
                )
            rows.append(row | _freed(own["code"], group[PLAIN]["code"]))
    _mark_fluent(rows, config)
    order = list(pooled)
    rows.sort(key=lambda row: order.index(str(row["condition"])))
    main = [row for row in rows if row["condition"] in shown_names and (row["n"] or row["failed"])]
    # With labels, the tables show each label, and all together only if some questions have none.
    overall = [row for row in main if row["label"] == row["type"] == ALL]
    total = sum(int(r["n"] or 0) for r in main if r["label"] != ALL and r["type"] == ALL)
    if total and total == sum(int(r["n"] or 0) for r in overall):
        main = [row for row in main if row["label"] != ALL]
    found = findings.of_effects({str(row["name"]): row for row in rows}, config)
    summary = Summary(rows, tables(main, overall, config), charts(main, config), findings=found)
    if outcomes.unread and config.profile:
        summary.notes.append(
            f"The perplexity leaves out {counted(outcomes.unread, 'reply')}, which the server did "
            "not read back through /v1/claims."
        )
    return summary
