"""POST /v1/knowledge, and "entities": "auto"."""

import pytest

from knowsteer.artifacts.profile import Profile
from knowsteer.models.text import pieces_of
from knowsteer.scoring.finder import Region, find_names
from support import servers, tiny
from support.answers import Judged
from support.served import MODEL, QUESTION, Served, close

PATH, TEXT = "/v1/knowledge", " Tell me about the city, the song and the movie Jaws? "
CHAT = [*QUESTION, {"role": "assistant", "content": TEXT}, {"role": "user", "content": TEXT}]


def expected(served, tokens, region, messages=None):
    """The knowledge object, from the reference's forward pass."""
    reference, run = served.reference, served.reference.run(tokens)
    probes = reference.profile.manifest.finder.probes()
    odds = [
        [reference.logit(probe, run, at) if 0 < at < len(tokens) else 0 for probe in probes]
        for at in range(region.first, region.first + len(region.edges) + 1)
    ]
    entities = [
        {"text": name.text, **name.span.model_dump()}
        | {key: reference.score(key, run, name.last_token) for key in ("known", "unknown", "keen")}
        for name in find_names(region, odds)
    ]
    assert entities
    return {
        "risk": reference.score("risk", run, len(tokens) - 1),
        "answerable": messages and Judged(served, [], messages).judge.answerable,
        "entities": entities,
    }


def test_names_are_found_in_the_last_user_message(server):
    tokens, rendered = server.chat_tokens(CHAT), server.rendered(CHAT)
    last = server.token_at(rendered, rendered.rindex("?"))
    region = Region.ending(pieces_of(server.tokenizer, tokens)[: last + 1], TEXT, 2)
    for _ in ("fresh", "cached"):
        found = server.post(PATH, messages=CHAT).json()
        assert close(found, expected(server, tokens, region, CHAT))
    assert all(TEXT[each["start"] : each["end"]] == each["text"] for each in found["entities"])
    assert close(server.chat(CHAT, extra={"entities": "auto"}).knowledge, found)


def test_a_raw_prompt_is_searched_whole(server):
    tokens = server.tokenizer.encode(TEXT)
    region = Region.ending(pieces_of(server.tokenizer, tokens), TEXT)
    for prompt in (TEXT, tokens):
        assert close(server.post(PATH, prompt=prompt).json(), expected(server, tokens, region))


def test_prompt_scores_are_those_of_a_chat(server):
    found = server.post(PATH, messages=QUESTION, prompt_scores=True).json()["prompt_scores"]
    assert found[-1]["epistemic"] is not None
    assert close(found, server.chat(extra={"prompt_scores": True}).knowledge["prompt_scores"])


def test_prompt_scores_are_entropy_without_a_profile(folder_of):
    with servers.in_thread(folder_of("llama"), flags=[f"--served-model-name={MODEL}"]) as url:
        served = Served(url, "transformers", "llama", [])
        found = served.post(PATH, prompt=TEXT, entities=[], prompt_scores=True).json()
    assert found["prompt_scores"][-1]["entropy"] > 0


def test_found_names_serve_as_the_entities_of_steering(server):
    found = server.post(PATH, messages=CHAT).json()["entities"]
    spans = [{key: each[key] for key in ("message", "start", "end")} for each in found]
    fields = {"steering": [{"direction": "known", "at": "entity", "strength": 3}], "scores": True}
    auto, marked = (server.chat(CHAT, extra=fields | {"entities": e}) for e in ("auto", spans))
    assert len(auto.steering) == len(spans)
    assert (auto.steering, auto.usage.total_tokens) == (marked.steering, marked.usage.total_tokens)
    assert close(auto.choices[0].model_dump(), marked.choices[0].model_dump())
    assert spans[0].items() <= auto.knowledge["entities"][0].items()

    other = f"Who is it?{TEXT}"
    several = server.complete([TEXT, other], extra=fields | {"entities": "auto"}).choices
    alone = server.complete(other, extra=fields | {"entities": "auto"}).choices[0]
    assert several[0].steering != several[1].steering == alone.steering


def test_the_template_gets_its_variables_and_the_tools(server):
    options = {"chat_template_kwargs": {"enable_thinking": False}, "prompt_scores": True}
    options["tools"] = [{"type": "function", "function": {"name": "look"}}]
    found = server.post(PATH, messages=QUESTION, entities=["Jaws"], **options).json()
    prompt = "".join(entry["token"] for entry in found["prompt_scores"])
    assert prompt == f"<start>tool\nlook<end>\n{server.rendered()}In short:"
    assert close(found["risk"], server.post(PATH, prompt=prompt).json()["risk"])
    options |= {"tool_choice": "none", "entities": ["Jaws"]}
    assert close(server.chat(extra=options).knowledge, found)


def test_a_batch_is_its_prompts_one_by_one(server):
    alone = [server.post(PATH, messages=each).json() for each in (QUESTION, CHAT)]
    assert close(server.post(PATH, messages=[QUESTION, CHAT]).json()["data"], alone)
    batch = server.post(PATH, prompt=["a song", "a city"], entities=[["song"], ["a", "city"]])
    assert [len(each["entities"]) for each in batch.json()["data"]] == [1, 2]
    listed = server.post(PATH, messages=QUESTION, entities=["Jaws"]).json()
    assert close(listed, server.chat(extra={"entities": ["Jaws"], "scores": True}).knowledge)


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({}, 400, "exactly one of messages and prompt"),
        ({"prompt": "a", "steering": []}, 400, "unknown key 'steering'"),
        ({"prompt": ["a b", "c d"], "entities": ["b"]}, 400, "in prompt[1]: 'b' is not in"),
        ({"prompt": ["a", "b"], "entities": [["a"]]}, 400, "a list for each of 2"),
        ({"prompt": ["a"] * 257}, 400, "at most 256"),
        ({"prompt": [5] * 400}, 400, "320"),
        ({"messages": [{"role": "user", "content": 5}]}, 400, "content"),
        ({"prompt": "a", "tools": []}, 400, "goes with messages"),
        ({"prompt": "a", "model": "other"}, 404, "other"),
    ],
)
def test_a_bad_check_is_explained(server, body, status, words):
    response = server.post(PATH, **body)
    assert response.status_code == status
    assert words in response.json()["error"]["message"]


def test_a_profile_from_before_the_guard_says_what_it_lacks(folder_of):
    old, flags = "tests/steering/stored_profiles/format-2", [f"--served-model-name={MODEL}"]
    with servers.in_thread(folder_of("llama"), profile=old, flags=flags) as url:
        served = Served(url, "transformers", "llama", [])
        assert "--stages names" in served.post(PATH, messages=QUESTION).text
        assert served.post(PATH, messages=QUESTION, entities=[]).json()["risk"]
        guarded = served.post("/v1/chat/completions", messages=QUESTION, guard={"action": "flag"})
        assert "--stages guard" in guarded.text
        assert served.chat(extra={"guard": {"action": "flag", "max_risk": 0}}).guard["triggered"]


@pytest.mark.parametrize(("kept", "given"), [(["gated"], "gated"), ([], "entropy")])
def test_scores_true_always_gives_some(folder_of, tmp_path, kept, given):
    profile = tiny.profile(tiny.model("llama").config, str(folder_of("llama")))
    readouts = {name: profile.manifest.readouts[name] for name in kept}
    manifest = profile.manifest.model_copy(update={"readouts": readouts, "thresholds": {}})
    Profile(manifest, profile.tensors).save(tmp_path)
    flags = [f"--served-model-name={MODEL}"]
    with servers.in_thread(folder_of("llama"), profile=tmp_path, flags=flags) as url:
        served = Served(url, "transformers", "llama", [])
        entries = served.complete([5, 6], extra={"scores": True}).choices[0].token_scores
    assert entries[0].keys() == {"index", "token", "offset", given}
    served.check_scores(
        entries, served.reference.run([5, 6, *served.reference.greedy([5, 6], [], 5)]), 2
    )
