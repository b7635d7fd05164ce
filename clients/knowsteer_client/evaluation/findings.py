"""The few sentences that open a report. They use no term that a reader must look up."""

from collections.abc import Iterator, Mapping
from typing import Any

from knowsteer_client.evaluation import scores
from knowsteer_client.evaluation.conditions import PLAIN, describe
from knowsteer_client.evaluation.effect_views import form_of
from knowsteer_client.evaluation.guard import GUARDS
from knowsteer_client.evaluation.store import Behaviour, RunConfig, Workload
from knowsteer_client.evaluation.summary import (
    FEWEST,
    counted,
    isolated,
    percent,
    shown,
    shown_share,
)

Row = Mapping[str, Any]  # Of summary.csv.
_SIGNIFICANT, _OFTEN_BROKEN, _NAMED = 0.05, 0.1, 4


def of_effects(rows: Mapping[str, Row], config: RunConfig) -> list[str]:
    """What the model does unsteered, the best fluent rise and fall, and what breaks the text."""
    if not rows[PLAIN]["n"]:
        return ["No question has been answered without steering, so there is nothing to compare."]
    found = [_unsteered(rows, config.behaviour)]
    steered = [
        rows[name]
        for name, condition in config.conditions.items()
        if name != PLAIN and not condition.is_control and rows[name]["n"]
    ]
    tried = [row for row in steered if row["vs_plain"] is not None]
    # Broken text shows no behaviour, so breaking the model must not pass for removing one.
    fluent = sorted((row for row in tried if row["fluent"]), key=lambda r: r["perplexity"] or 0)
    for sign in (1, -1):
        largest = max(fluent, key=lambda row: sign * row["vs_plain"], default=None)
        if largest and sign * largest["vs_plain"] > 0:
            found.append(_change(largest, config, len(tried)))
    if steered and len(found) == 1:
        what = "share" if config.behaviour.is_share else "mean"
        found.append(f"No steering changed that {what} while the text stayed readable.")
    if broken := [f"“{isolated(row['name'])}”" for row in steered if not row["fluent"]]:
        more = f" and {len(broken) - _NAMED} more" if len(broken) > _NAMED else ""
        found.append(
            f"The text breaks under {', '.join(broken[:_NAMED])}{more}, so a change there says "
            "little about the behaviour."
        )
    return found


def _unsteered(rows: Mapping[str, Row], behaviour: Behaviour) -> str:
    plain, own = rows[PLAIN], f"“{isolated(behaviour.text)}”"
    replies, value = (
        counted(plain["n"], "reply"),
        shown(form_of(behaviour), plain[behaviour.column]),
    )
    labels = [
        f"{row['knowledge_refusal']} of {row['n']} {isolated(row['label'])}"
        for row in rows.values()
        if row["condition"] == PLAIN and row["type"] == "all" != row["label"] and row["n"]
    ]
    text = {
        "refusal": f"the model said that it did not know for {plain['knowledge_refusal']:,} of "
        + counted(plain["n"], "question")
        + (f" ({', '.join(labels)})" if 1 < len(labels) <= 4 else ""),
        "score": f"the score {own} had a mean of {value} over {replies}",
        "pattern": f"{value} of {replies} matched {own}",
        "judge": f"the judge answered {own} with yes for {value} of {replies}",
    }[behaviour.kind]
    if plain["degenerate_rate"] > _OFTEN_BROKEN:
        text += f". Of its replies, {percent(plain['degenerate_rate'])} were empty or gibberish"
    return f"With no steering, {text}."


def _change(row: Row, config: RunConfig, n_tried: int) -> str:
    """The largest of several changes is picked, so it must pass Bonferroni's stricter test."""
    name, change, level = row["name"], row["vs_plain"], _SIGNIFICANT / n_tried
    behaviour = config.behaviour
    text = (
        f"The best fluent setting for {'raising' if change > 0 else 'lowering'} it is "
        f"“{isolated(name)}”, which {describe(name, config.conditions)}. There the "
        f"{'share' if behaviour.is_share else 'mean'} {'rose' if change > 0 else 'fell'} to "
        + shown(form_of(behaviour), row[behaviour.column])
    )
    if row["vs_plain_p"] >= level:
        text += ": with this many questions, that could be chance"
    elif row["vs_control"] is None:
        text += ": more than chance"
    elif row["vs_control_p"] < level and row["vs_control"] * change > 0:
        text += ": more than chance, and more than random steering of the same size does"
    else:
        text += (
            ": more than chance, but not clearly more than random steering of the same size does"
        )
    graded = row["freed_correct"] + row["freed_wrong"]
    if change < 0 and graded and behaviour.kind == "refusal":
        text += f"; of the answers that this freed, {row['freed_correct']} of {graded} are right"
    return f"{text}."


def of_detect(rows: Mapping[str, Row]) -> list[str]:
    counts = rows["answers"]
    if not counts["correct"] + counts["wrong"]:
        opening = f"None of the {counts['n']:,} replies is known to be right or wrong"
        return [f"{opening}, so this run cannot tell how good the scores are.", *_fired(rows)]
    rest = counts["n"] - counts["correct"] - counts["wrong"]
    opening = (
        f"Of {counted(counts['n'], 'reply')}, {counts['correct']:,} were right and "
        f"{counts['wrong']:,} wrong"
        + (f"; the other {rest:,} declined or could not be graded." if rest else ".")
    )
    return [opening, *_ranking(rows)]


def _has_enough(row: Row) -> bool:
    return bool(min(row["distinct_right"], row["distinct_wrong"]) >= FEWEST)


def _ranking(rows: Mapping[str, Row]) -> Iterator[str]:
    ranked = [name for name, row in rows.items() if row.get("auroc") is not None]
    name = next((each for each in (*scores.MAIN, *scores.BASELINES) if each in ranked), None)
    if name is None or not _has_enough(rows[name]):
        yield (
            f"This run cannot tell how good the scores are. It takes {FEWEST} right and "
            f"{FEWEST} wrong answers with a score, to distinct questions or entities, and a few "
            "hundred give steady figures."
        )
        return
    row = rows[name]
    text = (
        f"Given one wrong and one right answer, the score “{name}” picks out the wrong one "
        f"{percent(row['auroc'])} of the time (probably {percent(row['auroc_low'])} to "
        f"{percent(row['auroc_high'])}), where a coin would manage 50%"
    )
    if row["auroc_low"] <= 0.5 <= row["auroc_high"]:
        text += ", and with this many answers the gap could be chance"
    rivals = [each for each in scores.BASELINES if each in ranked and name in scores.MAIN]
    if rival := max(rivals, key=lambda each: rows[each]["auroc"], default=None):
        low, high = row[f"vs_{rival}_low"], row[f"vs_{rival}_high"]
        certain = low is not None and (low > 0 or high < 0)
        text += (
            f". The best baseline that needs no calibration, “{rival}”, manages "
            f"{percent(rows[rival]['auroc'])}, and the difference between the two "
            f"{'is more than' if certain else 'could be'} chance"
        )
    yield f"{text}."
    if outcomes := [
        f"the guard on the {guard.on} removes {shown_share(row, 'wrong_removed')} wrong answers "
        f"and keeps {shown_share(row, 'right_kept')} right ones"
        for guard in GUARDS
        if (row := rows.get(guard.score, {})).get("wrong_removed") is not None and _has_enough(row)
    ]:
        yield f"With a threshold fitted on other answers, {'; '.join(outcomes)}."


def _fired(rows: Mapping[str, Row]) -> Iterator[str]:
    for guard in GUARDS:
        own = [r for name, r in rows.items() if name.startswith(f"{guard.rows}/") and r["fired_n"]]
        if total := sum(row["fired_n"] for row in own):
            fired = sum(row["fired"] * row["fired_n"] for row in own) / total
            stopped = f"would have stopped {percent(fired)} of them"
            yield f"As served, the guard on the {guard.on} {stopped}."


def of_load(row: Row, traffic: Workload) -> list[str]:
    if not row["n"]:
        return ["No request has been answered."]
    pace = (
        f"With {traffic.rate:g} requests arriving each second"
        if traffic.rate
        else f"With up to {counted(traffic.concurrency, 'request')} in flight"
    )
    found = [
        f"{pace}, the server answered {row['n']:,} of them at "
        f"{shown('{:amount}', row['requests_per_s'])} a second"
        + ("." if row["errors"] else ", with no error.")
    ]
    if row["ttft_p50_ms"] is not None:
        found.append(
            shown(
                "Half of the replies began within {:amount} ms, and 99% within {:amount} ms. A "
                "whole reply took up to {:amount} ms for half, and {:amount} ms for 99%.",
                *(row[f"{key}_p{p}_ms"] for key in ("ttft", "latency") for p in (50, 99)),
            )
        )
    if row["checked"]:
        found.append(
            f"Of {counted(row['checked'], 'request')} sent again with the server idle, "
            f"{row['checked'] - row['differed']} got the same text as under load."
        )
    return found
