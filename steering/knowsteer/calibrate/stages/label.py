"""The counts of known and unknown entities, and their test questions for the evaluator."""

import json
from collections import Counter

from knowsteer.calibrate.calibration import Calibration
from knowsteer.calibrate.labels import LABELS, LABELS_FILE
from knowsteer.calibrate.stages.stage import Stage, StageResult, labelling
from knowsteer_common.charts import Table


def fit(run: Calibration) -> StageResult:
    rows = [
        task.question.model_dump(exclude_defaults=True)
        | {"label": "known" if task.known else "unknown"}
        for task in run.questions
        if task.split == "test" and task.known is not None
    ]
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    counts = Counter((each.entity.type, each.known) for each in run.labelled)
    table = Table(
        title="Entities, labelled by the model's own answers",
        columns=["Type", "Known", "Unknown", "In between"],
        rows=[
            [kind, *(str(counts[kind, known]) for known in (True, False, None))]
            for kind in sorted({kind for kind, _ in counts})
        ],
    )
    files = {"questions.jsonl": lines.encode(), LABELS: LABELS_FILE.dump_json(run.labelled)}
    return StageResult(charts=[table], files={**files})


STAGE = Stage("label", "Labels", fit, labelling)
