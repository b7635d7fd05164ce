"""Labels and examples of latents."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from knowsteer.artifacts.catalog import saes_of
from knowsteer.artifacts.profile import load_profile
from knowsteer.artifacts.sae_loading import load_sae
from knowsteer.artifacts.sae_words import word_spans
from knowsteer.calibrate.calibration import Calibration
from knowsteer.calibrate.config import CalibrationConfig
from knowsteer.calibrate.model import LanguageModel
from knowsteer.calibrate.stages import meanings
from knowsteer.calibrate.stages.meanings import Firing
from support import tiny
from support.reference import Reference


@pytest.mark.parametrize(
    ("pieces", "words"),
    [
        (["The", " harb", "ours", ",", " ok"], ["The", "harbours", "harbours", ",", "ok"]),
        (["don", "'t", " '", "J", "aws", "'"], ["don't", "don't", "'", "Jaws", "Jaws", "'"]),
        (["caf", "", "é", "\n", " 19", "87"], ["café", "café", "café", "\n", "1987", "1987"]),
        (["東京", "", "は", " हि", "न्दी"], ["東京", "は", "は", "हिन्दी", "हिन्दी"]),
    ],
)
def test_each_token_is_given_its_whole_word(pieces, words):
    assert ["".join(pieces)[span] for span in word_spans(pieces)] == words


@given(st.lists(st.text("ab 1,\n", max_size=3), max_size=8))
def test_a_word_holds_its_token_and_is_never_cut(pieces):
    text = "".join(pieces)
    for piece, span in zip(pieces, word_spans(pieces), strict=True):
        assert piece.strip(" ,\n") in text[span]
        for edge in (span.start, span.stop):
            assert not re.fullmatch(r"\w\w", text[max(edge - 1, 0) : edge + 1])


def test_a_label_has_the_words_that_draw_most_firing_and_an_example_of_each():
    text = "Ships sail. " + "far " * 20 + "ships, boats and a raft " + "away " * 20
    words = {"raft": 5, "Ships": 4, "boats": 3.5, "ships": 3, "sail": 3}
    firings = [Firing(x, text, slice(*re.search(word, text).span())) for word, x in words.items()]
    assert meanings.label(firings) == "Ships | raft | boats"
    assert meanings.examples(firings)[:2] == [
        "«Ships» sail. far far far far",
        "far " * 7 + "ships, boats and a «raft»" + " away" * 5,
    ]
    assert (meanings.label([]), meanings.examples([])) == ("", [])


def test_the_strongest_firing_is_the_one_that_sae_lens_finds(folder_of, tmp_path):
    model = LanguageModel(str(folder_of("llama")), tmp_path)
    sae, reference = (
        load_sae(folder_of("llama") / "jump", model.shape),
        Reference(tiny.model("llama"), None),
    )
    texts = ["Harbours shelter ships.", "Who directed the movie Jaws?", "It rained all week."]
    found, peaks = meanings.strongest(model, sae, [*range(sae.n_latents)], texts), []
    for text in texts:
        tokens = model.tokenizer.encode(text)
        values, rows = tiny.saes()["jump"].encode(reference.run(tokens).streams[1][1:]).max(0)
        pieces = [model.tokenizer.decode(tokens[row + 1]) for row in rows]
        peaks.append([*zip(values.tolist(), pieces, [text] * len(pieces), strict=True)])
    assert sum(map(bool, found)) > 10
    for firings, *own in zip(found, *peaks, strict=True):
        assert (firings[0].activation if firings else 0) == pytest.approx(max(own)[0], abs=1e-2)
        for first in firings[:1]:
            assert any(p.strip() in first.text[first.span] and t == first.text for _, p, t in own)


def test_relabelling_changes_nothing_else_and_quotes_only_bundled_text(folder_of, tmp_path):
    (text := tmp_path / "own.txt").write_text("Confidential. " * 50)
    run = Calibration(str(folder_of("llama")), CalibrationConfig(out=tmp_path, text=[text]))
    run.profile = before = load_profile(folder_of("llama") / "profile")
    after = meanings.fit(run).added_to(before)
    described = {"saes": {"__all__": {"labels", "examples"}}}
    assert after.manifest.model_dump(exclude=described) == before.manifest.model_dump(
        exclude=described
    )
    np.testing.assert_equal(after.tensors, before.tensors)
    rows = after.manifest.saes["profile:1"]
    assert len(rows.labels) == saes_of(after)["profile:1"].n_latents
    for label, examples in zip(rows.labels, rows.examples, strict=True):
        assert f"«{label.split(' | ')[0]}»" in examples[0] or label.startswith("'")
    assert "onfidential" not in str(rows)
