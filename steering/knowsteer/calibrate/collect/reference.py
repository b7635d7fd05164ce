"""The larger model's doubt, wherever the calibrated model's is read."""

from dataclasses import dataclass

from torch import Tensor

from knowsteer.calibrate.collect.activations import answered, opening
from knowsteer.calibrate.collect.engine import Passage, guesses, read
from knowsteer.calibrate.data import files as data
from knowsteer.calibrate.data import sources
from knowsteer.calibrate.datasets import Materials
from knowsteer.calibrate.splits import split_by_turn
from knowsteer_common.errors import KnowsteerError

_TRANSFER_SHARE = 8  # Each other domain gets an eighth as many documents as the main text.


@dataclass(frozen=True)
class Doubts:
    """Entropies [positions], one tensor for each passage of the materials' lists."""

    documents: list[Tensor]
    answers: list[Tensor]
    domains: dict[str, tuple[list[str], list[Tensor]]]  # With the domain's texts.
    guesses: list[tuple[Tensor, Tensor]]  # Top tokens and their chances, on train documents.


def consult(materials: Materials) -> Doubts:
    """The two models are never in memory together."""
    subject, reference = materials.subject, materials.reference
    if reference is None:
        raise KnowsteerError(
            "The epistemic stage needs --reference, a larger model with the same tokenizer."
        )
    replies = answered(subject, materials.asked[: materials.effort.documents])
    subject.unload()

    def entropies(title: str, passages: list[Passage]) -> list[Tensor]:
        return [each for _, each in read(reference, f"The reference on {title}", passages, [])]

    openings = {i: opening(subject, text) for i, text in enumerate(materials.texts)}
    openings = {index: passage for index, passage in openings.items() if passage.positions}
    train = [index for index in openings if split_by_turn(index) == "train"]
    others = [index for index in openings if split_by_turn(index) != "train"]
    guessed = guesses(reference, "The reference on train text", [openings[i] for i in train])
    by_index = dict(zip(train, (entropy for entropy, *_ in guessed), strict=True))
    by_index |= zip(others, entropies("other text", [openings[i] for i in others]), strict=True)
    domains = {}
    for name, texts in _domains(materials).items():
        passages = [passage for text in texts if (passage := opening(subject, text)).positions]
        domains[name] = texts, entropies(name, passages)
    answers = entropies("answers", replies)
    reference.unload()
    documents = [by_index[index] for index in openings]
    return Doubts(documents, answers, domains, [(tokens, p) for _, tokens, p in guessed])


def _domains(materials: Materials) -> dict[str, list[str]]:
    count = max(materials.effort.documents // _TRANSFER_SHARE, 1)
    domains = {"python_code": sources.python_code(count)} if materials.effort.thorough else {}
    for path in materials.settings.transfer_files:
        name = str(path) if path.stem in domains else path.stem
        domains[name] = data.read_documents([path], count)
    return {name: texts for name, texts in domains.items() if texts}
