"""What the stages share. Each thing is made when a stage first asks for it."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from knowsteer.artifacts.sae_loading import load_sae
from knowsteer.calibrate.collect import activations as observe
from knowsteer.calibrate.collect import quiz
from knowsteer.calibrate.collect.activations import Asked, Observed
from knowsteer.calibrate.collect.labels import Labelled, label
from knowsteer.calibrate.collect.model import Subject
from knowsteer.calibrate.config import Settings
from knowsteer.calibrate.data import files as data
from knowsteer.calibrate.data import sources
from knowsteer.calibrate.data.traffic import Seen, cases, see
from knowsteer_common.errors import KnowsteerError

log = logging.getLogger(__name__)


class Materials:
    def __init__(self, settings: Settings) -> None:
        """Reads the given files and checks the models, so that a mistake shows before any work."""
        self.settings, self.effort = settings, settings.effort
        self.provenance: dict[str, Any] = {}
        self.sae_sources: list[str] = []  # Those that the latents stage has searched.
        data.read_entities(settings.entity_files, self.effort.entities)
        data.read_questions(settings.question_files, self.effort.questions)
        for files in (settings.text_files, settings.transfer_files):
            data.read_documents(files, self.effort.documents)

        cache = settings.out / "cache"
        self.subject = subject = Subject(settings.model, cache)
        self.reference = subject.reference(settings.reference) if settings.reference else None
        self.base = Subject(settings.base, cache) if settings.base else None
        if self.base and self.base.shape != subject.shape:
            raise KnowsteerError(
                f"{self.base.name} is a {self.base.shape}, so it is not the base model of "
                f"{subject.name}, a {subject.shape}."
            )
        for source in settings.saes:
            load_sae(source, subject.shape)
        self.layers = observe.candidate_layers(subject.shape.n_layers)

    def _note(self, key: str, files: Sequence[Path]) -> Sequence[Path]:
        self.provenance[key] = [f"{path.parent.name}/{path.name}" for path in files]
        return files

    @cached_property
    def entity_files(self) -> Sequence[Path]:
        given = self.settings.entity_files
        return self._note("entity_files", given or sources.wikidata(self.settings.out / "data"))

    @cached_property
    def text_files(self) -> Sequence[Path]:
        wanted = self.effort.documents + self.effort.sae_tokens // 300
        given = self.settings.text_files
        files = given or sources.wikipedia(self.settings.out / "data", wanted)
        return self._note("text_files", files)

    @cached_property
    def labelled(self) -> list[Labelled]:
        entities = data.read_entities(self.entity_files, self.effort.entities)
        labelled = label(self.subject, entities)
        counts = Counter(
            f"{e.entity.type} {'known' if e.known else 'unknown'}"
            for e in labelled
            if e.known is not None
        )
        self.provenance["entities_asked"] = len(entities)
        self.provenance["entities_labelled"] = dict(sorted(counts.items()))
        log.info("Labelled %s", self.provenance["entities_labelled"])
        return labelled

    @cached_property
    def decided(self) -> list[Labelled]:
        """The entities that are clearly known or clearly unknown."""
        return [each for each in self.labelled if each.known is not None]

    @cached_property
    def decided_by_base(self) -> list[Labelled]:
        """The same for the model that latents are found on. An entity keeps its split."""
        if self.base is None:
            return self.decided
        splits = {each.entity.name: each.split for each in self.labelled}
        self.subject.unload()
        labelled = label(self.base, [each.entity for each in self.labelled])
        return [replace(e, split=splits[e.entity.name]) for e in labelled if e.known is not None]

    @cached_property
    def asked(self) -> list[Asked]:
        return observe.ask(self.subject, self.decided, rounds=1)

    @cached_property
    def questions(self) -> list[Observed]:
        return observe.on_questions(self.subject, self.asked)

    @cached_property
    def answers(self) -> list[Observed]:
        return observe.on_answers(self.subject, self.asked[: self.effort.documents])

    @cached_property
    def texts(self) -> list[str]:
        texts = data.read_documents(self.text_files, self.effort.documents)
        self.provenance["documents"] = len(texts)
        return texts

    @cached_property
    def documents(self) -> list[Observed]:
        return observe.on_documents(self.subject, self.texts)

    @cached_property
    def entity_quiz(self) -> quiz.Quiz:
        return quiz.take(self.subject, quiz.pose(self.labelled, []))

    @cached_property
    def posed(self) -> list[quiz.Posed]:
        """With the question files too. PopQA stands in for them when no entities were given."""
        files = self.settings.question_files
        if not files and not self.settings.entity_files:
            files = sources.popqa(self.settings.out / "data")
        own = data.read_questions(self._note("question_files", files), self.effort.questions)
        return quiz.pose(self.labelled, own)

    @cached_property
    def whole_quiz(self) -> quiz.Quiz:
        return quiz.take(self.subject, self.posed)

    @cached_property
    def held_out_quiz(self) -> quiz.Quiz:
        return quiz.take(self.subject, [each for each in self.posed if each.split != "train"])

    @cached_property
    def traffic(self) -> list[Seen]:
        texts = data.read_documents(self.text_files, 4 * self.effort.documents)
        return see(self.subject, cases(self.posed, texts))
