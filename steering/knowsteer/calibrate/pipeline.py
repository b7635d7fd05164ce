"""`knowsteer calibrate`: the stages in order, and the profile that they add up to."""

import logging
from collections import Counter
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from knowsteer.calibrate import epistemic, observe
from knowsteer.calibrate.data import read_documents, read_entities
from knowsteer.calibrate.directions import candidates
from knowsteer.calibrate.dose import dose
from knowsteer.calibrate.label import label
from knowsteer.calibrate.recognition import fit_recognition
from knowsteer.calibrate.subject import Subject
from knowsteer.profile import Manifest, Profile

log = logging.getLogger(__name__)


def calibrate(
    model: str,
    out: Path,
    *,
    entity_files: Sequence[Path],
    text_files: Sequence[Path],
    reference: str | None,
    max_entities: int,
    max_documents: int,
) -> Profile:
    """Write a profile to `out`. Every model pass is kept in `out/cache`, so a rerun resumes."""
    entities = read_entities(entity_files, max_entities)
    documents = read_documents(text_files, max_documents)
    subject = Subject(model, out / "cache")
    larger = Subject(reference, out / "cache") if reference else None
    if larger:
        epistemic.check_reference(subject, larger)
    layers = observe.candidate_layers(subject.shape.n_layers)

    labelled = label(subject, entities)
    counts = Counter(f"{e.entity.type} {'known' if e.known else 'unknown'}" for e in labelled)
    log.info("Labelled %s", dict(sorted(counts.items())))
    asked = observe.ask(subject, labelled, rounds=1)
    questions = observe.on_questions(subject, asked)
    train = [question for question in questions if question.split == "train"]
    parts = [dose(subject, labelled, candidates(subject, train))]

    prose = observe.on_answers(subject, asked[: 2 * len(documents)])
    prose += observe.on_documents(subject, documents)
    subject.unload()
    parts.append(fit_recognition(questions + prose, layers))
    if larger:
        large = epistemic.reference_entropies(larger, prose)
        larger.unload()
        parts.append(epistemic.fit_epistemic(prose, large, layers))

    def merged(field: str) -> dict[str, Any]:
        return {key: value for part in parts for key, value in getattr(part, field).items()}

    manifest = Manifest(
        model=str(Path(model).absolute()) if Path(model).is_dir() else model,
        revision=subject.revision,
        shape=subject.shape,
        directions=merged("directions"),
        readouts=merged("readouts"),
        presets=merged("presets"),
        figures=merged("figures"),
        provenance={
            "knowsteer": version("knowsteer"),
            "labels": "model-labelled: from the model's own answers, and the reference's entropy",
            "entity_files": [f"{path.parent.name}/{path.name}" for path in entity_files],
            "entities_asked": len(entities),
            "entities_labelled": dict(sorted(counts.items())),
            "text_files": [f"{path.parent.name}/{path.name}" for path in text_files],
            "documents": len(documents),
            "reference": larger and {"model": larger.name, "revision": larger.revision},
        },
    )
    profile = Profile(manifest, merged("tensors"))
    profile.save(out)
    return profile
