"""What the stages of one calibration share. Each input is made when it is first needed."""

import logging
from collections import Counter
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from knowsteer.artifacts.catalog import Catalog, saes_of
from knowsteer.artifacts.profile import Manifest, Profile
from knowsteer.artifacts.sae import Sae
from knowsteer.artifacts.sae_loading import load_sae
from knowsteer.calibrate import activations, exam
from knowsteer.calibrate.activations import OnTask
from knowsteer.calibrate.config import CalibrationConfig
from knowsteer.calibrate.engine.remote import RemoteEngine
from knowsteer.calibrate.exam import Task
from knowsteer.calibrate.judging import Exam
from knowsteer.calibrate.labels import Labelled, label
from knowsteer.calibrate.model import LanguageModel
from knowsteer.calibrate.replies import MarkedReply, claim_layers, prompt_of, take_exam
from knowsteer.calibrate.sources import Data
from knowsteer_common.errors import KnowsteerError

log = logging.getLogger(__name__)


class Calibration:
    def __init__(self, name: str | None, config: CalibrationConfig) -> None:
        """Reads the given files and checks the models, so that a mistake shows before any work."""
        self.config, self.effort, self.data = config, config.effort, Data(config)
        self.provenance, given = self.data.provenance, self.data.check()
        self.model = model = _main_model(name, config)
        self.reference = model.reference(config.reference) if config.reference else None
        self.base = _open(config.base, config) if config.base else model  # It has the latents.
        if self.base.shape != model.shape:
            raise KnowsteerError(
                f"{self.base.name} is a {self.base.shape}, so it is not the base model of "
                f"{model.name}, a {model.shape}."
            )
        self.load_sae = cache(load_sae)
        self.saes: dict[str, Sae] = {}  # By source: those that were given, or have been searched.
        for source in config.sae:
            self.add_sae(source)
        for task in given:
            prompt_of(model, task)
        name = str(Path(model.name).absolute()) if Path(model.name).is_dir() else model.name
        self.profile = Profile(Manifest(model=name, revision=model.revision, shape=model.shape), {})

    def add_sae(self, source: str) -> None:
        """A path is made absolute, as a profile may name one and is opened from any folder."""
        if Path(source.partition("@")[0]).expanduser().exists():
            source = str(Path(source).expanduser().absolute())
        self.saes[source] = self.load_sae(source, self.model.shape)

    @property
    def catalog(self) -> Catalog:
        """Of the profile so far."""
        return Catalog(self.profile, saes_of(self.profile, self.load_sae))

    @cached_property
    def labelled(self) -> list[Labelled]:
        labelled = label(self.model, self.data.entities(self.effort.max_entities))
        decided = (each for each in labelled if each.known is not None)
        counts = Counter(f"{e.entity.type} {'known' if e.known else 'unknown'}" for e in decided)
        self.provenance["entities_asked"] = len(labelled)
        self.provenance["entities_labelled"] = dict(sorted(counts.items()))
        log.info("Labelled %s", self.provenance["entities_labelled"])
        return labelled

    @cached_property
    def questions(self) -> list[Task]:
        """The part of the exam that asks for every attribute of every labelled entity."""
        return [
            replace(exam.on_attribute(each.entity, attribute), known=each.known)
            for each in self.labelled
            for attribute in each.attributes
        ]

    @cached_property
    def read(self) -> list[OnTask]:
        return activations.on_prompts(self.model, self.questions)

    @property
    def decided(self) -> list[OnTask]:
        """Those whose entity is clearly known or clearly unknown."""
        return [each for each in self.read if each.task.known is not None]

    @cached_property
    def answers(self) -> list[MarkedReply]:
        return take_exam(self.model, self.questions)

    @cached_property
    def exam(self) -> Exam:
        size, labelled = self.effort.exam_size, {each.entity.name for each in self.labelled}
        tasks = [*self.questions, *exam.made_up(size), *self.data.tasks]
        for entity in self.data.entities(size):
            tasks += exam.on_entity(entity, labelled=entity.name in labelled)
        return Exam(take_exam(self.model, tasks), claim_layers(self.model.shape.n_layers))

    @cached_property
    def texts(self) -> list[str]:
        texts = self.data.texts(self.effort.max_documents)
        self.provenance["documents"] = len(texts)
        return texts


def _open(name: str, config: CalibrationConfig, **more: Any) -> LanguageModel:
    more |= {"batch_size": config.batch_size, "reasoning_tokens": config.max_reasoning_tokens}
    return LanguageModel(name, config.out / "cache", config.dtype, **more)


def _main_model(name: str | None, config: CalibrationConfig) -> LanguageModel:
    if config.url is None:
        assert name
        if config.tokenizer:
            raise KnowsteerError("--tokenizer goes with --url.")
        return _open(name, config, variables=config.chat_template_kwargs)
    server = RemoteEngine(config.url, config.api_key, config.batch_size)
    served = server.served
    if name not in (None, served.model):
        raise KnowsteerError(f"{server.url} serves {served.model}. With --url, give no MODEL.")
    if config.dtype not in ("auto", served.dtype) and not (config.reference or config.base):
        raise KnowsteerError(f"{server.url} runs in {served.dtype}. Give --dtype to the server.")
    log.info("Calibrating %s in %s, through %s", served.model, served.dtype, server.url)
    tokenizer = config.tokenizer or served.model
    return _open(tokenizer, config, variables=config.chat_template_kwargs, server=server)
