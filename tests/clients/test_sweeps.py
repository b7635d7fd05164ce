"""`knowsteer eval sweep`, and the paper's figure."""

import math
import re
from collections import Counter

import pandas
import pytest

from knowsteer_client import Client
from knowsteer_client.evaluation import effects
from knowsteer_client.evaluation.store import Run
from knowsteer_server.cli import main
from support.mock import PROFILE, Raw, case_of, completion, mock, read_back

ROWS = [f"Prompt {i}." for i in range(12)]
ENGLISH, FRENCH, GARBLED = "It is fine.", "Il fait beau et chaud.", "Il fair et of the sun."
LOOP, NO = "et et et et et et et et", "I don't know."
BY_STRENGTH = {None: ENGLISH, 1: FRENCH, 2: GARBLED, 4: LOOP}
PERPLEXITY = {ENGLISH: 2, FRENCH: 4, GARBLED: 90, LOOP: 1.5}
SWEEP = ("unknown", "--strengths", "1", "2", "4")


def item_of(request):
    return (request.get("steering") or [{}])[0]


def speaks(request):
    return BY_STRENGTH[item_of(request).get("strength")]


def reads(request):
    question, reply = (turn["content"] for turn in request["messages"])
    score = (reply != ENGLISH) * 30 + int(re.search(r"\d+", question)[0])
    return read_back(request, logprob=-math.log(PERPLEXITY[reply]), score=score)


def test_the_best_setting_is_the_best_that_is_fluent(evaluate, capsys):
    def answer(request):
        weak = speaks(request) == FRENCH and request["messages"][0]["content"] == ROWS[0]
        return ENGLISH if weak else speaks(request)

    with mock(answer, read=reads) as server:
        run = evaluate("sweep", server.url, *SWEEP, r"--pattern=\bet\b", rows=ROWS)
    names = ("plain", "unknown@1", "unknown@2", "unknown@4", "random_unknown@2")
    rows = [run.rows[name] for name in names]
    assert [row["behaviour"] for row in rows] == pytest.approx([0, 11 / 12, 1, 0, 0])
    assert [row["perplexity"] for row in rows] == pytest.approx([2, 2 * 2 ** (11 / 12), 90, 1.5, 2])
    assert [row["fluent"] for row in rows] == [1, 1, 0, 0, 1]
    assert "best fluent setting for raising it is “unknown@1”" in run.out
    assert "rose to 92%: more than chance, and more than random steering" in run.out
    assert "breaks under “unknown@2”, “unknown@4”" in run.out
    assert len(server.readings) == 4 * 12 - 1  # A reply that repeats is read once.
    assert not any("steering" in request for request in server.readings)

    trade = effects.summarise(Run(run.folder)).charts[0]
    series = {each.name: each for each in trade.series}
    assert series["unknown"].notes == ["0", "1", "2", "4"]
    assert series["broken"].x == pytest.approx([90, 1.5])
    assert series["random vectors"].y == [0, 0, 0]
    assert "against perplexity" in (run.folder / "report.html").read_text()

    main(["eval", "report", str(run.folder), "--max-perplexity=100"])
    assert "for raising it is “unknown@2”" in capsys.readouterr().out


def test_a_score_is_a_mean_of_the_unsteered_reading(evaluate):
    with mock(speaks, read=reads) as server:
        run = evaluate("sweep", server.url, *SWEEP, "--score=profile:2/7", rows=ROWS)
    plain, steered = run.rows["plain"], run.rows["unknown@1"]
    assert (plain["behaviour"], steered["behaviour"], steered["vs_control"]) == (5.5, 35.5, 30)
    assert plain["behaviour_high"] == pytest.approx(7.791, abs=1e-3)
    assert run.rows["unknown@4"]["behaviour"] is None
    assert "the mean rose to 35.5: more than chance" in run.out


def test_a_judge_answers_the_question_and_a_failed_one_costs_no_reply(evaluate):
    def judge(request):
        assert "Is it French?" in request["messages"][0]["content"]
        return "**Yes**, it is." if case_of(request)["reply"] == FRENCH else "No."

    with mock(speaks) as server, mock(lambda _: "Nobody knows.", None) as judged:
        flags = ["unknown", "--strengths=1", "--judge-question=Is it French?"]
        flags.append(f"--judge-url={judged.url}")
        assert "neither yes nor no" in evaluate("sweep", server.url, *flags, rows=ROWS).code
        judged.answer = judge
        run = evaluate("sweep", server.url, *flags, rows=ROWS)
    assert [run.rows[name]["behaviour"] for name in ("plain", "unknown@1")] == [0, 1]
    assert (run.code, len(server.requests)) == (0, 3 * 12)


LAYERED = {"layers": [*range(20)], "doses": [*range(1, 21)], "at": "generated"}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("unknown --strengths -2", [(-14, [2], "prompt_end")]),
        ("unknown --strengths 2 --layers 1 --at all", [(14, [1], "all")]),
        ("profile:2/7 --alphas 5", [(5, [2], "all")]),
        ("profile:2/7 --strengths 2", [(12, [2], "all")]),
        ("layered --strengths 2 --layers 4", [(10, [4], "generated")]),
        ("layered --strengths 2", [(2 * i + 3, [i, i + 1], "generated") for i in range(0, 20, 2)]),
    ],
)
def test_a_control_has_the_length_and_place_of_its_setting(evaluate, flags, expected):
    profile = PROFILE | {"directions": PROFILE["directions"] | {"layered": LAYERED}}
    with mock(profile=profile) as server:
        assert not evaluate("sweep", server.url, *flags.split(), "--pattern=x", rows=ROWS).code
    controls = [request["steering"] for request in server.requests if "random" in item_of(request)]
    assert len({items[0]["random"] for items in controls}) == 10
    for items in controls:
        assert [(item["alpha"], item["layers"], item["at"]) for item in items] == expected


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("unknown --score=risk", "no score named 'risk'. Readouts: epistemic, known"),
        ("unknown --score=profile:2/top:3", "no score named"),
        ("unknown --pattern=(", "is not a regular expression"),
        ("unknown --judge-question=Why?", "needs --judge-url"),
        ("--pattern=x", "Name a direction"),
        ("other/7 --alphas=1 --pattern=x", "one of these SAEs: profile:2"),
    ],
)
def test_a_bad_flag_fails_before_any_request(evaluate, flags, words):
    with mock() as server:
        run = evaluate("sweep", server.url, *flags.split())
    assert words in f"{run.code}{run.err}"
    assert not server.requests


def test_a_server_that_will_not_read_a_reply_fails_only_what_needs_it(evaluate):
    with mock(speaks, read=lambda _: Raw(400)) as server:
        run = evaluate("sweep", server.url, *SWEEP, "--pattern=beau", rows=ROWS[:2])
        scored = evaluate("sweep", server.url, *SWEEP, "--score=known", rows=ROWS[:2], out="scored")
    assert (run.code, run.rows["unknown@1"]["behaviour"]) == (0, 1)
    assert "The perplexity leaves out 14 replies" in run.out
    assert "14 requests failed" in scored.code


def test_the_figures_are_those_of_a_real_server(evaluate, real):
    own = '--condition=scored={"scores": ["known", "profile:1/7"]}'
    flags = ["unknown", "--strengths=3", "--score=known", own, "--api-key=sesame", "--max-tokens=5"]
    results = {r["condition"]: r for r in evaluate("sweep", real, *flags, rows=ROWS[:1]).results}
    steered = results["unknown@3"]
    with Client(real, api_key="sesame") as client:
        extra = {"scores": ["known"], "logprobs": True}
        read = pandas.DataFrame(client.claims(ROWS[0], steered["reply"], extra=extra).token_scores)
        reply = client.chat(ROWS[0], scores=["known", "profile:1/7"], temperature=0, max_tokens=5)
    assert steered["perplexity"] == pytest.approx(math.exp(-read.logprob.mean()), rel=1e-2)
    assert steered["behaviour"] == pytest.approx(read.known.mean(), abs=2e-3)

    frame = pandas.DataFrame(reply.token_scores)
    assert [*frame.columns] == ["index", "token", "offset", "known", "profile:1/7"]
    stored = pandas.DataFrame(results["scored"]["token_scores"])
    pandas.testing.assert_frame_equal(stored, frame, atol=2e-3)
    assert results["scored"]["scores"]["known"] == pytest.approx(frame.known.mean(), abs=2e-3)


def test_the_papers_figure_shows_a_broken_condition_as_broken(evaluate):
    def answer(request):
        item = item_of(request)
        texts = {"unknown_latent": LOOP if "op" in item else NO, "known_latent": "In Paris."}
        is_film = "movie" in request["messages"][0]["content"]
        return completion(request, texts.get(item.get("direction"), NO if is_film else "In Rome."))

    with mock(answer) as server:
        run = evaluate("refusal", server.url, "--paper", "--limit=20")
    (chart,) = effects.summarise(Run(run.folder)).charts
    assert {bar.group for bar in chart.bars} == {"all", "player", "movie", "city", "song"}
    assert [(bar.series, bar.value, bar.note) for bar in chart.bars if bar.group == "all"] == [
        ("plain", 0.25, ""),
        ("known_latent", 0, ""),
        ("unknown_latent", 1, ""),
        ("orthogonalized_latent", 0, "broken"),
        ("random_known_latent", 0.25, ""),
        ("random_unknown_latent", 0.25, ""),
    ]
    assert "for lowering it is “known_latent”" in run.out
    assert "breaks under “orthogonalized_latent”" in run.out
    latents = Counter(
        (i["latent"], i["alpha"]) for i in map(item_of, server.requests) if "sae" in i
    )
    assert latents == {(latent, alpha): 2 for latent in range(10, 20) for alpha in (4, 9)}

    with mock(profile=PROFILE | {"directions": {}}) as server:
        assert "known_latent has a dose" in evaluate("refusal", server.url, "--paper").code
