"""Training an SAE a buffer at a time, and what calibration says of one."""

import numpy as np
import pytest
import torch

from knowsteer.artifacts.sae import Sae
from knowsteer.artifacts.sae_loading import load_sae
from knowsteer.calibrate.engine.batch import Snippet
from knowsteer.calibrate.engine.local import LocalEngine
from knowsteer.calibrate.model import LanguageModel
from knowsteer.calibrate.stages.latents import survey as sae_survey
from knowsteer.calibrate.stages.latents.corpus import training_snippets
from knowsteer.calibrate.stages.latents.training import Training, snapshots, train_sae
from knowsteer_common.entities import Entity
from knowsteer_common.questions import Question
from support import tiny
from support.reference import Reference

TOKENS = np.random.default_rng(0).integers(3, tiny.VOCABULARY, (15, 21)).tolist()
SNIPPETS = [Snippet.read_from(tokens, 1) for tokens in TOKENS]


@pytest.fixture(scope="module")
def model(folder_of, tmp_path_factory):
    return LanguageModel(str(folder_of("llama")), tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module")
def reference():
    return Reference(tiny.model("llama"), None)


def test_a_resumed_training_reads_only_the_buffers_that_are_left(folder_of, tmp_path, monkeypatch):
    capture, reads = LocalEngine.capture, []

    def train(name, dies_at=None):
        def counted(engine, snippets, layers):
            if len(reads) == dies_at:
                raise KeyboardInterrupt
            reads.append(snippets)
            return capture(engine, snippets, layers)

        reads.clear()
        monkeypatch.setattr(LocalEngine, "capture", counted)
        model = LanguageModel(str(folder_of("llama")), tmp_path / name)
        folder = train_sae(model, SNIPPETS, 1, Training(buffer=60, batch=20))
        return load_sae(folder, model.shape), snapshots(str(folder), model.shape)

    final, unbroken = train("unbroken")
    assert ([*unbroken], len(reads)) == ([60, 120, 240, 300], 5)
    assert torch.equal(final.encoder, unbroken[300].encoder)
    assert torch.equal(final.encoder, final.encoder.half().float())
    with pytest.raises(KeyboardInterrupt):
        train("killed", dies_at=3)
    _, resumed = train("killed")
    assert len(reads) == 3
    for n_tokens, sae in unbroken.items():
        assert torch.equal(resumed[n_tokens].encoder, sae.encoder)
    assert not [*tmp_path.glob("*/*/*.pt")]


def test_the_corpus_has_whole_documents_chats_and_names_and_no_sink(model):
    entities = [
        Entity(type="city", name=f"Town{i}", attributes={"a": ["Spain"], "b": ["1"]})
        for i in range(99)
    ]
    documents = ["The river ran past. " * 40 + "The very end."]
    questions = [Question(question=f"What is {i}?", answers=["A number"]) for i in range(300)]
    snippets = training_snippets(model, entities, documents, questions, 9000)
    assert 9000 <= sum(len(each.positions) for each in snippets) < 9128
    read = "\n".join(model.tokenizer.decode(p.tokens[p.positions[0] :]) for p in snippets)
    for part in ("very end.", "A number", "'Town", " Spain"):
        assert part in read
    assert "helpful assistant" not in read
    assert min(each.positions[0] for each in snippets) == 1


def test_examples_are_where_a_latent_fires_most(model, reference, folder_of):
    sae = load_sae(folder_of("llama") / "jump", model.shape)
    survey = sae_survey.Survey.of(model, sae, SNIPPETS)
    streams = torch.stack([reference.run(tokens).streams[1][1:] for tokens in TOKENS])
    fired = tiny.saes()["jump"].encode(streams)
    assert survey.alive == fired.any(0).any(0).nonzero()[:, 0].tolist()
    assert survey.active == pytest.approx(float(fired.count_nonzero()) / 300, abs=0.01)
    for latent in survey.alive:
        index, row = divmod(int(fired[..., latent].argmax()), 20)
        token = TOKENS[index][row + 1]
        assert f"«{model.tokenizer.decode([token])}»" in survey.examples(latent)[0]
        assert survey.places[:, 0, latent].tolist() == [index, row + 1]


@pytest.mark.parametrize("gain", [1.0, 0.0])
def test_a_perfect_sae_recovers_everything_and_a_silent_one_nothing(model, reference, gain):
    both, zeros = torch.cat([torch.eye(64), -torch.eye(64)]), torch.zeros(128)
    sae = Sae(1, gain * both, zeros, zeros, both, decoder_bias=zeros[:64])
    loss = sae_survey.loss_recovered(model, sae, SNIPPETS[:4])
    assert loss["share"]["value"] == gain
    plain = [-reference.run(t).logprobs[range(1, 20), t[2:]].mean() for t in TOKENS[:4]]
    assert loss["nats"]["plain"]["value"] == pytest.approx(np.mean(plain), abs=2e-3)
    explained = sae_survey.explained_variance(model, sae, SNIPPETS)["value"]
    assert explained == 1 if gain else explained < 0


def test_the_dose_is_the_last_that_adds_little_loss(model, folder_of, monkeypatch):
    sae = load_sae(folder_of("llama") / "jump", model.shape)
    tokens = [model.generate("", [Snippet(t[:3])], 20)[0].tokens for t in TOKENS[:3]]
    texts = [Snippet(t[:3] + reply) for t, reply in zip(TOKENS, tokens, strict=False)]
    doses = []
    for most in (0.05, 100):
        monkeypatch.setattr(sae_survey, "MOST_LOSS", most)
        doses.append(sae_survey.fit_dose(model, sae, [1, 2, 3], texts))
    assert doses[0]["alpha"] < doses[1]["alpha"]
    assert doses[0]["added_loss"] <= 0.05 < doses[1]["added_loss"]
