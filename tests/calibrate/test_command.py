"""`knowsteer calibrate` from end to end, on a tiny model.

The model answers "France" to everything, and the real grader marks it. That is right for the names
that end in " Paris", which the model can see. On text it is never sure, so the entropy limits are
stand-ins.
"""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from knowsteer.artifacts.catalog import Catalog, saes_of
from knowsteer.artifacts.profile import load_profile
from knowsteer.artifacts.sae_loading import load_sae
from knowsteer.calibrate import config, marking, replies
from knowsteer.calibrate.answers import read_labelled
from knowsteer.calibrate.engine.batch import Batch
from knowsteer.calibrate.model import LanguageModel
from knowsteer.calibrate.report.page import headlines
from knowsteer.calibrate.stages import claims, uncertainty
from knowsteer.calibrate.stages.claims.heads import Judges
from knowsteer.calibrate.stages.latents import training as sae_training
from knowsteer_common import scenarios
from knowsteer_common.splits import split_of
from knowsteer_common.statistics import calibration_error
from knowsteer_server.cli import main
from support import scripted, servers, tiny
from support.exams import named
from support.served import MODEL, Served, close

TYPE = "<b>$city$"  # Markup and a formula, were they not kept as text.
SMALL = {
    "screened": 2,
    "finalists": 2,
    "judged": 3,
    "tested": 4,
    "exam_size": 80,
    "grounding_documents": 24,
    "max_questions": 80,
}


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
    given = [row | {"context": f"Note {i}: it is in France."} for i, row in enumerate(asked)]
    given[::3] = [row | {"answers": []} for row in given[::3]]
    (folder / "passages").write_text("\n".join(map(json.dumps, given)))
    labelled = [
        {
            "question": "Where?",
            "documents": [f"Note {i}: it is in France."],
            "answer": f"In {place}.",
        }
        | {"spans": [{"start": 3, "end": 8}] * (place == "Spain")}
        for i in range(24)
        for place in ("France", "Spain")
    ]
    (folder / "grounding").write_text("\n".join(map(json.dumps, labelled)))
    (folder / "prompts.csv").write_text("prompt\nSay hello.\nWho was Zed?\n")
    (folder / "unseen.csv").write_text("question,answer\nWhence?,France\nWhither?,Peru\n")

    def run(out, *flags):
        """A second --entities or --text replaces the first."""
        files = [f"--entities={folder}/entities.csv", f"--text={folder}/text"]
        files.append(f"--grounding={folder}/grounding")
        flags = [flag.replace("HERE", str(folder)) for flag in flags]
        main(["calibrate", str(model), *files, f"--out={folder / out}", *flags])
        return folder / out

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("knowsteer.calibrate.stages.guard.FALSE_ALARMS", 0.25)
        for name in ("FULL", "QUICK"):
            patch.setattr(
                f"knowsteer.calibrate.config.{name}", replace(getattr(config, name), **SMALL)
            )
        for name, value in {
            "calibrate.stages.epistemic.UNSURE": 5.15,
            "calibrate.stages.epistemic.SURE": 5.15,
            "calibrate.stages.epistemic.band.BAND": (5.0, 6.0),
            "calibrate.stages.epistemic.band.GAP_SURE": 5.1,
            "calibrate.stages.epistemic.band.NO_GAP_SURE": 5.15,
            "calibrate.stages.epistemic.band._ICLT_PROMPTS": 4,
            "calibrate.stages.epistemic.iclt.HINT_TOKENS": 3,
            "calibrate.replies.REPLY_TOKENS": dict.fromkeys(replies.REPLY_TOKENS, 4),
            "calibrate.stages.epistemic.domains.REPLY_TOKENS": 4,
        }.items():
            patch.setattr(f"knowsteer.{name}", value)
        patch.setattr("knowsteer_common.statistics._RESAMPLES", 20)
        yield run


@pytest.fixture(scope="module")
def flags(folder_of):
    more = ["--questions=HERE/questions", "--transfer=HERE/other.txt", "--max-documents=30"]
    more += ["--passages=HERE/passages", "--unseen=HERE/unseen.csv"]
    more += ["--requests=HERE/prompts.csv", "--open-prompts=HERE/prompts.csv"]
    return [f"--reference={folder_of('mistral')}", "--sae-tokens=20000", "--quote-text", *more]


@pytest.fixture(scope="module")
def exams():
    return []


@pytest.fixture(scope="module")
def whole(calibrate, flags, exams):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(claims, "Judges", lambda exam, p: exams.append(exam) or Judges(exam, p))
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
    assert ("uncertainty_latent" in manifest.readouts) == ((merits["latent"] or 0) > 0.6)
    assert figures["recognition"]["validation_auroc_within_type"]["known"]["probe"] == 1
    assert figures["recognition"]["over_half"]["other_tokens"]["value"] < 0.02
    assert figures["names"]["found_in_nameless_requests"]["value"] < 0.2
    assert all(0 < manifest.thresholds[score] < 1 for score in ("risk", "claims"))
    for own in (figures["guard"], figures["claims"]["guard"]):
        assert own["entities"]["auroc"]["value"] > 0.6
        assert own["requests"]["fired"]["value"] < own["entities"]["fired"]["value"]
    assert figures["claims"]["answer_risk"]["unseen"]["positive"]["n"] == 2
    assert figures["guard"].keys() > {"passages_with_answer", "passages_without_answer"}
    assert figures["keen"]["paper_template"]["vp_50"]["value"] > 0.9
    for kind in ("known", "unknown"):
        assert figures["latents"][kind]["separation"]["value"] > 0.5
        assert (
            figures["latents"][kind]["background_rate"]
            < figures["latents"][kind]["background_limit"]
        )
    band = figures["epistemic"]["band"]
    assert band["no_gap"]["class_balanced"].keys() > {"text", "python_code", "other"}
    assert band["no_gap"]["class_balanced"]["text"].keys() > {"linear", "mlp", "bet", "bet_ft"}
    assert band["iclt"]["iclt"]["n"] == 4


def test_the_grader_marks_the_models_own_answers(whole):
    manifest = load_profile(whole).manifest
    assert manifest.provenance["entities_labelled"] == {f"{TYPE} known": 40, f"{TYPE} unknown": 40}
    risk, refusals = manifest.figures["risk"], manifest.figures["refusals"]
    wrong = [i % 4 != 2 for i in range(20) if split_of(f"Where is {i}?") == "test"]
    wrong += [False, True]  # The unseen file.
    groups = ("known_entities", "unknown_entities", "question_files")
    assert [risk[group]["wrong"]["value"] for group in groups] == [0, 1, round(np.mean(wrong), 3)]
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
    rows = profile.manifest.saes[name := profile.manifest.directions["known_latent"].of.sae]
    assert Catalog(profile, saes_of(profile)).sae(name, None, "top").n_latents == tiny.D_MODEL
    assert profile.tensors[f"sae.{name}.encoder"].dtype == np.float16
    assert all(rows.labels[latent] and "«" in rows.examples[latent][0] for latent in rows.best)
    assert rows.dose == profile.manifest.figures["latents"][name]["dose"]["alpha"]
    assert name == load_sae(whole / "sae", profile.manifest.shape).name
    of_unknown = profile.manifest.directions["unknown_latent"].of.sae
    assert of_unknown == load_sae(whole / "sae_unknown", profile.manifest.shape).name
    assert len(profile.manifest.provenance["trained_sae"]["layers"]) > 1


def test_the_server_gives_the_scores_that_were_judged(whole, exams, served):
    """keen over the exported test questions, through HTTP, has the correlation on record."""
    rows = [json.loads(line) for line in (whole / "questions.jsonl").read_text().splitlines()]
    assert {(row["entity"].split()[1], row["label"]) for row in rows} == {
        ("Paris", "known"),
        ("Zq", "unknown"),
    }

    tasks = [r.task for r in exams[0].test if r.task.known is not None]
    assert [(t.question.question, t.question.answers) for t in tasks] == [
        (row["question"], row["answers"]) for row in rows
    ]

    def knowledge(task):
        extra = {"entities": task.names, "scores": True}
        return served.chat(task.messages, extra=extra, max_tokens=1).knowledge

    found, figures = [*map(knowledge, tasks)], load_profile(whole).manifest.figures
    known = [row["label"] == "known" for row in rows]
    risk = figures["risk"]["unseen_forms"]
    assert np.mean([each["risk"] for each in found]) == pytest.approx(risk["mean_risk"], abs=2e-3)
    assert risk["auroc_within_relation"]["risk"] == figures["guard"]["entities"]["auroc"]
    keen = np.corrcoef([each["entities"][0]["keen"] for each in found], known)[0, 1]
    assert keen == pytest.approx(figures["keen"]["pearson"]["value"], abs=2e-3)


def test_the_server_judges_prompts_and_answers_as_calibration_did(whole, exams, served):
    exam, profile = exams[0], load_profile(whole)
    judges, risks = (
        Judges(exam, profile),
        uncertainty.risks(exam, Catalog(profile, saes_of(profile))),
    )
    one_of_each = {(r.task.source, r.task.kind): r for r in exam.test}
    assert len(one_of_each) >= 6
    for reply in one_of_each.values():
        judge, tokens = judges.of(reply)
        messages = reply.task.messages
        found = served.chat(messages, extra={"claims": True, "scores": True}, max_tokens=4)
        message = found.choices[0].message
        assert message.content == reply.text
        judged = [judge.sentence(reply.text, tokens, 0, len(reply.text))]
        expected = [claim.risk for claim in judged[0].claims]
        assert close([claim["risk"] for claim in message.claims], expected)
        assert close(message.answer_risk, judge.answer_risk(reply.text, tokens, judged))
        assert close(found.knowledge["answerable"], judge.answerable)
        assert close(found.knowledge["risk"], risks[reply])


def test_the_server_judges_sentences_as_calibration_did(whole, served):
    rows = [*map(json.loads, (whole.parent / "grounding").read_text().splitlines())]
    profile = load_profile(whole).manifest
    tested = [
        each
        for each in read_labelled(whole.parent / "grounding", 99)
        if split_of(each.unit) == "test"
    ]
    assert 0 < len(tested) < len(rows)
    errors = []
    for each in tested:
        messages = [*each.messages, {"role": "assistant", "content": each.text}]
        body = {"messages": messages, "documents": [d.text for d in each.documents], "guard": {}}
        reply = served.post("/v1/claims", **body).json()
        assert reply["guard"]["threshold"] == profile.thresholds["documents"]
        errors.append((bool(each.unsupported), reply["sentences"][0]["risk"]))
    labels, risks = np.array(errors).T
    figures = profile.figures["sentences"]["labelled"]["grounding"]
    error = calibration_error(labels > 0, risks, np.array([each.unit for each in tested]))
    assert error["value"] == pytest.approx(figures["calibration_error"]["value"], abs=2e-3)
    assert figures["auroc"]["value"] > 0.9


def test_every_headline_has_its_figure_and_its_baseline(whole):
    rows = headlines(load_profile(whole).manifest).rows
    # This model never declines, its descriptions have no claim, and no whole policy fits in it.
    assert len(rows) == 16
    assert all(value and its_value for _, value, _, _, its_value in rows)


def test_the_report_stands_alone_and_keeps_text_as_text(whole):
    page = (whole / "report.html").read_text()
    assert "&lt;b&gt;$city$" in page
    assert "<b>" not in page
    assert "<script" not in page
    assert {link[:5] for link in re.findall(r'(?:src|href)="(.*?)"', page)} == {"data:"}
    for title in ("Separation by", "Firing rates", "ROC of", "Reliability", "Dose of", "promotes"):
        assert title in page


@pytest.mark.slow
def test_a_rerun_runs_no_model_and_changes_nothing(calibrate, flags, whole, monkeypatch):
    before = load_profile(whole)
    monkeypatch.delattr(Batch, "prefill")
    monkeypatch.delattr(sae_training, "_train")
    again = load_profile(calibrate("whole", *flags))
    assert again.manifest == before.manifest
    np.testing.assert_equal(again.tensors, before.tensors)


@pytest.mark.slow
def test_nothing_of_a_test_split_reaches_any_fit(calibrate, flags, whole, tmp_path, monkeypatch):
    """Every test entity, question, document and request is replaced, and only figures change."""
    given = whole.parent
    fresh = iter(named("Other{} Zq", "test", 200))

    def swapped(name, unit_of, form):
        first, *lines = (given / name).read_text().splitlines()
        new = [form % next(fresh) if split_of(unit_of(x)) == "test" else x for x in lines]
        assert new != lines
        (tmp_path / name).write_text("\n".join([first, *new]))
        return str(tmp_path / name)

    entities = swapped("entities.csv", lambda x: x.split(",")[1], f"{TYPE},%s,Peru,France")
    text = swapped("text", lambda x: json.loads(x)["text"], '{"text": "%s"}')
    asked = swapped(
        "questions", lambda x: json.loads(x)["question"], '{"question": "%s", "answers": "x"}'
    )
    more = ["--entities", entities, "--text", text]
    requests = [(k, next(fresh) if s == "test" else text, s) for k, text, s in scenarios.ordinary()]
    monkeypatch.setattr(scenarios, "ordinary", lambda: requests)
    shutil.copytree(whole / "cache", given / "swapped" / "cache")  # So that no sample differs.
    exported = ["--questions", asked, f"{whole}/questions.jsonl", "--max-questions=160"]
    before, after = map(load_profile, (whole, calibrate("swapped", *flags, *more, *exported)))
    assert before.manifest.figures["guard"] != after.manifest.figures["guard"]
    assert after.manifest.figures["guard"]["questions"]["fired"]["n"] > 30
    fitted = {"exclude": {"figures", "provenance"}}
    assert after.manifest.model_dump(**fitted) == before.manifest.model_dump(**fitted)
    np.testing.assert_equal(after.tensors, before.tensors)


def test_a_profile_quotes_no_text_unless_it_is_asked_to(calibrate, flags, whole):
    shutil.copytree(whole / "cache", whole.parent / "discreet" / "cache")
    folder = calibrate("discreet", "--stages=latents", *(f for f in flags if f != "--quote-text"))
    assert "Mans," in (whole / "profile.json").read_text()
    assert not re.search(r"\bN\d+\b|Mans\b", (folder / "profile.json").read_text())
    assert "On the token" in (folder / "report.html").read_text()


def test_a_rerun_keeps_what_it_does_not_refit_and_never_replaces_more_with_less(
    calibrate, flags, whole
):
    folder = shutil.copytree(whole, whole.parent / "again")
    before = {path.name: path.read_bytes() for path in folder.glob("*.*")}
    for less, words in (
        (["--quick"], "holds a fuller profile"),
        (["--stages=guard"], "holds a fuller profile"),
        ([*flags, f"--from={whole}"], "holds another profile"),
        ([*flags, f"--questions={folder}/questions.jsonl"], "would replace"),
    ):
        with pytest.raises(SystemExit, match=words):
            calibrate("again", *less)
    calibrate("again", *flags, "--stages=keen")
    assert {path.name: path.read_bytes() for path in folder.glob("*.*")} == before


@pytest.mark.slow
def test_quick_trains_no_sae_and_stages_add_to_it(calibrate, whole, model):
    quick = load_profile(folder := calibrate("quick", "--quick")).manifest
    assert (quick.saes, quick.readouts.keys()) == ({}, {"known", "unknown", "risk", "keen"})

    more = ["--stages", "latents", f"--sae={whole}/sae", f"--base={model}", "--quick"]
    added = load_profile(calibrate("quick", f"--from={folder}", *more)).manifest
    assert added.readouts.keys() - quick.readouts.keys() == {"known_latent", "unknown_latent"}
    assert all(added.figures[key] == value for key, value in quick.figures.items())
    assert added.directions["unknown"] == quick.directions["unknown"]
    assert "Residual norms" in (folder / "report.html").read_text()


@pytest.mark.slow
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

    monkeypatch.setattr("knowsteer.calibrate.calibration.load_sae", load)
    monkeypatch.setattr(LanguageModel, "capture", counted)
    more = [f"--sae={whole}/sae", f"--reference={folder_of('mistral')}"]
    manifest = load_profile(calibrate("topk", "--quick", *more)).manifest
    assert manifest.provenance["skipped"].keys() == {"refusal"}  # This model never declines.
    assert {rows.source for rows in manifest.saes.values()} == {f"{whole}/sae"}
    assert loads == [f"{whole}/sae"]
    assert reads == ["The reference on answers", "The reference on text"]


def test_a_stage_with_too_little_data_is_skipped_unless_it_was_asked_for(calibrate, monkeypatch):
    monkeypatch.setattr(marking, "grade", lambda *_, **__: "wrong")
    folder = calibrate("thin", "--quick")
    assert load_profile(folder).manifest.readouts.keys() == {"known", "unknown"}
    assert load_profile(folder).manifest.thresholds.keys() == {"documents"}
    assert "The keen stage was skipped" in (folder / "report.html").read_text()
    with pytest.raises(SystemExit, match="Cannot fit keen"):
        calibrate("thin", "--quick", "--stages=keen")


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (["--stages=keen,nope"], "No stage is named nope"),
        (["--stages=epistemic"], "needs --reference"),
        (["--stages=latents", "--quick"], "--quick trains none"),
        (["--from=smollm2-360m-instruct"], "fitted on HuggingFaceTB"),
        (["--questions=HERE/missing"], "Cannot read"),
        (["--grounding=HERE/questions"], "line 1: documents"),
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
