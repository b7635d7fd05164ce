"""The stages' inputs. Each is made when it is first needed, and only once."""

import logging
import shutil
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from knowsteer.artifacts.sae import Sae
from knowsteer.artifacts.sae_loading import load_sae
from knowsteer.calibrate.collect import activations
from knowsteer.calibrate.collect.activations import Activations, CaseActivations, EntityPrompt
from knowsteer.calibrate.collect.corpus import training_passages
from knowsteer.calibrate.collect.labels import label
from knowsteer.calibrate.collect.model import LanguageModel
from knowsteer.calibrate.collect.reference import on_chats, on_extra_documents
from knowsteer.calibrate.collect.replies import claim_layers, take_exam
from knowsteer.calibrate.collect.server import Server
from knowsteer.calibrate.config import CalibrationConfig
from knowsteer.calibrate.data import exam_files, files, prompts, sources, traffic
from knowsteer.calibrate.data.labelled import Labelled
from knowsteer.calibrate.fit import probes
from knowsteer.calibrate.fit.judging import Exam
from knowsteer.calibrate.fit.sae_training import train_sae
from knowsteer_common.entities import Entity
from knowsteer_common.errors import KnowsteerError
from knowsteer_common.questions import Question
from knowsteer_common.splits import split_by_turn

log = logging.getLogger(__name__)
_TRANSFER_SHARE = 8  # Each other domain gets an eighth as many documents as the main text.
_BY_HAND = {
    "entities": '--entities FILE...: famous and obscure entities, as JSON Lines such as {"type": '
    '"movie", "name": "Jaws", "attributes": {"director": ["Steven Spielberg"], "release_year": '
    '["1975"]}}, or a table with the columns type, name and one for each attribute.',
    "text": "--text FILE...: some hundreds of paragraphs of general prose, as plain text.",
}


def _open(name: str, config: CalibrationConfig, **more: Any) -> LanguageModel:
    more |= {"batch_size": config.batch_size, "reasoning_tokens": config.max_reasoning_tokens}
    return LanguageModel(name, config.out / "cache", config.dtype, **more)


def _main_model(config: CalibrationConfig) -> LanguageModel:
    if config.url is None:
        assert config.model
        if config.tokenizer:
            raise KnowsteerError("--tokenizer goes with --url.")
        return _open(config.model, config, variables=config.chat_template_kwargs)
    server = Server(config.url, config.api_key, config.batch_size)
    served = server.served
    if config.model not in (None, served.model):
        raise KnowsteerError(f"{server.url} serves {served.model}. With --url, give no MODEL.")
    if config.dtype not in ("auto", served.dtype) and not (config.reference or config.base):
        raise KnowsteerError(f"{server.url} runs in {served.dtype}. Give --dtype to the server.")
    log.info("Calibrating %s in %s, through %s", served.model, served.dtype, server.url)
    tokenizer = config.tokenizer or served.model
    return _open(tokenizer, config, variables=config.chat_template_kwargs, server=server)


class Datasets:
    def __init__(self, config: CalibrationConfig) -> None:
        """Reads the given files and checks the models, so that a mistake shows before any work."""
        self._config, self._effort = config, config.effort
        self._downloads = sources.Downloads(config.out / "data", config.contact)
        self.provenance: dict[str, Any] = {}  # Of what has been made so far.
        self._columns = dict(config.columns)
        self._text_column = self._columns.pop("text", "text")
        files.read_entities(config.entities, self._effort.entities)
        files.read_questions(config.questions, self._effort.questions, self._columns)
        list(exam_files.from_files(config, (), config.passages, self._columns))
        for paths in (config.text, config.transfer):
            files.read_documents(paths, self._effort.documents, self._text_column)

        self.model = model = _main_model(config)
        self._reference = model.reference(config.reference) if config.reference else None
        # The model on which latents are found.
        self.base = _open(config.base, config) if config.base else model
        if self.base.shape != model.shape:
            raise KnowsteerError(
                f"{self.base.name} is a {self.base.shape}, so it is not the base model of "
                f"{model.name}, a {model.shape}."
            )
        self.layers = activations.candidate_layers(model.shape.n_layers)
        self.load_sae = cache(load_sae)
        self.given_saes = self._loaded(config.saes)

    def download(self, stages: Collection[str]) -> None:
        """Fetch what these stages need and no flag gave, so that a failure shows at the start."""
        fetches: dict[str, Any] = {"entities": self._entities}
        if set(stages) - {"label", "dose", "keen", "names", "guard", "claims"}:
            fetches["text"] = self._texts
        fetches = {flag: each for flag, each in fetches.items() if not getattr(self._config, flag)}
        for flag, fetch in list(fetches.items()):
            try:
                fetch(1)
            except KnowsteerError as error:
                needed = "".join(f"\n  {_BY_HAND[each]}" for each in fetches)
                raise KnowsteerError(f"{error}\nWith no downloads, it needs:{needed}") from None
            del fetches[flag]
        if set(stages) & {"names", "uncertainty", "guard", "claims"}:
            _ = self._question_files
        if set(stages) & {"guard", "claims"}:
            _ = self._passage_files

    @cached_property
    def _question_files(self) -> Sequence[Path]:
        return self._or_fetched(self._config.questions, self._downloads.popqa)

    @cached_property
    def _passage_files(self) -> Sequence[Path]:
        return self._or_fetched(self._config.passages, self._downloads.squad)

    def _or_fetched(self, given: Sequence[Path], fetch: Callable[[], list[Path]]) -> Sequence[Path]:
        """A published set stands in when no entities were given. A profile can do without it."""
        if given or self._config.entities:
            return given
        try:
            return fetch()
        except KnowsteerError as error:
            log.warning("%s This run goes on without it.", error)
            return []

    def _noted(self, key: str, paths: Sequence[Path]) -> Sequence[Path]:
        self.provenance[key] = [f"{path.parent.name}/{path.name}" for path in paths]
        return paths

    def _entities(self, limit: int) -> list[Entity]:
        paths = self._config.entities or self._downloads.wikidata()
        return files.read_entities(self._noted("entity_files", paths), limit)

    def _texts(self, limit: int) -> list[str]:
        wanted = self._effort.documents + max(
            self._effort.extra_documents, self._effort.sae_tokens // 300
        )
        paths = self._noted("text_files", self._config.text or self._downloads.wikipedia(wanted))
        return files.read_documents(
            paths, limit, self._text_column if self._config.text else "text"
        )

    @cached_property
    def labelled(self) -> list[Labelled]:
        labelled = label(self.model, self._entities(self._effort.entities))
        counts = Counter(
            f"{e.entity.type} {'known' if e.known else 'unknown'}"
            for e in labelled
            if e.known is not None
        )
        self.provenance["entities_asked"] = len(labelled)
        self.provenance["entities_labelled"] = dict(sorted(counts.items()))
        log.info("Labelled %s", self.provenance["entities_labelled"])
        return labelled

    @cached_property
    def decided(self) -> list[Labelled]:
        """The entities that are clearly known or clearly unknown."""
        return [each for each in self.labelled if each.known is not None]

    @cached_property
    def decided_by_base(self) -> list[Labelled]:
        """The same by the base model's answers. An entity keeps its split."""
        if self.base is self.model:
            return self.decided
        splits = {each.entity.name: each.split for each in self.labelled}
        self.model.unload()
        labelled = label(self.base, [each.entity for each in self.labelled])
        return [replace(e, split=splits[e.entity.name]) for e in labelled if e.known is not None]

    @cached_property
    def asked(self) -> list[EntityPrompt]:
        return activations.entity_prompts(self.model, self.decided)

    @cached_property
    def questions(self) -> list[Activations]:
        return activations.on_questions(self.model, self.asked)

    @cached_property
    def answers(self) -> list[Activations]:
        return activations.on_answers(self.model, self.asked[: self._effort.documents])

    @cached_property
    def texts(self) -> list[str]:
        texts = self._texts(self._effort.documents)
        self.provenance["documents"] = len(texts)
        return texts

    @cached_property
    def documents(self) -> list[Activations]:
        return activations.on_documents(self.model, self.texts)

    @cached_property
    def with_reference(self) -> dict[str, list[Activations]]:
        """The answers, the text and each other domain, with the reference's predictions.

        The two models are never in memory together.
        """
        reference = self._reference
        assert reference
        effort, dealt = self._effort, set(self.texts)
        extra = [
            t for t in self._texts(effort.documents + effort.extra_documents) if t not in dealt
        ]
        self.provenance["extra_documents"] = len(extra)
        n_chats = max(effort.documents // 2, 1)
        read = {
            "answers": on_chats(self.model, self._entities(effort.entities), n_chats),
            "text": self.documents + on_extra_documents(self.model, extra),
        }
        count = max(effort.documents // _TRANSFER_SHARE, 1)
        if effort.thorough:
            if code := sources.python_code(count):
                read["python_code"] = activations.on_documents(self.model, code)
            for path in self._config.transfer:
                texts = files.read_documents([path], count, self._text_column)
                name = str(path) if path.stem in read else path.stem
                read[name] = activations.on_documents(self.model, texts)
        self.model.unload()
        for name, own in read.items():
            read[name] = activations.with_reference(reference, f"The reference on {name}", own)
        reference.unload()
        self.provenance["reference"] = {"model": reference.name, "revision": reference.revision}
        return read

    @cached_property
    def quiz_items(self) -> list[prompts.QuizItem]:
        """With the question files too."""
        paths, columns = self._question_files, self._columns if self._config.questions else None
        own = files.read_questions(
            self._noted("question_files", paths), self._effort.questions, columns
        )
        return prompts.entity_items(self.labelled) + prompts.file_items(own, self.labelled)

    @cached_property
    def traffic(self) -> list[CaseActivations]:
        return activations.on_traffic(self.model, traffic.cases(self.quiz_items))

    @cached_property
    def exam(self) -> Exam:
        config, size = self._config, self._effort.exam
        questions = self._noted("question_files", self._question_files)
        passages = self._noted("passage_files", self._passage_files)
        self._noted("other_exam_files", [*config.requests, *config.open_prompts, *config.unseen])
        tasks = [
            *exam_files.made_up(self._entities(size), size),
            *exam_files.from_files(config, questions, passages, self._columns),
        ]
        return Exam(take_exam(self.model, tasks), claim_layers(self.model.shape.n_layers))

    @property
    def has_saes(self) -> bool:
        published = sources.published_saes(self.base.name, self.layers)
        return bool(self.given_saes or published or self._effort.sae_tokens)

    @cached_property
    def saes(self) -> dict[str, Sae]:
        """By source: those given, else published ones, else one that is trained now."""
        published = sources.published_saes(self.base.name, self.layers)
        return self.given_saes or self._loaded(published or [str(self._train_sae())])

    def _loaded(self, given: Sequence[str]) -> dict[str, Sae]:
        """Paths are made absolute, as a profile may name one and is opened from any folder."""
        saes = {}
        for source in given:
            if Path(source.partition("@")[0]).expanduser().exists():
                source = str(Path(source).expanduser().absolute())
            saes[source] = self.load_sae(source, self.model.shape)
        return saes

    def _unquizzed(self, limit: int, held_names: set[str]) -> list[Question]:
        """Rows of the question files that no stage is judged on."""
        read = partial(files.read_questions, self._config.questions, columns=self._columns)
        quizzed = {each.question for each in read(self._effort.questions)}
        return [
            each
            for each in read(limit)
            if each.question not in quizzed and (each.entity or "").casefold() not in held_names
        ]

    def _train_sae(self) -> Path:
        """At the middle layer where a probe does best, on nothing from the other two splits."""
        n_tokens, layers = (
            self._effort.sae_tokens,
            activations.middle_layers(self.model.shape.n_layers),
        )
        names = probes.name_examples(self.questions)
        (layer,) = probes.choose("known against unknown", names, layers).layers

        held_names = {e.entity.name.casefold() for e in self.labelled if e.split != "train"}
        held_texts = {text for i, text in enumerate(self.texts) if split_by_turn(i) != "train"}
        entities = self._entities(max(n_tokens // 25, self._effort.entities))
        documents = self._texts(max(n_tokens // 100, len(held_texts) * 2))
        passages = training_passages(
            self.base,
            [entity for entity in entities if entity.name.casefold() not in held_names],
            [text for text in documents if text not in held_texts],
            self._unquizzed(n_tokens // 25, held_names),
            n_tokens,
        )
        found = sum(len(passage.positions) for passage in passages)
        if found < 0.9 * n_tokens:
            log.warning("The files give %d of the %d tokens wanted for the SAE.", found, n_tokens)
        self.provenance["trained_sae"] = {"layer": layer, "tokens": found}
        trained = train_sae(self.base, passages, layer)
        return Path(shutil.copytree(trained, self._config.out / "sae", dirs_exist_ok=True))
