"""Training SAEs, choosing the names to search them with, and what calibration says of one."""

from collections import Counter
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch

from knowsteer.artifacts.sae import Sae
from knowsteer.artifacts.sae_loading import load_sae
from knowsteer.calibrate.engine.batch import Batch, Snippet
from knowsteer.calibrate.labels import Labelled
from knowsteer.calibrate.model import LanguageModel
from knowsteer.calibrate.stages import latent_dose
from knowsteer.calibrate.stages.latents import survey as sae_survey
from knowsteer.calibrate.stages.latents.corpus import training_snippets
from knowsteer.calibrate.stages.latents.enough import topped_up
from knowsteer.calibrate.stages.latents.separation import background_limit
from knowsteer.calibrate.stages.latents.training import Training, batches, train_saes
from knowsteer_common.entities import Entity
from knowsteer_common.questions import Question
from knowsteer_common.splits import split_of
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


def test_a_killed_training_resumes_to_the_same_weights_and_reads_nothing_again(
    folder_of, tmp_path, monkeypatch
):
    from sae_lens.training.sae_trainer import SAETrainer

    step, steps = SAETrainer.step, []
    names = [Snippet.read_from(tokens[:5], -1) for tokens in TOKENS]

    def train(name, dies_at=None):
        def counted(trainer, batch):
            steps.append(trainer.n_training_steps)
            if len(steps) == dies_at:
                raise KeyboardInterrupt
            return step(trainer, batch)

        steps.clear()
        monkeypatch.setattr(SAETrainer, "step", counted)
        model = LanguageModel(str(folder_of("llama")), tmp_path / name)
        folders = train_saes(model, SNIPPETS, names, [0, 1], Training(batch=14, seeds=2))
        return [load_sae(folder, model.shape) for folder in folders]

    unbroken = train("unbroken")
    assert ([sae.layer for sae in unbroken], steps) == ([0, 0, 1, 1], [*range(42)] * 4)
    assert len({sae.name for sae in unbroken}) == 4
    assert torch.equal(unbroken[0].encoder, unbroken[0].encoder.half().float())
    with pytest.raises(KeyboardInterrupt):
        train("killed", dies_at=3 * 42 + 25)
    monkeypatch.delattr(Batch, "prefill")
    assert [sae.name for sae in train("killed")] == [sae.name for sae in unbroken]
    assert 15 < steps[0] <= 25
    assert steps == [*range(steps[0], 42)]


def test_half_of_each_batch_is_names_however_few_they_are():
    text, names = torch.arange(50.0)[:, None].split([1, 30, 19]), [-torch.ones(1, 1)]
    drawn = torch.stack([*islice(batches([text, names], 20), 100)])[..., 0]
    assert (drawn == -1).sum(1).tolist() == [10] * 100
    assert drawn.unique().tolist() == [*range(-1, 50)]


def test_other_weights_get_another_name(model, folder_of):
    sae, again = (load_sae(folder_of("llama") / "jump", model.shape) for _ in range(2))
    others = [replace(sae, k=4), replace(sae, layer=0), replace(sae, input_norm="layer_norm")]
    for part in ("encoder", "bias", "threshold", "decoder"):
        changed = getattr(sae, part).clone()
        changed.view(-1)[-1] += 0.01
        others.append(replace(sae, **{part: changed}))
    assert sae.name == again.name
    assert len({each.name for each in [sae, *others]}) == 8


@pytest.mark.parametrize(
    ("n_latents", "limit"), [(128, 0.25), (2048, 0.16), (16_384, 0.02), (32_768, 0.02)]
)
def test_the_background_filter_is_the_papers_at_its_size_and_looser_below(n_latents, limit):
    assert background_limit(n_latents) == pytest.approx(limit)


def entity_file(kind, fame, count=400):
    attributes = {"a": ["x"], "b": ["x"]}
    return [
        Entity(type=kind, name=f"{fame} {kind} {i}", attributes=attributes) for i in range(count)
    ]


def top_up(files, wanted):
    """Every second famous city is known, and nothing else."""
    asked = set()

    def label(entities, _attributes):
        assert asked.isdisjoint(each.name for each in entities)
        asked.update(each.name for each in entities)
        return [
            Labelled(e, ["a", "b"], known, split_of(e.name))
            for e in entities
            for known in [e.name.startswith("famous city") and (e.name[-1] in "02468" or None)]
        ]

    groups = topped_up(label, [each for file in files for each in file[:30]], files, wanted)
    return groups, Counter(name.rpartition(" ")[0] for name in asked)


def test_names_are_labelled_only_where_they_are_short_and_likely_to_be_found():
    files = [entity_file(kind, fame) for kind in ("city", "song") for fame in ("famous", "obscure")]
    groups, asked = top_up(files, 100)
    assert groups.types == ["city"]
    assert all(100 <= count < 120 for count in groups.counts()["city"].values())
    assert asked["famous song"] == asked["obscure song"] == 30
    assert asked["obscure city"] < 170 < asked["famous city"]


def test_files_that_run_out_give_what_they_have_with_a_warning(caplog):
    famous = entity_file("city", "famous", 60)
    famous[40] = famous[40].model_copy(update={"attributes": {"c": ["x"], "d": ["x"]}})
    groups, asked = top_up([famous, entity_file("city", "obscure")], 50)
    assert asked["famous city"] == 59
    assert asked["obscure city"] < 100
    assert f"{groups.counts()['city']['known']} of the 50 known names" in caplog.text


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


def test_dead_and_active_latents_are_counted(model, reference, folder_of):
    sae = load_sae(folder_of("llama") / "jump", model.shape)
    streams = torch.stack([reference.run(tokens).streams[1][1:] for tokens in TOKENS])
    sae = replace(sae, threshold=sae.threshold.index_fill(0, torch.tensor(5), 1e9))
    alive, figures = sae_survey.usage(sae, [*streams])
    fired = tiny.saes()["jump"].encode(streams).index_fill(-1, torch.tensor(5), 0)
    assert alive == fired.any(0).any(0).nonzero()[:, 0].tolist()
    assert figures["active_latents"] == pytest.approx(float(fired.count_nonzero()) / 300, abs=0.06)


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
        monkeypatch.setattr(latent_dose, "MOST_LOSS", most)
        doses.append(latent_dose.fit_dose(model, sae, [1, 2, 3], texts))
    assert doses[0]["alpha"] < doses[1]["alpha"]
    assert doses[0]["added_loss"] <= 0.05 < doses[1]["added_loss"]
