"""The counts of known and unknown entities, and their test questions for the evaluator."""

import json
from collections import Counter
from pathlib import Path

from knowsteer.calibrate.data.labelled import Labelled, save_labels
from knowsteer.calibrate.data.prompts import entity_items
from knowsteer.calibrate.stages.result import StageResult
from knowsteer_common.charts import Table


def export(labelled: list[Labelled], out: Path) -> StageResult:
    rows = [
        item.question.model_dump(exclude_defaults=True)
        | {"label": "known" if about.known else "unknown"}
        for about in labelled
        if about.split == "test" and about.known is not None
        for item in entity_items([about])
    ]
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    (out / "questions.jsonl").write_text(lines, "utf-8")
    save_labels(labelled, out)

    counts = Counter((each.entity.type, each.known) for each in labelled)
    table = Table(
        title="Entities, labelled by the model's own answers",
        columns=["Type", "Known", "Unknown", "In between"],
        rows=[
            [kind, *(str(counts[kind, known]) for known in (True, False, None))]
            for kind in sorted({kind for kind, _ in counts})
        ],
    )
    return StageResult(charts=[table])
