"""`knowsteer batch`: a file of prompts in, and tables out."""

import re
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator

from knowsteer_client.evaluation import conditions, scores, sheets
from knowsteer_client.evaluation.conditions import PLAIN
from knowsteer_client.evaluation.prompts import Prompt
from knowsteer_client.evaluation.store import QUESTIONS, Condition, Result, Run
from knowsteer_client.evaluation.summary import Summary, counted
from knowsteer_client.replies import Json
from knowsteer_common.charts import Table
from knowsteer_common.errors import KnowsteerError, listing

_NUMBER = re.compile(r"[+-][\d.]+(?:[eE][+-]?\d+)?")
_OWN = ("row", "prompt", "reply", "finish_reason", "tokens", "broken", "steered")
_LATER = ("reasoning", "guard_fired", "error")


def conditions_of(args: Namespace, profile: Json | None) -> dict[str, Condition]:
    """Names are checked now, or every prompt would fail on them."""
    if not profile:
        raise KnowsteerError("A batch needs a knowsteer server, since it scores every token.")
    fields: Json = {"scores": args.scores or True, "logprobs": True}
    fields |= {name: True for name in ("prompt_scores", "claims") if getattr(args, name)}
    fields |= conditions.fields_of(args.steering, "--steering") if args.steering else {}
    if steering := [*args.steer, *(fields.pop("steering", None) or ())]:
        fields["steering"] = steering
    conditions.check(fields, "The request")
    if isinstance(fields["scores"], list):
        conditions.check_scores(fields["scores"], profile, "--scores")
    if unknown := {item.get("direction") for item in steering} - {None, *profile["directions"]}:
        valid = listing(profile["directions"])
        raise KnowsteerError(f"No direction is named {listing(unknown)}. Directions: {valid}.")
    if fields.get("claims") and not scores.has_claims(profile):
        raise KnowsteerError("--claims needs a profile with claims. Run `knowsteer calibrate`.")
    return {PLAIN: Condition(variants=[fields])}


def summarise(run: Run) -> Summary:
    counts = Counter[str]()
    for result in run.results():
        counts.update(replies=1, tokens=len(result.token_scores))
        counts.update(broken=result.verdict == "degenerate", cut=result.finish_reason == "length")
    columns = ["replies", "tokens", "broken"]
    table = Table(title="", columns=columns, rows=[[str(counts[name]) for name in columns]])
    cut = f"--max-tokens {run.config.max_tokens} cut off {counted(counts['cut'], 'reply')}."
    return Summary([], [table], findings=[cut] if counts["cut"] else [])


def write(run: Run) -> str:
    """Every table follows the order of the prompts. Returns a line that says where they are."""
    scored = {name: None for result in run.replies() for name in result.scores}
    own = {*_OWN, *_LATER, *scored}

    def replies() -> Iterator[Json]:
        errors, results = {each.index: each.cause for each in run.failures()}, run.in_order()
        result = next(results, None)
        with (run.folder / QUESTIONS).open("rb") as lines:
            for row, prompt in enumerate(map(Prompt.model_validate_json, lines)):
                found: Json = {"error": sheets.inert(errors.get(row, "It has not been sent."))}
                if result and result.index == row:
                    found, result = _of_reply(result), next(results, None)
                yield (
                    {"row": row, "prompt": sheets.as_text(prompt.question)}
                    | found
                    | {
                        f"input_{name}" if name in own else name: _as_given(cell)
                        for name, cell in prompt.cells.items()
                    }
                )

    tables = {"tokens": (sheets.token_rows, ["part", "index", "token", "offset"])}
    if run.config.conditions[PLAIN].variants[0].get("claims"):
        tables["claims"] = _claim_rows, ["index", "text", "start", "end", "risk"]
        tables["sentences"] = _sentence_rows, ["index", "text", "start", "end", "risk", "basis"]
    sheets.write(run.folder / "replies.csv", replies, [*_OWN, *scored])
    for name, (rows_of, first) in tables.items():
        sheets.write(
            run.folder / f"{name}.csv",
            lambda: ({"row": r.index} | row for r in run.in_order() for row in rows_of(r)),  # noqa: B023
            ["row", *first],
        )
    return f"{run.folder} holds {', '.join(f'{name}.csv' for name in ('replies', *tables))}."


def _as_given(cell: object) -> object:
    """A negative number in the user's own column must stay a number."""
    return cell if isinstance(cell, str) and _NUMBER.fullmatch(cell) else sheets.inert(cell)


def _of_reply(result: Result) -> Json:
    found = {
        "reply": sheets.as_text(result.reply),
        "finish_reason": result.finish_reason,
        "tokens": result.tokens,
        "broken": result.verdict == "degenerate",
        "steered": any(item.get("applied", True) for item in result.steering),
        **result.scores,
    }
    found |= {"reasoning": sheets.as_text(result.reasoning)} if result.reasoning else {}
    return found | ({"guard_fired": result.guard.triggered} if result.guard else {})


def _claim_rows(result: Result) -> Iterator[Json]:
    for claim in result.claims:
        yield claim.model_dump(exclude_unset=True) | {"text": sheets.as_text(claim.text)}


def _sentence_rows(result: Result) -> Iterator[Json]:
    for index, sentence in enumerate(result.sentences):
        text = sheets.as_text(result.reply[sentence.start : sentence.end])
        best = sheets.as_text(sentence.sources[0].text) if sentence.sources else None
        yield {"index": index, "text": text, "source": best} | sentence.model_dump(
            exclude_none=True
        )
