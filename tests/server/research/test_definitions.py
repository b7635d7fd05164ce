"""Directions and readouts that are defined while the server runs."""

import io
import zipfile

import numpy as np
import pytest

from knowsteer_server.http.research import definitions
from support import servers, setups, tiny
from support.served import TOLERANCE, Served, close, prompt_of
from support.setups import served_by

MINE = [{"direction": "mine"}]


@pytest.fixture(autouse=True)
def forgotten(request):
    """The servers are shared."""
    names = [name for name in ("server", "served", "embedded") if name in request.fixturenames]
    used = [request.getfixturevalue(name) for name in names]
    yield
    for server in used:
        for path in ("directions/mine", "readouts/mine", "readouts/other"):
            server.send("DELETE", f"/v1/{path}")


def numbers(seed, scale=1.0):
    return (np.random.default_rng(seed).normal(size=tiny.D_MODEL) * scale).tolist()


def put(server, path, **body):
    reply = server.send("PUT", f"/v1/{path}", **body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def check_steered(server, prompt, choice, vector):
    *edits, step = choice["steering"]
    raw = {key: value for key, value in step.items() if key != "direction"} | {"vector": True}
    server.check(prompt, choice | {"steering": [*edits, raw]}, [{"vector": vector}])


def probed(server, tokens, weight, layer, bias=0.0):
    stream = server.reference.run(tokens, server.edits).streams[layer].numpy()
    return (1 / (1 + np.exp(-(stream @ weight + bias)))).tolist()


def test_a_redefined_direction_never_meets_the_old_ones_blocks(server):
    prompt, cached = prompt_of(70, 18), []
    for seed in (1, 2, 1):
        said = put(server, "directions/mine", vector=numbers(seed), layer=0, dose=5)
        assert said == {"name": "mine", "layer": 0, "dose": 5, "at": "all"}
        reply = server.run(prompt, MINE, 3)
        assert reply["choices"][0]["steering"][0]["alpha"] == 5
        check_steered(server, prompt, reply["choices"][0], numbers(seed))
        cached.append((reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens"))
    assert server.engine != "vllm" or cached == [0, 0, 64]
    assert '"mine"' not in server.metrics()

    assert server.send("DELETE", "/v1/directions/mine").json() == {"name": "mine", "deleted": True}
    assert server.post("/v1/completions", prompt=[5], steering=MINE).status_code == 400
    assert server.send("DELETE", "/v1/directions/mine").status_code == 404


def test_contrast_pairs_give_the_mean_difference_at_the_last_token(server):
    sides = {"positive": ["I love it", "What a fine day"], "negative": ["I hate it"]}
    positive, negative = (
        np.mean([server.reference.run(server.tokenizer.encode(t)).streams[1][-1] for t in texts], 0)
        for texts in sides.values()
    )
    said = put(server, "directions/mine", layer=1, **sides)
    assert said["dose"] == pytest.approx(np.linalg.norm(positive - negative), rel=1e-3)
    choice = server.run([5, 6, 7], MINE, 3)["choices"][0]
    check_steered(server, [5, 6, 7], choice, (positive - negative).tolist())


@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_chats_and_texts_give_a_vector_for_each_layer(server, pooling):
    question, text = [{"role": "user", "content": "Tell me about rivers"}], "The song was written"
    answered = [*question, {"role": "assistant", "content": "The capital of France"}]

    def pooled(example):
        if isinstance(example, str):
            tokens = server.tokenizer.encode(example)
            own = range(1, len(tokens))
        else:
            tokens, said = server.chat_tokens(example), example[-1]["content"]
            start = server.token_at(rendered := server.rendered(example), rendered.rindex(said))
            own = range(start, start + len(server.tokenizer.tokenize(said)))
        if pooling == "last":
            own = [-1] if example == question else own[-1:]
        return np.array([stream[[*own]].mean(0) for stream in server.reference.run(tokens).streams])

    expected = ((pooled(answered) + pooled(text)) / 2 - pooled(question))[[0, 2]]
    sides = {"positive": [answered, text], "negative": [question]}
    said = put(server, "directions/mine", layers=[2, 0], pooling=pooling, **sides)
    assert said["doses"] == pytest.approx(np.linalg.norm(expected, axis=1), rel=1e-3)
    got = server.send("GET", "/v1/directions/mine").json()
    assert np.array(got.pop("vectors")) == pytest.approx(expected, abs=TOLERANCE)
    assert got == said
    steps = server.run([5, 6, 7], MINE, 1)["choices"][0]["steering"]
    assert [(s["layers"], s["alpha"]) for s in steps] == [
        *zip([[0], [2]], said["doses"], strict=True)
    ]


def test_any_direction_can_be_fetched(embedded):
    said = put(embedded, "directions/mine", vector=numbers(1), layer=0)
    assert embedded.send("GET", "/v1/directions/mine").json() == said | {"vector": numbers(1)}
    fitted = embedded.send("GET", "/v1/directions/known").json()
    assert fitted.pop("vector") == pytest.approx(embedded.reference.profile.vector("known"))
    assert fitted == {"name": "known", "layer": 0, "dose": 4.0, "at": "prompt_end"}
    missing = embedded.send("GET", "/v1/directions/none")
    assert (missing.status_code, "mine" in missing.text) == (404, True)


def check_readouts(server):
    """Layer 0 has no probe of the profile's. The other scores share a row with the new ones."""
    prompt, other = prompt_of(20, 4), numbers(9, 0.05)
    put(server, "readouts/other", weight=other, layer=2)
    for seed in (1, 2):
        put(server, "readouts/mine", weight=(weight := numbers(seed, 0.05)), bias=0.5, layer=0)
        scores = ["jump/3", "mine", "entropy", "other", "known", "topk/top:2"]
        choice = server.run(prompt, count=3, scores=scores, prompt_scores=True)["choices"][0]
        entries = [*choice["knowledge"]["prompt_scores"], *choice["token_scores"]]
        mine, others = ([entry.pop(name) for entry in entries] for name in ("mine", "other"))
        tokens = prompt + server.check(prompt, choice)[:-1]
        assert close(mine, [None, *probed(server, tokens, weight, 0, 0.5)[1:], None])
        assert close(others, [None, *probed(server, tokens, other, 2)[1:], None])


def test_a_readout_scores_as_its_probe_does(server):
    check_readouts(server)
    assert server.send("GET", "/v1/profile").json()["readouts"]["mine"]["layers"] == [0]
    usual = server.run([5, 6], count=2)["choices"][0]["token_scores"][0]
    assert "mine" not in usual


@served_by("qwen2")
def test_a_readout_reaches_each_tensor_parallel_worker(served):
    check_readouts(served)


@served_by("mistral")
def test_definitions_reach_each_data_parallel_worker(served):
    put(served, "directions/mine", vector=numbers(1), layer=1)
    put(served, "readouts/mine", weight=numbers(2, 0.05), layer=2)
    extra = {"steering": MINE, "scores": ["mine"], "ignore_eos": True}
    choices = served.complete([[5, 6, 7]] * 12, max_tokens=20, extra=extra).model_dump()["choices"]
    assert all(close(each["token_scores"], choices[0]["token_scores"]) for each in choices)
    assert choices[0]["text"] != served.complete([5, 6, 7], max_tokens=20).choices[0].text
    for engine in "01":
        assert f'vllm:num_requests_running{{engine="{engine}"' in served.metrics()


def test_a_running_request_keeps_what_it_began_with(server):
    put(server, "directions/mine", vector=numbers(1), layer=0)
    put(server, "readouts/mine", weight=numbers(2, 0.05), layer=1)
    extra = {"steering": MINE, "scores": ["mine"], "ignore_eos": True}
    options = {"max_tokens": 60 if server.log else 300, "extra": extra}
    whole = server.complete([5, 6, 7], **options).model_dump()["choices"][0]["token_scores"]
    with server.complete([5, 6, 7], stream=True, **options) as stream:
        chunks = [next(stream)]
        put(server, "directions/mine", vector=numbers(3), layer=2)
        assert server.send("DELETE", "/v1/readouts/mine").status_code == 200
        chunks += stream
    assert close([entry for each in chunks for entry in each.choices[0].token_scores], whole)


def test_a_guard_can_judge_a_readout_of_the_prompts_last_token(embedded):
    put(embedded, "readouts/mine", weight=numbers(1, 0.05), layer=1, read_at="prompt")
    value = probed(embedded, embedded.chat_tokens(), numbers(1, 0.05), 1)[-1]
    guard = {"on": "prompt", "action": "flag", "score": "mine"}
    for margin in (-2 * TOLERANCE, 2 * TOLERANCE):
        reply = embedded.chat(extra={"guard": guard | {"max_risk": value + margin}})
        assert reply.guard["triggered"] == (margin < 0)


PAIRS = {"positive": ["I love it"], "negative": ["I hate it"]}


@pytest.mark.parametrize("source", [{"vector": numbers(1), "layer": 1}, PAIRS | {"layers": "all"}])
def test_the_exported_profile_serves_the_same(embedded, folder_of, tmp_path, source):
    put(embedded, "directions/mine", at="prompt", **source)
    put(embedded, "readouts/mine", weight=numbers(2, 0.05), bias=-1, layer=2, read_at="previous")
    zipfile.ZipFile(io.BytesIO(embedded.send("GET", "/v1/profile.zip").content)).extractall(
        tmp_path
    )
    with servers.in_thread(folder_of("llama"), flags=setups.FLAGS, profile=tmp_path) as url:
        before, after = (
            each.run([5, 6, 7], MINE, scores=["mine", "known"])["choices"][0]
            for each in (embedded, Served(url, "transformers", "llama", []))
        )
    assert close(after, before)
    assert before["token_scores"][0]["mine"] is not None


VECTOR, WEIGHT = {"vector": numbers(0), "layer": 0}, {"weight": numbers(0), "layer": 0}


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("directions/unknown", VECTOR, 409, "keeps the name"),
        ("readouts/known", WEIGHT, 409, "keeps the name"),
        ("readouts/entropy", WEIGHT, 409, "keeps the name"),
        ("readouts/token", WEIGHT, 409, "keeps the name"),
        ("readouts/jump/3", WEIGHT, 400, "A name takes"),
        ("directions/" + "a" * 65, VECTOR, 400, "A name takes"),
        ("directions/a%20b", VECTOR, 400, "A name takes"),
        ("directions/mine", VECTOR | {"layer": 3}, 400, "no layer 3"),
        ("directions/mine", VECTOR | {"vector": [1.0]}, 400, f"needs {tiny.D_MODEL} numbers"),
        ("directions/mine", VECTOR | {"vector": [0] * tiny.D_MODEL}, 400, "no direction"),
        ("directions/mine", VECTOR | {"vector": [1e39] * tiny.D_MODEL}, 400, "vector[0]"),
        ("directions/mine", VECTOR | {"dose": 0}, 400, "dose"),
        ("directions/mine", VECTOR | {"file": "a.pt"}, 400, "unknown key"),
        ("directions/mine", VECTOR | {"positive": ["a"], "negative": ["b"]}, 400, "either"),
        ("directions/mine", {"layer": 0, "positive": ["a"]}, 400, "both positive and"),
        ("directions/mine", PAIRS | {"layer": 0, "negative": ["I love it"]}, 400, "no direction"),
        ("directions/mine", PAIRS | {"layer": 0, "negative": ["a"]}, 400, "attention sink"),
        ("directions/mine", PAIRS | {"layer": 0, "negative": [[{"role": 1}]]}, 400, "negative[0]"),
        ("directions/mine", PAIRS | {"layer": 0, "negative": [{"role": "user"}]}, 400, "list"),
        ("directions/mine", PAIRS | {"layers": [0, 3]}, 400, "no layer 3"),
        ("directions/mine", PAIRS, 400, "one of layer and layers"),
        ("directions/mine", VECTOR | {"pooling": "mean"}, 400, "not with vector"),
        ("directions/mine", {"layer": 0, "positive": ["a"] * 257, "negative": ["b"]}, 400, "256"),
        (
            "directions/mine",
            PAIRS | {"layer": 0, "negative": ["b c", "c " * 9000]},
            400,
            "in negative[1]",
        ),
        ("readouts/mine", WEIGHT | {"layer": -1}, 400, "no layer -1"),
        ("readouts/mine", {}, 400, "JSON object"),
    ],
)
def test_a_bad_definition_changes_nothing(embedded, path, body, status, words):
    before = embedded.send("GET", "/v1/profile").json()
    reply = embedded.send("PUT", f"/v1/{path}", **body)
    assert reply.status_code == status
    assert words in reply.json()["error"]["message"]
    assert embedded.send("GET", "/v1/profile").json() == before


def test_what_the_server_started_with_cannot_be_deleted(embedded):
    assert embedded.send("DELETE", "/v1/directions/unknown").status_code == 409
    assert embedded.send("DELETE", "/v1/readouts/risk").status_code == 409


def test_the_count_is_limited_but_a_name_can_be_redefined(embedded, monkeypatch):
    monkeypatch.setattr(definitions, "MAX_DEFINED", 1)
    for _ in range(2):
        put(embedded, "readouts/mine", **WEIGHT)
    assert "At most 1 readouts" in embedded.send("PUT", "/v1/readouts/other", **WEIGHT).text
