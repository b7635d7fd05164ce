"""What each latent of a profile means: the words on which it fires most, and examples of them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from knowsteer.artifacts.profile import SaeRows
from knowsteer.artifacts.sae import Sae
from knowsteer.artifacts.sae_words import word_spans
from knowsteer.calibrate.activations import DOCUMENT_TOKENS, openings
from knowsteer.calibrate.calibration import Calibration
from knowsteer.calibrate.engine.batch import Snippet
from knowsteer.calibrate.model import LanguageModel
from knowsteer.calibrate.phrasing import mention
from knowsteer.calibrate.sources import BUNDLED, read_documents, read_entities
from knowsteer.calibrate.stages.latent_dose import fit_dose
from knowsteer.calibrate.stages.stage import Pass, Stage, StageResult
from knowsteer.models.text import pieces_of
from knowsteer_common.scenarios import ordinary
from knowsteer_common.splits import split_of

_PEAKS, _SHOWN, _NAMES = 16, 3, 150
_FAINT = 0.5  # A firing under this share of the latent's strongest says little of its meaning.
_BEFORE, _AFTER = re.compile(r"(?<!\S).{0,50}$", re.S), re.compile(r".{0,25}(?!\S)|", re.S)


class Firing(NamedTuple):
    activation: float
    text: str
    span: slice  # Of the word.

    @property
    def word(self) -> str:
        return self.text[self.span].strip() or repr(self.text[self.span])

    @property
    def example(self) -> str:
        before = _BEFORE.search(self.text[: self.span.start])
        after = _AFTER.match(self.text, self.span.stop)
        return f"{before[0] if before else ''}«{self.text[self.span]}»{after[0] if after else ''}"


def describe(run: Calibration, sae: Sae, rows: SaeRows) -> SaeRows:
    """A profile can be passed on, so the user's own text is read only under --quote-text."""
    texts = read_documents([BUNDLED / "text.txt"], 1000)
    texts += map(mention, read_entities([BUNDLED / "entities.jsonl"], _NAMES))
    texts += [text for _, text, split in ordinary() if split == "train"]
    if run.config.quote_text:
        texts += [text for text in run.texts if split_of(text) == "train"]
        own = run.data.entities(run.effort.max_entities)
        texts += [mention(each) for each in own if split_of(each.name) == "train"]
    found = strongest(run.model, sae, rows.latents, [*dict.fromkeys(texts)])
    described = {"labels": [*map(label, found)], "examples": [*map(examples, found)]}
    return rows.model_copy(update=described)


def strongest(
    model: LanguageModel, sae: Sae, latents: list[int], texts: Sequence[str]
) -> list[list[Firing]]:
    """For each latent, where it fires most, the strongest first."""
    encoded = [model.tokenizer.encode(text, verbose=False) for text in texts]
    snippets = [Snippet.read_from(tokens[:DOCUMENT_TOKENS], 1) for tokens in encoded]
    peaks, owners = torch.zeros(_PEAKS, len(latents)), torch.zeros(_PEAKS, len(latents)).long()
    places, special = list[tuple[str, slice]](), model.tokenizer.all_special_ids
    captures = model.capture("Finding examples", snippets, [sae.layer])
    for tokens, snippet, capture in zip(encoded, snippets, captures, strict=True):
        pieces = pieces_of(model.tokenizer, tokens[: 2 * DOCUMENT_TOKENS])
        pieces = ["" if t in special else piece for t, piece in zip(tokens, pieces, strict=False)]
        fired = sae.encode(capture.stream[:, 0], latents)
        own = len(places) + torch.arange(len(fired))[:, None].expand_as(fired)
        peaks, kept = torch.cat([peaks, fired]).topk(_PEAKS, 0)
        owners = torch.cat([owners, own]).gather(0, kept)
        text, spans = "".join(pieces), word_spans(pieces)
        places += [(text, spans[at]) for at in snippet.positions]
    return [
        [Firing(x, *places[at]) for x, at in zip(xs, ats, strict=True) if x > _FAINT * xs[0]]
        for xs, ats in zip(peaks.T.tolist(), owners.T.tolist(), strict=True)
    ]


def _by_word(firings: Sequence[Firing]) -> list[list[Firing]]:
    """Those of the few words that draw the most firing in all."""
    words = defaultdict[str, list[Firing]](list)
    for each in firings:
        words[each.word.casefold()].append(each)
    return sorted(words.values(), key=lambda own: -sum(each.activation for each in own))[:_SHOWN]


def label(firings: Sequence[Firing]) -> str:
    return " | ".join(own[0].word for own in _by_word(firings))


def examples(firings: Sequence[Firing]) -> list[str]:
    """One for each word of the label, then the strongest of the rest."""
    ranked = [*(own[0] for own in _by_word(firings)), *firings]
    return [*dict.fromkeys(each.example for each in ranked)][:_SHOWN]


def fit(run: Calibration) -> StageResult:
    """No latent changes, so all that stands on them stays. An SAE's dose is fitted again."""
    manifest, saes = run.profile.manifest, run.catalog.saes
    described = {name: describe(run, saes[name], rows) for name, rows in manifest.saes.items()}
    texts = openings(run.model, read_documents([BUNDLED / "text.txt"], 1000), "train")
    figures = dict(manifest.figures.get("latents", {}))
    for name, rows in (each for each in manifest.saes.items() if each[1].dose):
        alive = [
            x for x, label in zip(rows.latents, described[name].labels or (), strict=True) if label
        ]
        dose = fit_dose(run.model, saes[name], alive, texts)
        described[name] = described[name].model_copy(update={"dose": dose["alpha"]})
        figures[name] = figures.get(name, {}) | {"dose": dose}
    return StageResult(
        saes=described,
        figures={"latents": figures} if figures else {},
        directions=manifest.directions,
        readouts=manifest.readouts,
        thresholds=manifest.thresholds,
    )


def _lacks(run: Calibration) -> str | None:
    """In a whole run, `latents` describes what it finds."""
    if run.config.stages and run.profile.manifest.saes:
        return None
    return "The meanings stage needs a profile that has latents. Give one with --from."


PASS = Pass("the latents' examples", 400, 25)
STAGE = Stage("meanings", "What the latents mean", fit, lambda _: [PASS], lacks=_lacks)
