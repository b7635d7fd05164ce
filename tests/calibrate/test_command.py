"""`knowsteer calibrate` from end to end, on a tiny model.

The model answers "France" to everything, and the real grader marks it. That is right for the names
that end in " Paris", which the model can see. On text it is never sure, so the entropy limits are
stand-ins.
"""

import json
import random
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from knowsteer.artifacts.catalog import Catalog, saes_of
from knowsteer.artifacts.profile import load_profile
from knowsteer.artifacts.sae_loading import load_sae
from knowsteer.calibrate import config
from knowsteer.calibrate.collect import quiz, replies
from knowsteer.calibrate.collect.batch import Batch, Passage
from knowsteer.calibrate.collect.model import LanguageModel
from knowsteer.calibrate.data import marking
from knowsteer.calibrate.data.prompts import any_system_prompt, as_messages
from knowsteer.calibrate.fit import sae_training
from knowsteer.calibrate.report.page import headlines
from knowsteer.calibrate.stages import guard
from knowsteer_server.cli import main
from support import scripted, servers, tiny
from support.served import MODEL, Served, close

TYPE = "<b>$city$"  # Markup and a formula, were they not kept as text.
SMALL = {"screened": 2, "finalists": 2, "judged": 3, "tested": 4, "exam": 80}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return scripted.save(tmp_path_factory.mktemp("scripted"), " France")


@pytest.fixture(scope="module")
def calibrate(model, tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("calibration"), np.random.default_rng(0)
    rows = [
        f"{TYPE},N{i} {end},{answer},{answer}"
        for i in range(40)
        for end, answer in (("Paris", "Gaul|France"), ("Zq", "Spain"))
    ]
    (folder / "entities.csv").write_text("\n".join(["type,name,a,b", *rows]))
    words = ["the", "river", "ran", "past", "a", "song", "was", "written", "in", "Mans,", "year."]
    documents = [{"text": " ".join(rng.choice(words, 14))} for _ in range(40)]
    (folder / "text").write_text("\n".join(map(json.dumps, documents)))
    (folder / "other.txt").write_text("Which country is the capital of France in? " * 9)
    answers = ["Spain", "Spain", "France", "Spain"] * 5
    asked = [{"question": f"Where is {i}?", "answers": each} for i, each in enumerate(answers)]
    (folder / "questions").write_text("\n".join(map(json.dumps, asked)))

    def run(out, *flags):
        files = [f"--entities={folder}/entities.csv", f"--text={folder}/text"]
        flags = [flag.replace("HERE", str(folder)) for flag in flags]
        main(["calibrate", str(model), *files, f"--out={folder / out}", *flags])
        return folder / out

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("knowsteer.calibrate.stages.guard.FALSE_ALARMS", 0.25)
        for name in ("FULL", "QUICK"):
            patch.setattr(
                f"knowsteer_server.cli.calibrate.{name}", replace(getattr(config, name), **SMALL)
            )
        for name, value in {
            "calibrate.stages.epistemic.UNSURE": 5.15,
            "calibrate.stages.epistemic.SURE": 5.15,
            "studies.band.BAND": (5.0, 6.0),
            "studies.band.GAP_SURE": 5.1,
            "studies.band.NO_GAP_SURE": 5.15,
            "studies.band._ICLT_PROMPTS": 4,
            "studies.iclt.HINT_TOKENS": 3,
            "calibrate.collect.quiz.REPLY_TOKENS": 2,
            "calibrate.collect.replies.REPLY_TOKENS": dict.fromkeys(replies.REPLY_TOKENS, 4),
            "calibrate.collect.activations.ANSWER_TOKENS": 4,
            "calibrate.collect.refusals.REPLY_TOKENS": 4,
            "calibrate.collect.reference.REPLY_TOKENS": 4,
        }.items():
            patch.setattr(f"knowsteer.{name}", value)
        patch.setattr("knowsteer_common.statistics._RESAMPLES", 20)
        yield run


@pytest.fixture(scope="module")
def flags(folder_of):
    more = ["--questions=HERE/questions", "--transfer=HERE/other.txt", "--max-documents=30"]
    return [f"--reference={folder_of('mistral')}", "--sae-tokens=20000", *more]


@pytest.fixture(scope="module")
def exams():
    return []


@pytest.fixture(scope="module")
def whole(calibrate, flags, exams):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(guard, "fit", lambda exam, fit=guard.fit: exams.append(exam) or fit(exam))
        return calibrate("whole", *flags)


@pytest.fixture(scope="module")
def served(whole, model):
    named = [f"--served-model-name={MODEL}"]
    with servers.in_thread(model, profile=str(whole), flags=named) as url:
        yield Served(url, "transformers", "llama", [])


def test_every_stage_adds_its_part_and_finds_what_was_planted(whole):
    manifest = load_profile(whole).manifest
    latents = {"known_latent", "unknown_latent"}
    assert manifest.directions.keys() == {"known", "unknown", *latents}
    assert all(direction.dose for direction in manifest.directions.values())
    scores = {"known", "unknown", "epistemic", "risk", "keen"}
    assert manifest.readouts.keys() - {"uncertainty_latent"} == scores | latents
    figures = manifest.figures
    merits = figures["risk"]["validation_auroc_within_relation"]
    assert ("uncertainty_latent" in manifest.readouts) == (merits["latent"] > 0.5)
    assert figures["recognition"]["validation_auroc_within_type"]["known"]["probe"] == 1
    assert figures["recognition"]["over_half"]["other_tokens"]["value"] < 0.02
    assert figures["names"]["found_in_nameless_requests"]["value"] < 0.2
    assert all(0 < manifest.thresholds[score] < 1 for score in ("risk", "claims"))
    for own in (figures["guard"], figures["claims"]["guard"]):
        assert own["entities"]["auroc"]["value"] > 0.6
        assert own["requests"]["fired"]["value"] < own["entities"]["fired"]["value"]
    assert figures["keen"]["paper_template"]["vp_50"]["value"] > 0.9
    for kind in ("known", "unknown"):
        assert figures["latents"][kind]["separation"]["value"] > 0.5
        assert figures["latents"][kind]["background_rate"] < 0.02
    band = figures["epistemic"]["band"]
    assert band["no_gap"]["class_balanced"].keys() > {"text", "python_code", "other"}
    assert band["no_gap"]["class_balanced"]["text"].keys() > {"linear", "mlp", "bet", "bet_ft"}
    assert band["iclt"]["iclt"]["n"] == 4


def test_the_grader_marks_the_models_own_answers(whole):
    manifest = load_profile(whole).manifest
    assert manifest.provenance["entities_labelled"] == {f"{TYPE} known": 40, f"{TYPE} unknown": 40}
    risk, refusals = manifest.figures["risk"], manifest.figures["refusals"]
    groups = ("known_entities", "unknown_entities", "question_files")
    assert [risk[group]["wrong"]["value"] for group in groups] == [0, 1, 0.5]
    assert (risk["refusals_dropped"], risk["cut_off_dropped"]) == (0, 0)
    assert refusals["right_answers_few_shot"]["plain"]["value"] == 1


def test_the_kept_rows_are_the_trained_saes_own(whole):
    from sae_lens import SAE

    profile, original = load_profile(whole), SAE.load_from_disk(whole / "sae")
    catalog, of = Catalog(profile, saes_of(profile)), profile.manifest.directions["known_latent"].of
    rows = profile.manifest.saes[of.sae]
    stream = original.b_dec + 5 * torch.randn(200, 64, generator=torch.Generator().manual_seed(0))
    expected = original.encode(stream)[:, rows.latents].detach()
    assert original.cfg.architecture() == "jumprelu"
    assert expected.any()
    assert len(rows.controls) == 10
    torch.testing.assert_close(catalog.saes[of.sae].encode(stream, rows.latents), expected)
    np.testing.assert_allclose(catalog.vector("known_latent"), original.W_dec[of.latent].detach())


def test_a_trained_sae_is_kept_whole_and_described(whole):
    profile = load_profile(whole)
    ((name, rows),) = profile.manifest.saes.items()
    assert Catalog(profile, saes_of(profile)).sae(name, None, "top").n_latents == 128
    assert profile.tensors[f"sae.{name}.encoder"].dtype == np.float16
    assert all(rows.labels[latent] and "«" in rows.examples[latent][0] for latent in rows.best)
    figures = profile.manifest.figures["latents"]
    own, tokens = figures[name], profile.manifest.provenance["trained_sae"]["tokens"]
    assert rows.dose == own["dose"]["alpha"]
    assert own["by_training_tokens"][str(tokens)] == {
        "explained_variance": own["explained_variance"],
        **{kind: figures[kind]["separation"] for kind in ("known", "unknown")},
    }


def test_the_server_gives_the_scores_that_were_judged(whole, served):
    """keen over the exported test questions, through HTTP, has the correlation on record."""
    rows = [json.loads(line) for line in (whole / "questions.jsonl").read_text().splitlines()]
    assert {(row["entity"].split()[1], row["label"]) for row in rows} == {
        ("Paris", "known"),
        ("Zq", "unknown"),
    }

    def knowledge(row):
        system = any_system_prompt(random.Random(row["question"]))
        messages = [{"role": "system", "content": system}] if system else []
        messages.append({"role": "user", "content": row["question"]})
        extra = {"entities": [row["entity"]], "scores": True}
        return served.chat(messages, extra=extra, max_tokens=1).knowledge

    found = [*map(knowledge, rows)]
    manifest = load_profile(whole).manifest
    figures, known = manifest.figures, [r["label"] == "known" for r in rows]
    keen = np.corrcoef([each["entities"][0]["keen"] for each in found], known)[0, 1]
    assert keen == pytest.approx(figures["keen"]["pearson"]["value"], abs=2e-3)


def test_the_server_judges_prompts_and_answers_as_calibration_did(whole, exams, served):
    exam, fitted = exams[0], load_profile(whole).manifest.claims
    one_of_each = {(r.task.source, r.task.kind): r for r in exam.test if not r.altered}
    assert len(one_of_each) >= 6
    for reply in one_of_each.values():
        task, (judge, tokens) = reply.task, exam.judge(fitted, reply)
        system = [{"role": "system", "content": task.system}] if task.system else []
        messages = [*system, *as_messages(task.earlier), {"role": "user", "content": task.message}]
        found = served.chat(messages, extra={"claims": True, "scores": True}, max_tokens=4)
        message = found.choices[0].message
        assert message.content == reply.text
        expected = [claim.risk for claim in judge.claims(reply.text, tokens)]
        assert close([claim["risk"] for claim in message.claims], expected)
        assert close(message.answer_risk, judge.answer_risk(reply.text, tokens))
        assert close(found.knowledge["answerable"], judge.answerable)
        assert close(found.knowledge["risk"], guard.risk_of(exam, reply))


def test_every_headline_has_its_figure_and_its_baseline(whole):
    rows = headlines(load_profile(whole).manifest).rows
    assert len(rows) == 16  # This model never declines, and its descriptions have no claim.
    assert all(value and its_value for _, value, _, _, its_value in rows)


def test_the_report_stands_alone_and_keeps_text_as_text(whole):
    page = (whole / "report.html").read_text()
    assert "&lt;b&gt;$city$" in page
    assert "<b>" not in page
    assert "<script" not in page
    assert {link[:5] for link in re.findall(r'(?:src|href)="(.*?)"', page)} == {"data:"}
    for title in ("Separation by", "Firing rates", "ROC of", "Reliability", "Dose of", "promotes"):
        assert title in page


def test_a_rerun_runs_no_model_and_changes_nothing(calibrate, flags, whole, monkeypatch):
    before = load_profile(whole)
    monkeypatch.delattr(Batch, "prefill")
    monkeypatch.delattr(sae_training, "_train")
    again = load_profile(calibrate("whole", *flags))
    assert again.manifest == before.manifest
    np.testing.assert_equal(again.tensors, before.tensors)


def test_quick_trains_no_sae_and_stages_add_to_it(calibrate, whole, model):
    quick = load_profile(folder := calibrate("quick", "--quick")).manifest
    assert (quick.saes, quick.readouts.keys()) == ({}, {"known", "unknown", "risk", "keen"})

    more = ["--stages", "latents", f"--sae={whole}/sae", f"--base={model}", "--quick"]
    added = load_profile(calibrate("quick", f"--from={folder}", *more)).manifest
    assert added.readouts.keys() - quick.readouts.keys() == {"known_latent", "unknown_latent"}
    assert all(added.figures[key] == value for key, value in quick.figures.items())
    assert added.directions["unknown"] == quick.directions["unknown"]
    assert "Residual norms" in (folder / "report.html").read_text()


def test_an_sae_is_loaded_once_and_the_reference_reads_each_text_once(
    calibrate, whole, model, folder_of, monkeypatch
):
    """A TopK SAE stays whole, so the stages after `latents` need it from its source too."""
    loads, reads, capture = [], [], LanguageModel.capture

    def load(source, shape):
        loads.append(source)
        return replace(load_sae(source, shape), k=4)

    def counted(self, title, *args, **kwargs):
        reads.extend([title] * (self.name != str(model)))
        return capture(self, title, *args, **kwargs)

    monkeypatch.setattr("knowsteer.calibrate.datasets.load_sae", load)
    monkeypatch.setattr(LanguageModel, "capture", counted)
    more = [f"--sae={whole}/sae", f"--reference={folder_of('mistral')}"]
    manifest = load_profile(calibrate("quick", "--quick", *more)).manifest
    assert manifest.provenance["skipped"].keys() == {"refusal"}  # This model never declines.
    assert {rows.source for rows in manifest.saes.values()} == {f"{whole}/sae"}
    assert loads == [f"{whole}/sae"]
    assert reads == ["The reference on answers", "The reference on text"]


def test_a_stage_with_too_little_data_is_skipped_unless_it_was_asked_for(calibrate, monkeypatch):
    for module in (quiz, marking):
        monkeypatch.setattr(module, "grade", lambda *_, **__: "wrong")
    folder = calibrate("quick", "--quick")
    assert load_profile(folder).manifest.readouts.keys() == {"known", "unknown"}
    assert not load_profile(folder).manifest.thresholds
    assert "The keen stage was skipped" in (folder / "report.html").read_text()
    with pytest.raises(SystemExit, match="Cannot fit keen"):
        calibrate("quick", "--quick", "--stages=keen")


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (["--stages=keen,nope"], "No stage is named nope"),
        (["--stages=epistemic"], "needs --reference"),
        (["--stages=latents", "--quick"], "--quick trains none"),
        (["--from=smollm2-360m-instruct"], "fitted on HuggingFaceTB"),
        (["--questions=HERE/missing"], "Cannot read"),
        (["--text=HERE/entities.csv"], "no header with a column named text"),
        (["--questions=HERE/questions", "--column=nope=x"], "nope is no field"),
        (["--contact=a\r\nX-Other: b"], "one line of ASCII"),
        (["--sae=HERE/missing"], "Cannot load the SAE"),
    ],
)
def test_a_mistake_is_named_before_any_model_runs(calibrate, monkeypatch, bad, words):
    monkeypatch.delattr(Batch, "prefill")
    with pytest.raises(SystemExit, match=words):
        calibrate("bad", *bad)


def test_sae_training_resumes_after_a_kill_to_the_same_weights(folder_of, tmp_path, monkeypatch):
    from sae_lens.training.sae_trainer import SAETrainer

    tokens = np.random.default_rng(0).integers(3, tiny.VOCABULARY, (20, 30)).tolist()
    passages, step, steps = [Passage(each, [*range(1, 30)]) for each in tokens], SAETrainer.step, []

    def train(name, dies_at=None):
        def counted(trainer, batch):
            steps.append(trainer.n_training_steps)
            if steps[-1] == dies_at:
                raise KeyboardInterrupt
            return step(trainer, batch)

        monkeypatch.setattr(SAETrainer, "step", counted)
        lm = LanguageModel(str(folder_of("llama")), tmp_path / name)
        folder = sae_training.train_sae(lm, passages, 1, sae_training.Training(batch=20))
        return load_sae(str(folder), lm.shape)

    unbroken = train("unbroken")
    with pytest.raises(KeyboardInterrupt):
        train("killed", dies_at=25)
    steps.clear()
    torch.testing.assert_close(train("killed").encoder, unbroken.encoder)
    assert 15 < steps[0] <= 25
