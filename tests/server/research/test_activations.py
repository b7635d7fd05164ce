"""POST /v1/activations, against the reference."""

import httpx
import numpy as np
import pytest

from knowsteer_server.http.research import activations
from support import servers, tiny
from support.served import MODEL, QUESTION, TOLERANCE, prompt_of, push
from support.setups import served_by

LAYERS = range(3)


def steps_of(server, prompt, steering):
    """The receipt that a completion of this prompt gets."""
    return server.run(prompt, steering, 1)["choices"][0]["steering"]


def check(server, found, index, prompt, positions, steps=(), layers=LAYERS):
    run = server.reference.run(prompt, steps or server.edits)
    for layer in layers:
        assert found[f"{index}.{layer}"].dtype == np.float32
        expected = run.streams[layer][list(positions)].numpy()
        np.testing.assert_allclose(found[f"{index}.{layer}"], expected, 1e-4, TOLERANCE)
    if (key := f"{index}.entropy") in found:
        expected = [server.reference.score("entropy", run, at + 1) for at in positions]
        assert found[key] == pytest.approx(expected, abs=TOLERANCE)


def test_a_batch_of_chunked_prompts_gives_each_its_own_streams(server):
    prompts = [prompt_of(length, length) for length in (1, 15, 16, 17, 40)]
    found = server.activations(prompt=prompts, layers="all")
    assert found.keys() == {f"{index}.{layer}" for index in range(5) for layer in LAYERS}
    for index, prompt in enumerate(prompts):
        check(server, found, index, prompt, range(len(prompt)))


def test_chosen_positions_come_in_the_order_asked(server):
    prompts = [prompt_of(20, seed) for seed in range(4)]
    at = [[17, 0, -1, 17], {"start": 14, "end": 99}, "last", [3]]
    include = ["entropy", "positions", "tokens"]
    found = server.activations(prompt=prompts, layers=[2, 0], at=at, include=include)
    for index, positions in enumerate([[17, 0, 19, 17], range(14, 20), [19], [3]]):
        assert found[f"{index}.positions"].tolist() == [*positions]
        assert found[f"{index}.tokens"].tolist() == prompts[index]
        check(server, found, index, prompts[index], positions, layers=[0, 2])
    assert "0.1" not in found


def test_steering_and_the_prefix_cache_leave_the_streams_exact(server):
    prompt, late = prompt_of(70, 70), [66, 69]
    steering = [*push(0, at={"start": 33, "end": 68}), {"random": 3, "op": "orthogonalize"}]
    steps = steps_of(server, prompt, steering)  # That fills the cache with steered blocks.
    hits = server.metric("vllm:prefix_cache_hits_total")
    steered = server.activations(prompt=prompt, layers="all", at=late, steering=steering)
    check(server, steered, 0, prompt, late, steps)
    if server.engine == "vllm":
        servers.eventually(lambda: server.metric("vllm:prefix_cache_hits_total") >= hits + 64)
    for at in (late, [1, 69]):  # Cached blocks hold no streams, so the second runs again.
        plain = server.activations(prompt=prompt, layers="all", at=at)
        check(server, plain, 0, prompt, at)
    assert np.abs(plain["0.2"][-1] - steered["0.2"][-1]).max() > 0.1


def test_a_layer_is_read_before_it_is_steered(embedded):
    plain, steered = (
        embedded.activations(prompt=[5, 6, 7], layers=[1, 2], steering=steering)
        for steering in ([], push(1))
    )
    assert np.array_equal(plain["0.1"], steered["0.1"])
    assert not np.allclose(plain["0.2"], steered["0.2"], atol=0.1)


def test_a_chat_is_read_at_its_entity_and_its_closing(server):
    tokens, text = server.chat_tokens(), server.rendered()
    name = server.token_at(text, text.index("Jaws") + 3)
    closing = server.token_at(text, text.index("Jaws?") + 4) + 1
    found = server.activations(
        messages=[QUESTION] * 3,
        layers=[1],
        at=["entity", "entity_onward", "prompt_end"],
        entities=[["Jaws"], ["Jaws"], []],
    )
    wanted = [name], range(name, len(tokens)), range(closing, len(tokens))
    for index, positions in enumerate(wanted):
        check(server, found, index, tokens, positions, layers=[1])


def test_a_preset_steers(embedded):
    prompt = prompt_of(6, 0)
    found = embedded.activations(model=f"{MODEL}:cautious", prompt=prompt, layers="all")
    steps = steps_of(embedded, prompt, [{"direction": "unknown", "strength": 2}])
    check(embedded, found, 0, prompt, range(6), steps)


def check_another_server(served):
    prompts = [prompt_of(20, seed) for seed in range(3)]
    found = served.activations(prompt=prompts, layers="all", steering=push(0), include=["entropy"])
    for index, prompt in enumerate(prompts):
        check(served, found, index, prompt, range(20), steps_of(served, prompt, push(0)))


@served_by("qwen2")
def test_under_tensor_parallelism(served):
    check_another_server(served)


@served_by("mistral")
def test_under_data_parallelism(served):
    check_another_server(served)


@served_by("gemma2", engines=["transformers", "vllm_new", "gpu"])
def test_with_post_norms_and_edited_weights(served):
    check_another_server(served)


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"layers": [3]}, "layers", "no layer 3"),
        ({"layers": [1, 1]}, "layers", "twice"),
        ({"layers": None}, "layers", "list"),
        ({"at": [3]}, "at", "3 tokens has no position 3"),
        ({"at": [-4]}, "at", "no position -4"),
        ({"at": [2**70]}, "at[0]", "less than"),
        ({"at": [True]}, "at[0]", "integer"),
        ({"at": []}, "at", "at least 1"),
        ({"at": {"start": 3, "end": 5}}, "at", "past a prompt"),
        ({"at": "generated"}, "at", "'last'"),
        ({"at": "entity"}, "at", "needs entities"),
        ({"at": [[0], [1]]}, "at", "each of 1"),
        ({"entities": "auto"}, "entities", "list the names"),
        ({"include": ["logits"]}, "include[0]", "entropy"),
        ({"prompt": [[5], [tiny.VOCABULARY]]}, "prompt", "in prompt[1]"),
        ({"prompt": [[5]] * 257}, "prompt", "at most 256"),
        ({"prompt": []}, "prompt", "at least one"),
        ({"messages": QUESTION}, "messages", "exactly one"),
        ({"steering": [{"direction": "nope"}]}, "steering[0].direction", "Valid directions"),
        ({"at": [0] * 2**20, "layers": "all"}, "layers", "over 256 MiB"),
    ],
)
def test_a_bad_request_names_its_fault(embedded, body, param, words):
    reply = embedded.post("/v1/activations", **{"prompt": [5, 6, 7], "layers": [0]} | body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert words in reply.json()["error"]["message"]


@served_by("qwen3", engines=["transformers", "vllm", "gpu"])
def test_the_routes_are_absent_without_their_flag(served):
    replies = [
        served.post("/v1/activations", prompt=[5], layers=[0], steering=push(0)),
        served.send("PUT", "/v1/directions/mine", vector=[1.0] * tiny.D_MODEL, layer=0),
        served.send("DELETE", "/v1/readouts/mine"),
        served.send("GET", "/v1/profile.zip"),
    ]
    for reply in replies:
        assert reply.status_code == 404
        assert "--enable-research-api" in reply.json()["error"]["message"]
    assert served.send("GET", "/v1/profile").json()["research"] is None
    assert "/v1/activations" not in served.send("GET", "/openapi.json").json()["paths"]


def test_the_key_and_the_operators_rules_hold(folder_of, monkeypatch):
    monkeypatch.setattr(activations, "_IN_FLIGHT", 2 * tiny.D_MODEL * 4)  # One request's worth.
    folder, body = folder_of("llama"), {"prompt": [5, 6], "layers": [0]}
    settings = {"enable_research_api": True, "no_vectors": True, "guard": "abstain"}
    vector = {"vector": [1.0] * tiny.D_MODEL, "alpha": 1, "layers": [0]}
    with (
        servers.in_thread(folder, profile=folder / "profile", api_keys=["k"], **settings) as url,
        httpx.Client(base_url=f"{url}/v1", headers={"Authorization": "Bearer k"}) as keyed,
    ):
        routes = ["POST activations", "PUT directions/a", "DELETE readouts/a", "GET profile.zip"]
        for method, path in map(str.split, routes):
            assert httpx.request(method, f"{url}/v1/{path}", json=body).status_code == 401
        assert [keyed.post("activations", json=body).status_code for _ in range(2)] == [200, 200]
        assert (
            "no raw vectors" in keyed.post("activations", json=body | {"steering": [vector]}).text
        )
        reply = keyed.put("directions/a", json={"vector": vector["vector"], "layer": 0})
        assert (reply.status_code, "--no-vectors" in reply.text) == (403, True)
