"""The replies of a detect run, as columns."""

import math
from array import array
from collections import defaultdict
from dataclasses import dataclass
from zlib import crc32

import numpy as np

from knowsteer_client.evaluation import scores, situations
from knowsteer_client.evaluation.store import Run
from knowsteer_common.grading import VERDICTS


@dataclass(frozen=True)
class Answers:
    """Each array has a row for each reply."""

    verdicts: np.ndarray  # Their places in VERDICTS.
    situations: np.ndarray
    units: np.ndarray  # Questions about one entity are not independent, so they stay together.
    kinds: np.ndarray  # The relation or type.
    made: np.ndarray  # By --situations.
    from_log: np.ndarray  # Whether the log gave the verdict.
    context_lengths: np.ndarray
    sampled_tokens: np.ndarray
    alarms: dict[str, np.ndarray]  # By score. Higher is more likely wrong, and NaN is unread.

    def of_class(self, verdict: str) -> np.ndarray:
        return np.asarray(self.verdicts == VERDICTS.index(verdict))

    @property
    def wrong(self) -> np.ndarray:
        return self.of_class("wrong")

    @property
    def graded(self) -> np.ndarray:
        return np.asarray(self.wrong | self.of_class("correct"))

    def only(self, rows: np.ndarray) -> "Answers":
        columns = {name: each[rows] for name, each in vars(self).items() if name != "alarms"}
        return Answers(**columns, alarms={name: each[rows] for name, each in self.alarms.items()})


def answers_of(run: Run) -> Answers:
    config, kinds = run.config, situations.of_run(run.config)
    columns: defaultdict[str, array[int]] = defaultdict(lambda: array("q"))
    values = {name: array("d") for name in scores.of_run(config)}
    for result in run.results():
        situation = situations.situation_of(result, logged=config.logged)
        columns["situations"].append(kinds.index(situation))
        columns["verdicts"].append(VERDICTS.index(result.verdict or "ungraded"))
        columns["units"].append(crc32(result.entity.encode()) if result.entity else result.digest())
        columns["kinds"].append(crc32((result.relation or result.type or "").encode()))
        columns["made"].append(result.made)
        columns["from_log"].append(result.verdict_from_log)
        columns["context_lengths"].append(len(result.context or ""))
        columns["sampled_tokens"].append(result.sampled_tokens or 0)
        for name, column in values.items():
            column.append(math.nan if (value := result.scores.get(name)) is None else value)
    return Answers(
        verdicts=np.array(columns["verdicts"]),
        situations=np.array(kinds, object)[np.array(columns["situations"], int)],
        units=np.array(columns["units"]),
        kinds=np.array(columns["kinds"]),
        made=np.array(columns["made"], bool),
        from_log=np.array(columns["from_log"], bool),
        context_lengths=np.array(columns["context_lengths"]),
        sampled_tokens=np.array(columns["sampled_tokens"]),
        alarms={name: scores.alarm(name, np.array(each)) for name, each in values.items()},
    )
