"""`knowsteer eval refusal`: how often the model declines, under each condition."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product

import numpy as np

from knowsteer_client.evaluation import findings
from knowsteer_client.evaluation.conditions import PLAIN
from knowsteer_client.evaluation.refusal_views import ALL, charts, row_names, tables
from knowsteer_client.evaluation.store import Result, Run
from knowsteer_client.evaluation.summary import Metrics, Summary
from knowsteer_common.grading import VERDICTS
from knowsteer_common.statistics import paired, wilson

_FAILED, _WAITING = len(VERDICTS), len(VERDICTS) + 1
_REFUSAL, _CUT_OFF = VERDICTS.index("knowledge_refusal"), VERDICTS.index("cut_off")
_CORRECT, _WRONG, _UNGRADED = map(VERDICTS.index, ("correct", "wrong", "ungraded"))


class _Outcomes:
    """One byte for each condition and question, and each question's label and type."""

    def __init__(self, run: Run) -> None:
        config, census = run.config, run.config.questions
        self.codes = {n: np.full(census.count, _WAITING, np.uint8) for n in config.conditions}
        self._labels, self._types = np.full((2, census.count), -1, np.int16)
        self._census, self._graded = census, np.zeros(census.count, bool)
        self._units = -np.arange(1, census.count + 1)
        for lines in (run.failures(), run.results()):
            for line in lines:
                self.codes[line.condition][line.index] = _FAILED
                if isinstance(line, Result) and line.verdict:
                    self.codes[line.condition][line.index] = VERDICTS.index(line.verdict)
                    self._graded[line.index] = bool(line.answers)
                    self._units[line.index] = line.digest()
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


def _refusals(codes: np.ndarray) -> np.ndarray:
    """[members, questions] -> each question's share of refusals, NaN where none was answered."""
    with np.errstate(invalid="ignore"):
        return np.asarray((codes == _REFUSAL).sum(0) / (codes < _FAILED).sum(0))


def _rate(name: str, hits: int, among: np.ndarray, units: np.ndarray) -> Metrics:
    """A pool asks each question ten times, so its interval counts questions and not answers."""
    n, distinct = int(among.sum()), len(np.unique(units[among.any(0)]))
    low, high = wilson(hits / n * distinct, distinct) if n else (None, None)
    return {name: hits / n if n else None, f"{name}_low": low, f"{name}_high": high}


def _against(name: str, codes: np.ndarray, other: np.ndarray | None, units: np.ndarray) -> Metrics:
    differences = _refusals(codes) - (np.nan if other is None else _refusals(other))
    keys, both = (name, f"{name}_low", f"{name}_high", f"{name}_p"), ~np.isnan(differences)
    figures = paired(differences[both], units[both]) if both.any() else [None] * 4
    return dict(zip(keys, figures, strict=True))


def _row(codes: np.ndarray, graded: np.ndarray, units: np.ndarray) -> Metrics:
    """A failed request is left out of every rate. Broken text is in it, and is no refusal.

    A reply that was cut off is no refusal either, and is left out of the accuracy.
    """
    counts = np.bincount(codes.ravel(), minlength=_WAITING + 1).tolist()
    answered = codes < _FAILED
    each = [
        (c == _REFUSAL).sum() / a.sum() for c, a in zip(codes, answered, strict=True) if a.any()
    ]
    n, gradable = int(answered.sum()), answered & (codes != _CUT_OFF) & graded
    return {
        "n": n,
        **dict(zip([*VERDICTS, "failed"], counts, strict=False)),
        **_rate("refusal_rate", counts[_REFUSAL], answered, units),
        "refusal_rate_sd": float(np.std(each, ddof=1)) if len(each) > 1 else None,
        **_rate("accuracy", counts[_CORRECT], gradable, units),
        "degenerate_rate": counts[VERDICTS.index("degenerate")] / n if n else None,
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


def summarise(run: Run) -> Summary:
    config, outcomes = run.config, _Outcomes(run)
    members = defaultdict(list)
    for name, condition in config.conditions.items():
        members[condition.pool or name].append(outcomes.codes[name])
    shown_names = list(members)
    codes = {name: each[None] for name, each in outcomes.codes.items()}
    codes = {name: np.array(each) for name, each in members.items()} | codes

    rows: list[Metrics] = []
    for label, kind, chosen, graded, units in outcomes.groups():
        group = {name: each[:, chosen] for name, each in codes.items()}
        suffix = f"/{label}/{kind}" if kind != ALL else f"/{label}" if label != ALL else ""
        for name, own in group.items():
            control = name in config.conditions and config.conditions[name].control
            rows.append(
                {"name": name + suffix, "condition": name, "label": label, "type": kind}
                | _row(own, graded, units)
                | _against("vs_plain", own, None if name == PLAIN else group[PLAIN], units)
                | _against("vs_control", own, group.get(control or ""), units)
                | _freed(own, group[PLAIN])
            )
    order = list(codes)
    rows.sort(key=lambda row: order.index(str(row["condition"])))
    main = [row for row in rows if row["condition"] in shown_names and (row["n"] or row["failed"])]
    # With labels, the tables show each label, and all together only if some questions have none.
    overall = [row for row in main if row["label"] == row["type"] == ALL]
    total = sum(int(r["n"] or 0) for r in main if r["label"] != ALL and r["type"] == ALL)
    if total and total == sum(int(r["n"] or 0) for r in overall):
        main = [row for row in main if row["label"] != ALL]
    found = findings.of_refusal({str(row["name"]): row for row in rows}, config)
    return Summary(rows, tables(main, overall, config), charts(main, config), findings=found)
