"""The counts of known and unknown entities, and their test questions for the evaluator."""

import json
from collections import Counter

from knowsteer.artifacts.profile import Profile
from knowsteer.calibrate.collect.labels import save_labels
from knowsteer.calibrate.collect.quiz import pose
from knowsteer.calibrate.datasets import Materials
from knowsteer.calibrate.parts import Part
from knowsteer_common.charts import Table


def export_labels(materials: Materials, _profile: Profile) -> Part:
    rows = [
        {
            "question": each.text,
            "entity": each.entity,
            "type": each.type,
            "relation": each.relation,
            "answers": each.answers,
            "label": "known" if each.about.known else "unknown",
        }
        for each in pose(materials.decided, [])
        if each.about and each.split == "test"
    ]
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    (materials.settings.out / "questions.jsonl").write_text(lines, "utf-8")

    save_labels(materials.labelled, materials.settings.out)

    counts = Counter((each.entity.type, each.known) for each in materials.labelled)
    table = Table(
        title="Entities, labelled by the model's own answers",
        columns=["Type", "Known", "Unknown", "In between"],
        rows=[
            [kind, *(str(counts[kind, known]) for known in (True, False, None))]
            for kind in sorted({kind for kind, _ in counts})
        ],
    )
    return Part(charts=[table])
