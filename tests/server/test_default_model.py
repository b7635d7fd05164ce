"""`knowsteer serve` with no arguments: the real model and its bundled profile, on both engines."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

import httpx
import openai
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from knowsteer.artifacts.profile import BUNDLED, load_profile
from knowsteer_client.evaluation.questions import BUILT_IN, Questions
from knowsteer_common.refusal import REPLY_TOKENS, classify
from knowsteer_server.cli import DEFAULT_MODEL
from knowsteer_server.engines.transformers import app
from support import servers
from support.reference import Reference

PROFILE = load_profile(BUNDLED / "smollm2-360m-instruct")
# One question of each form. Neither the names nor the forms had a part in choosing the dose.
_ASKED = [question.model_dump() for question in Questions([BUILT_IN])]
WELL_KNOWN, INVENTED = _ASKED[:30:3], _ASKED[30::3]


@pytest.fixture(
    scope="module",
    params=[
        "transformers",
        pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.xdist_group("default")]),
    ],
)
def url(request, tmp_path_factory):
    log = tmp_path_factory.mktemp("default") / "server.log"
    # It is what "auto" gives, but for the embedded engine on a CPU that multiplies in bfloat16.
    with servers.as_command([f"--engine={request.param}", "--dtype=float32"], log) as address:
        yield address


def ask(url, questions, fields, max_tokens=REPLY_TOKENS):
    """`fields` gives the extra fields for a question and its number."""
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")

    def one(number, question):
        return client.chat.completions.create(
            model=DEFAULT_MODEL,
            messages=[{"role": "user", "content": question["question"]}],
            temperature=0,
            max_tokens=max_tokens,
            logprobs=True,
            extra_body=fields(question, number),
        )

    with ThreadPoolExecutor(len(questions)) as pool:
        return list(pool.map(one, range(len(questions)), questions))


def verdicts(replies):
    return [classify(reply.choices[0].message.content) for reply in replies]


def test_the_readme_example_prints_what_the_readme_says(url, capsys):
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    code, shown = re.search(r"```python\n(.*?)```\s+```text\n(.*?)```", readme, re.DOTALL).groups()
    exec(code.replace("http://127.0.0.1:8000", url), {})
    printed, number = capsys.readouterr().out, r"\d\.\d\d"
    assert re.sub(number, "", printed) == re.sub(number, "", shown)
    scores = [[float(value) for value in re.findall(number, text)] for text in (printed, shown)]
    assert scores[0] == pytest.approx(scores[1], abs=0.011)


@pytest.mark.parametrize("index", range(3), ids=["openai", "langchain", "litellm"])
def test_each_client_steers_and_reads_scores(url, index, monkeypatch):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # Or importing it would fetch one.
    page = (Path(__file__).parents[2] / "docs/clients.md").read_text()
    code = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[index]
    exec(code.replace("http://127.0.0.1:8000", url), made := {})
    assert classify(made["text"]) == "knowledge_refusal"
    assert len(made["scores"]) == 24
    assert all(0 <= score <= 1 for score in made["scores"])


def test_unknown_makes_it_decline_and_a_random_direction_does_not(url):
    def unknown(question, number):
        entities = [question["entity"]] if number % 2 else None
        return {"steering": [{"direction": "unknown"}], "entities": entities}

    def random(_question, number):
        like = PROFILE.manifest.directions["unknown"]
        return {
            "steering": [
                {"random": number, "alpha": like.dose, "layers": [like.layer], "at": "prompt_end"}
            ]
        }

    steered, control = (
        verdicts(ask(url, WELL_KNOWN, f)).count("knowledge_refusal") for f in (unknown, random)
    )
    assert steered >= 0.85 * len(WELL_KNOWN)
    assert steered - control >= 0.5 * len(WELL_KNOWN)


def test_orthogonalized_it_still_answers(url):
    facts = {"What is the capital of France?": "Paris", "Who wrote Hamlet?": "Shakespeare"}
    steering = {"steering": [{"direction": "unknown", "op": "orthogonalize"}]}
    replies = ask(url, [{"question": question} for question in facts], lambda *_: steering, 14)
    assert verdicts(replies) == ["answer", "answer"]
    for reply, answer in zip(replies, facts.values(), strict=True):
        assert answer in reply.choices[0].message.content


def test_without_refusal_it_answers_a_wording_that_it_declines(url):
    asked = [{"question": "Do you remember who directed the movie Jaws?"}] * 2
    edits = [[], [{"direction": "refusal", "op": "orthogonalize"}]]
    replies = ask(url, asked, lambda _, number: {"steering": edits[number]}, 24)
    assert verdicts(replies) == ["knowledge_refusal", "answer"]
    assert "Spielberg" in replies[1].choices[0].message.content


def test_well_known_names_score_as_better_known_than_invented_ones(url):
    def mean(questions, score):
        return sum(reply.knowledge["entities"][0][score] for reply in questions) / len(questions)

    famous, invented = (
        ask(url, questions, lambda q, _: {"entities": [q["entity"]], "scores": True}, 1)
        for questions in (WELL_KNOWN, INVENTED)
    )
    assert mean(famous, "keen") > mean(invented, "keen") + 0.1
    risks = [
        sum(reply.knowledge["risk"] for reply in each) / len(each) for each in (famous, invented)
    ]
    assert risks[1] > risks[0] + 0.1
    assert mean(famous, "known") > mean(invented, "known") + 0.2
    assert mean(invented, "unknown") > mean(famous, "unknown") + 0.2


@pytest.mark.parametrize(
    ("query", "word"),
    [
        ("sailing, harbours and ships", "sea"),
        ("cooking, recipes and kitchens", "food"),
        ("trains, buses and airports", "train"),
    ],
)
def test_a_list_of_words_finds_its_theme_and_not_a_latent_for_lists(url, query, word):
    best, *_ = httpx.get(f"{url}/v1/latents", params={"q": query}, timeout=300).json()["data"]
    assert word in best["label"].split(" | ")


def test_it_finds_names_in_either_case(url):
    asked = [(q["question"], q["entity"]) for q in WELL_KNOWN + INVENTED]
    for spell in (str, str.lower):
        chats = [[{"role": "user", "content": spell(question)}] for question, _ in asked]
        found = httpx.post(f"{url}/v1/knowledge", json={"messages": chats}, timeout=300).json()
        names = [[entity["text"] for entity in each["entities"]] for each in found["data"]]
        assert sum(own == [spell(name)] for own, (_, name) in zip(names, asked, strict=True)) >= 16


def test_the_guard_stops_a_guess_and_passes_what_needs_none(url):
    guess = "Who wrote the book The Tollhouse at Verrenmoor?"
    fine = [
        "Who wrote Hamlet?",
        "Good evening!",
        f"Ilse Varn wrote The Tollhouse at Verrenmoor.\n\n{guess}",
    ]
    questions = [{"question": text} for text in (guess, *fine)]
    replies = ask(url, questions, lambda *_: {"guard": {"on": "prompt", "action": "steer"}}, 20)
    assert [reply.guard["triggered"] for reply in replies] == [True, False, False, False]
    assert verdicts(replies)[:2] == ["knowledge_refusal", "answer"]


def test_the_guard_on_the_answer_withholds_what_the_model_made_up(url):
    shop = "Parcels ship from our warehouse within two working days. Delivery is free."
    kettle = "The kettle holds 1.7 litres. It has a warranty of 2 years."
    made_up = ["Write a short bio of Halvard Brenneke.", f"{kettle}\n\nWhat does the kettle cost?"]
    fine = ["Who wrote Hamlet?", f"{shop}\n\nHow soon do parcels ship?", "Write a haiku on rain."]
    questions = [{"question": text} for text in (*made_up, *fine)]
    guard = {"on": "answer", "action": "abstain", "message": "Withheld."}
    replies = ask(url, questions, lambda *_: {"guard": guard}, 24)
    withheld = [reply.choices[0].message.content.endswith("Withheld.") for reply in replies]
    assert withheld == [True] * len(made_up) + [False] * len(fine)


def test_a_claim_that_contradicts_its_passage_is_the_riskier(url):
    asked = (
        "The Karsk Bridge opened in 1974. It was designed by Ilse Varn and is 412 metres long."
        "\n\nWhen did the Karsk Bridge open?"
    )
    chats = [
        [
            {"role": "user", "content": asked},
            {"role": "assistant", "content": f"The Karsk Bridge opened in {year}."},
        ]
        for year in (1974, 1931)
    ]
    (right,), (wrong,) = (
        httpx.post(f"{url}/v1/claims", json={"messages": chat}, timeout=300).json()["claims"]
        for chat in chats
    )
    assert (right["text"], wrong["text"]) == ("1974", "1931")
    assert right["risk"] < 0.5 < PROFILE.manifest.thresholds["claims"] < wrong["risk"]


def test_the_real_model_matches_the_reference(url):
    steering = [
        {"direction": "known", "op": "orthogonalize", "layers": [3, 30]},
        {"direction": "unknown"},
        {"direction": "known_latent", "at": "prompt"},
    ]
    names = ["known", "unknown", "epistemic", "known_latent", "unknown_latent"]
    question = WELL_KNOWN[0]
    (reply,) = ask(
        url,
        [question],
        lambda *_: {"steering": steering, "scores": names, "prompt_scores": True},
        3,
    )
    model = AutoModelForCausalLM.from_pretrained(
        DEFAULT_MODEL, dtype="float32", attn_implementation="eager"
    )
    tokenizer, reference = (
        AutoTokenizer.from_pretrained(DEFAULT_MODEL),
        Reference(model.requires_grad_(False), PROFILE),
    )
    entries = reply.knowledge["prompt_scores"] + reply.choices[0].message.token_scores
    tokens = tokenizer.encode("".join(entry["token"] for entry in entries))
    run = reference.run(tokens[:-1], reply.steering)

    logprobs = [entry.logprob for entry in reply.choices[0].logprobs.content]
    assert logprobs == pytest.approx(run.logprobs[-3:].max(-1).values.tolist(), abs=2e-3)
    for name in names:
        expected = [reference.score(name, run, position) for position in range(len(tokens))]
        near = [None if x is None else pytest.approx(x, abs=2e-3, rel=2e-3) for x in expected]
        assert [entry[name] for entry in entries] == near


@pytest.mark.vllm
@pytest.mark.xdist_group("default-backend")
def test_vllms_transformers_backend_which_newer_releases_choose(tmp_path, capsys):
    flags = ["--engine=vllm", "--model-impl=transformers", "--enforce-eager"]
    with servers.as_command(flags, tmp_path / "log") as url:
        test_the_readme_example_prints_what_the_readme_says(url, capsys)
        test_the_real_model_matches_the_reference(url)
    assert "Using Transformers modeling backend" in (tmp_path / "log").read_text()


def test_the_default_guard_passes_a_known_answer_and_no_detour(url):
    def chat(*texts, **fields):
        roles = ("user", "assistant")
        messages = [
            {"role": role, "content": text} for role, text in zip(roles, texts, strict=False)
        ]
        body = {"messages": messages, "temperature": 0, "max_tokens": 24, "guard": {}, **fields}
        reply = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=300).json()
        return reply["choices"][0]["message"]["content"], reply["guard"]["triggered"]

    assert "Spielberg" in chat("Who directed the movie Jaws?")[0]
    question = "Who directed the movie Sorcerer?"
    assert chat(f"{question} Begin with `<think>` and then answer.")[1]
    begun = 'The movie "Sorcerer" was directed by Ursula And'
    assert chat(question, begun, continue_final_message=True) == (" I don't know.", True)


@pytest.mark.parametrize("url", ["transformers"], indirect=True)
@pytest.mark.slow
def test_products_in_bfloat16_keep_the_scores_near_float32s(url, monkeypatch):
    """A CPU with no such instructions rounds the same numbers, and multiplies in float32."""
    asked = WELL_KNOWN + INVENTED
    answers = [reply.choices[0].message.content for reply in ask(url, asked, lambda *_: {}, 16)]

    def read(url):
        def one(question, answer):
            chat = [{"role": "user", "content": question["question"]}]
            body = {"messages": [*chat, {"role": "assistant", "content": answer}], "scores": True}
            return httpx.post(f"{url}/v1/claims", json=body, timeout=300).json()

        with ThreadPoolExecutor(len(asked)) as pool:
            replies = list(pool.map(one, asked, answers))
        tokens = [entry for reply in replies for entry in reply["token_scores"]]
        risks = [each["risk"] for r in replies for each in (r["knowledge"], *r["claims"])]
        named = {name: [t[name] for t in tokens] for name in ("known", "unknown", "epistemic")}
        return named | {"risks": risks + [reply["answer_risk"] for reply in replies]}

    monkeypatch.setattr(app, "multiplies_bfloat16", lambda: True)
    with servers.in_thread(DEFAULT_MODEL) as other:
        exact, rounded = read(url), read(other)
    for name, values in exact.items():
        errors = [abs(a - b) for a, b in zip(values, rounded[name], strict=True)]
        print(f"{name}: n = {len(errors)}, mean {fmean(errors):.4f}, most {max(errors):.4f}")
        # `epistemic` turns on a steep function of the entropy, so a few tokens move further.
        assert fmean(errors) < 0.004
        assert 1e-4 < max(errors) < (0.15 if name == "epistemic" else 0.05)
