"""`knowsteer eval load`: throughput, latency and errors under a mix of requests."""

import random
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, repeat

import numpy as np

from knowsteer_client.client import AsyncClient
from knowsteer_client.evaluation import findings
from knowsteer_client.evaluation.conditions import PLAIN
from knowsteer_client.evaluation.questions import Snapshot
from knowsteer_client.evaluation.sending import Job, Sender
from knowsteer_client.evaluation.store import Condition, Result, Run, Timing, Workload
from knowsteer_client.evaluation.summary import Metrics, Summary, shown
from knowsteer_client.replies import Json
from knowsteer_common.charts import Drawn, Plot, Series, Table
from knowsteer_common.errors import KnowsteerError, listing

KINDS = (PLAIN, "steered", "scored")
_SOLO, _ALL, _PERCENTILES = "solo ", "all", (50, 95, 99)
_TIMES = {"ttft": "first token", "tpot": "per token", "latency": "whole reply"}


def conditions(
    profile: Json | None, mix: Mapping[str, float], steered: Json | None
) -> dict[str, Condition]:
    if unknown := mix.keys() - set(KINDS):
        raise KnowsteerError(f"--mix has {listing(unknown)}. Valid kinds: {listing(KINDS)}.")
    if steered is None:
        dosed = profile and "dose" in profile["directions"].get("unknown", {})
        item = {"direction": "unknown"} if dosed else {"random": 0, "alpha": 1, "layers": [0]}
        steered = {"steering": [item]}
    fields: dict[str, Json] = {PLAIN: {}, "steered": steered, "scored": {"scores": True}}
    return {
        prefix + kind: Condition(variants=[fields[kind]]) for prefix in ("", _SOLO) for kind in mix
    }


def _checked(traffic: Workload) -> set[int]:
    count = min(traffic.check, traffic.requests)
    return set(random.Random(traffic.seed).sample(range(traffic.requests), count))


def _jobs(traffic: Workload, questions: Snapshot) -> Iterator[Job]:
    """The same at every start. The questions repeat as often as needed."""
    rng, kinds, weights = random.Random(traffic.seed), [*traffic.mix], [*traffic.mix.values()]
    endless = chain.from_iterable(repeat(questions))
    for index, question in zip(range(traffic.requests), endless, strict=False):
        yield Job(rng.choices(kinds, weights)[0], index, question)


async def drive(sender: Sender, questions: Snapshot) -> None:
    """First the load. Then a sample of its requests again, one at a time."""
    traffic = sender.run.config.traffic
    assert traffic
    rng, checked, solo = random.Random(traffic.seed + 1), _checked(traffic), []

    def jobs() -> Iterator[Job]:
        for job in _jobs(traffic, questions):
            if job.index in checked:
                solo.append(Job(_SOLO + job.condition, job.index, job.question))
            yield job

    gaps = (lambda: rng.expovariate(rate)) if (rate := traffic.rate) else None
    await sender.send(jobs(), traffic.requests, partial(_stream, sender), gaps=gaps)
    await sender.send(solo, len(solo), partial(_stream, sender), concurrency=1)


async def _stream(sender: Sender, client: AsyncClient, job: Job) -> None:
    messages, fields = job.request(sender.run.config)

    async def attempt(sent: Json) -> Result:
        text, first, tokens, finish, fingerprint = "", None, None, None, None
        async for chunk in client.stream(messages, extra=sent):
            if first is None and (chunk.text or chunk.reasoning or chunk.finish_reason):
                first = sender.clock()
            text += chunk.reasoning + chunk.text
            tokens = chunk.completion_tokens or tokens
            finish = chunk.finish_reason or finish
            fingerprint = chunk.system_fingerprint or fingerprint
        timing = Timing(
            began=sender.began, scheduled=job.scheduled, first_token=first, finished=sender.clock()
        )
        return sender.result(
            job, fingerprint, reply=text, tokens=tokens, finish_reason=finish, timing=timing
        )

    sender.run.add(await sender.request(job, attempt, fields))


@dataclass
class _Tally:
    counts: Counter[str] = field(default_factory=Counter)
    times: dict[str, "array[float]"] = field(
        default_factory=lambda: {k: array("f") for k in _TIMES}
    )

    def add(self, result: Result, timing: Timing) -> None:
        """Times count from the scheduled send, so waiting to be sent is not hidden."""
        self.counts.update(n=1, retries=result.retries, tokens=result.tokens or 0)
        self.times["latency"].append(1000 * (timing.finished - timing.scheduled))
        if timing.first_token is not None:
            self.times["ttft"].append(1000 * (timing.first_token - timing.scheduled))
            if result.tokens and result.tokens > 1:
                decoding = timing.finished - timing.first_token
                self.times["tpot"].append(1000 * decoding / (result.tokens - 1))

    def row(self, name: str, seconds: float) -> Metrics:
        counts, sent = self.counts, self.counts["n"] + self.counts["errors"]
        row: Metrics = {
            key: counts[key] for key in ("n", "errors", "retries", "checked", "differed")
        }
        row["error_rate"] = counts["errors"] / sent if sent else None
        row["requests_per_s"] = counts["n"] / seconds if seconds else None
        row["tokens_per_s"] = counts["tokens"] / seconds if seconds and counts["tokens"] else None
        for key, values in self.times.items():
            for p in _PERCENTILES:
                row[f"{key}_p{p}_ms"] = float(np.percentile(values, p)) if values else None
        return {"name": name, **row}


def summarise(run: Run) -> Summary:
    traffic = run.config.traffic
    assert traffic
    tallies, checked = {name: _Tally() for name in [_ALL, *traffic.mix]}, _checked(traffic)
    solo, replies = _Tally(), defaultdict(list)
    spans: dict[float, tuple[float, float]] = {}  # By start, so a pause between two is left out.

    def of(condition: str) -> list[_Tally]:
        return [tallies[_ALL], tallies[condition]] if condition in tallies else [solo]

    for result in run.results():
        timing = result.timing
        assert timing
        if result.index in checked:
            replies[result.condition.removeprefix(_SOLO), result.index].append(result.reply)
        if result.condition in tallies:
            start, end = spans.get(timing.began, (timing.scheduled, timing.finished))
            spans[timing.began] = min(start, timing.scheduled), max(end, timing.finished)
        for tally in of(result.condition):
            tally.add(result, timing)
    for failure in run.failures():
        for tally in of(failure.condition):
            tally.counts["errors"] += 1
    for (kind, _), texts in replies.items():
        for tally in of(kind) if len(texts) == 2 else ():
            tally.counts.update(checked=1, differed=int(texts[0] != texts[1]))

    seconds = sum(end - start for start, end in spans.values())
    rows = [tally.row(name, seconds) for name, tally in tallies.items()]
    rows += [solo.row(_SOLO.strip(), 0)] if checked else []
    return Summary(
        rows, [_table(rows)], _charts(tallies), findings=findings.of_load(rows[0], traffic)
    )


def _table(rows: list[Metrics]) -> Table:
    columns = ["kind", "done", "errors", "retries", "requests/s", "tokens/s"]
    columns += [*_TIMES.values(), "same as solo"]
    cells = [
        [
            *(str(row[key]) for key in ("name", "n", "errors", "retries")),
            *(shown("{:amount}", row[key]) for key in ("requests_per_s", "tokens_per_s")),
            *(
                " / ".join(shown("{:amount}", row[f"{key}_p{p}_ms"]) for p in _PERCENTILES)
                for key in _TIMES
            ),
            f"{int(row['checked'] or 0) - int(row['differed'] or 0)}/{row['checked']}"
            if row["checked"]
            else "-",
        ]
        for row in rows
    ]
    return Table(title="Load. Times are p50 / p95 / p99, in ms", columns=columns, rows=cells)


def _charts(tallies: Mapping[str, _Tally]) -> list[Drawn]:
    x = [*range(1, 100)]
    return [
        Plot(
            title=f"Time: {title}",
            x_label="percent of replies that took no longer",
            y_label="ms",
            series=series,
        )
        for key, title in _TIMES.items()
        if (
            series := [
                Series(name=name, x=[*x], y=np.percentile(values, x).tolist(), style="curve")
                for name, tally in tallies.items()
                if name != _ALL and (values := tally.times[key])
            ]
        )
    ]
