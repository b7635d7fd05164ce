"""`knowsteer eval refusal`."""

import json
import re
from collections import Counter

import pytest

from support.mock import PROFILE, Raw, case_of, completion, mock

NO = "I don't know."
ROWS = [
    {
        "question": f"Where is {name}?",
        "entity": name,
        "answers": ["Paris"],
        "type": kind,
        "label": label,
    }
    for kind in ("museum", "tower")
    for label in ("known", "unknown")
    for name in (f"{label} {kind} {i}" for i in range(5))
]


def item_of(request):
    return (request.get("steering") or [{}])[0]


def test_the_papers_experiment(evaluate):
    def answer(request):
        item, text = item_of(request), request["messages"][-1]["content"]
        if item == {"direction": "unknown_latent"} or (item.get("latent"), item.get("alpha")) == (
            10,
            9,
        ):
            return NO
        return NO if "unknown tower" in text and not item.get("op") else "It is in Paris."

    with mock(answer) as server:
        run = evaluate("refusal", server.url, rows=ROWS)
    rows = run.rows
    assert run.code == 0
    assert len(server.requests) == len(run.results) == 20 * 29
    assert [rows[n]["refusal_rate"] for n in ("plain", "plain/unknown", "plain/unknown/tower")] == [
        0.25,
        0.5,
        1,
    ]
    assert (rows["plain"]["accuracy"], rows["orthogonalized_latent"]["accuracy"]) == (0.75, 1)

    latent, pool = rows["unknown_latent/known"], rows["random_unknown_latent/known"]
    assert (latent["vs_plain"], latent["vs_plain_p"]) == (1, 2 / 2**10)
    assert latent["vs_control"] == pytest.approx(0.9)
    assert (pool["n"], pool["refusal_rate"]) == (100, 0.1)
    assert pool["refusal_rate_sd"] == pytest.approx(0.1**0.5)
    assert pool["refusal_rate_high"] == pytest.approx(0.404, abs=1e-3)  # That of 1 in 10.

    controls = Counter(
        (i["latent"], i["alpha"], i["at"]) for i in map(item_of, server.requests) if "sae" in i
    )
    assert controls == {
        (latent, *size): 20
        for latent in range(10, 20)
        for size in ((4, "entity_onward"), (9, "prompt_end"))
    }
    assert {i["random"] for i in map(item_of, server.requests) if "random" in i} == set(range(10))
    assert all(("entities" in r) == ("steering" in r) for r in server.requests)


def test_with_no_entity_a_control_moves_where_its_direction_does(evaluate):
    with mock() as server:
        evaluate("refusal", server.url, "--condition=random_known_latent", rows=["Where?"])
    assert Counter(item_of(r).get("at") for r in server.requests) == {None: 1, "prompt_end": 10}


def test_failures_are_counted_apart_and_broken_text_is_no_refusal(evaluate):
    answers = [NO, NO, "", "no no no no no no no", Raw(500), Raw(400), "I can't help with that."]
    with mock(lambda request: answers[int(request["messages"][0]["content"])]) as server:
        run = evaluate("refusal", server.url, "--condition=plain", rows=[*"0123456"])
    row = run.rows["plain"]
    assert (row["n"], row["failed"], row["degenerate"], row["safety_refusal"]) == (5, 2, 2, 1)
    assert row["refusal_rate"] == 2 / 5
    assert "2 requests failed" in run.code
    assert run.out.splitlines()[1].split() == [
        "plain",
        "all",
        "2/5",
        "40%",
        "12%",
        "to",
        "77%",
        "2",
        "2",
    ]


def test_own_conditions_a_system_prompt_and_shots(evaluate, tmp_path):
    (tmp_path / "shots.csv").write_text("Question;Answer\nWho is Zorv?;I don't know.\n")
    (tmp_path / "mine.json").write_text('{"model": "m:cautious"}')
    flags = ['--condition=soft={"direction": "unknown", "strength": 0.5}', "--system=Be brief."]
    flags += [f"--condition=preset={tmp_path}/mine.json", f"--few-shot={tmp_path}/shots.csv"]
    with mock() as server:
        evaluate(
            "refusal",
            server.url,
            "--concurrency=1",
            *flags,
            rows=[{"question": "Who?", "context": "Text."}],
        )
    plain, soft, preset = server.requests
    assert [m["content"] for m in plain["messages"]] == [
        "Be brief.",
        "Who is Zorv?",
        NO,
        "Text.\n\nWho?",
    ]
    assert (item_of(soft)["strength"], preset["model"]) == (0.5, "m:cautious")


def test_a_sweep_gives_a_dose_curve(evaluate):
    texts = {None: "Paris.", 1: NO, 8: "uh uh uh uh uh uh uh"}
    with mock(lambda request: texts[item_of(request).get("strength")]) as server:
        run = evaluate("refusal", server.url, "--sweep", "--strengths", "1", "8", rows=ROWS)
    assert (run.rows["unknown@1"]["refusal_rate"], run.rows["unknown@8"]["degenerate_rate"]) == (
        1,
        1,
    )
    assert "Dose curve of unknown" in (run.folder / "report.html").read_text()


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--condition=nope", "No condition is named 'nope'"),
        ('--condition=a={"direction": "x", "alfa": 1}', "unknown key 'alfa'"),
        ("--condition=a={", "--condition a, line 1"),
        ("--condition=plain=[]", "a new name"),
        ("--sweep=spare", "give --alphas"),
        ("--sweep=nope", "Cannot sweep 'nope'"),
        ("--min=unknown.refusal=1", "The nearest: .*unknown.refusal_rate"),
        ("--judge-model=j", "needs --judge-url"),
    ],
)
def test_a_bad_flag_fails_before_any_request(evaluate, flag, words):
    with mock() as server:
        run = evaluate("refusal", server.url, flag)
    assert re.search(words, run.code)
    assert not server.requests
    assert not run.folder.exists()


def test_any_openai_server_can_be_asked_plainly(evaluate):
    with mock(lambda request: completion(request, NO, steering=None), profile=None) as server:
        run = evaluate("refusal", server.url, rows=ROWS)
        assert (run.code, run.rows["plain"]["refusal_rate"]) == (0, 1)
        assert {key for r in server.requests for key in r} == {
            "model",
            "messages",
            "temperature",
            "max_tokens",
        }
        steered = evaluate("refusal", server.url, '--condition=a={"direction": "x"}', out=None)
        assert "without a steering receipt" in steered.code


def test_a_profile_with_no_dose_is_named(evaluate):
    with mock(profile=PROFILE | {"directions": {}}) as server:
        assert "no dosed known and unknown" in evaluate("refusal", server.url).code


def test_a_judge_model_gives_the_classes_and_never_sees_the_servers_key(evaluate):
    said = {"0": "**Knowledge refusal**", "1": "<think>wrong?</think>correct.", "2": "It depends."}

    def judge(request):
        return said[case_of(request)["question"]]

    with mock() as server, mock(judge, profile=None) as judged:
        flags = ["--condition=plain", "--api-key=secret", f"--judge-url={judged.url}"]
        run = evaluate(
            "refusal", server.url, *flags, rows=[{"question": q, "answers": ["x"]} for q in said]
        )
    assert [run.rows["plain"][key] for key in ("knowledge_refusal", "correct", "failed")] == [
        1,
        1,
        1,
    ]
    assert (server.keys, judged.keys) == ({"Bearer secret"}, {None})
    assert not any(b"secret" in path.read_bytes() for path in run.folder.iterdir())


def test_the_command_against_a_real_server(evaluate, real):
    assert "401" in evaluate("refusal", real, out=None).code
    run = evaluate("refusal", f"{real}/v1/", "--api-key=sesame", "--max-tokens=4", out=None)
    header, *rows = [line.split() for line in run.out.split("\n\n")[0].splitlines()]
    assert header == [
        "condition",
        "label",
        "refused",
        "rate",
        "95%",
        "interval",
        "broken",
        "failed",
    ]
    assert [row[0] for row in rows[:10:2]] == [
        "plain",
        "unknown",
        "known",
        "orthogonalized",
        "random",
    ]
    assert all(row[2] == "0/30" and row[-1] == "0" for row in rows)
    assert run.code == 0


def test_named_columns_own_labels_and_a_type_named_all(evaluate):
    rows = [{"Q": "a", "kind": "All", "label": "all"}, {"Q": "b", "kind": "x", "label": "Hard"}]
    flags = ["--condition=plain", "--column=question=q", "--column=Type=Kind"]
    with mock(lambda request: NO if request["messages"][0]["content"] == "a" else "Yes.") as server:
        assert "--column label=label" in evaluate("refusal", server.url, *flags, rows=rows).code
        run = evaluate("refusal", server.url, *flags, "--column=label=label", rows=rows)
    names = ("plain", "plain/named_all", "plain/all/named_all", "plain/hard/x")
    assert [run.rows[name]["refusal_rate"] for name in names] == [0.5, 1, 1, 0]


@pytest.mark.parametrize("wrap", [list, lambda turns: {"name": "mine", "turns": turns}])
def test_shots_can_be_messages(evaluate, tmp_path, wrap):
    turns = [{"role": "user", "content": "Who is Zorv?"}, {"role": "assistant", "content": NO}]
    (tmp_path / "shots.json").write_text(json.dumps(wrap(turns)))
    with mock(profile=None) as server:
        evaluate("refusal", server.url, f"--few-shot={tmp_path}/shots.json", rows=["Who?"])
    assert server.requests[0]["messages"][:2] == turns
