"""Steering and scores over HTTP, held to the reference on every family and both engines."""

import numpy as np
import pytest

from support import tiny
from support.served import MODEL, QUESTION, TOLERANCE, close

VECTOR = np.random.default_rng(1).normal(size=tiny.D_MODEL).tolist()
PROMPT = np.random.default_rng(2).integers(3, tiny.VOCABULARY, 21).tolist()
ALL = list(range(tiny.N_LAYERS))
SCORES = [
    "known",
    "unknown",
    "epistemic",
    "entropy",
    "jump/3",
    "topk/5",
    "profile:1/7",
    "unknown_latent",
    "gated",
    "jump/top:4",
    "topk/top:9",
]


def step(op, layers, start=0, end=None, **rest):
    return {"op": op, "layers": layers, "start": start, "end": end, **rest}


# Each request item beside the receipt that it must give on PROMPT.
CASES = {
    "the profile's latents": [
        ({"direction": "unknown_latent"}, step("add", [1], direction="unknown_latent", alpha=5.0)),
        (
            {"sae": "profile:1", "latent": 20, "op": "clamp", "value": 3},
            step("clamp", [1], sae="profile:1", latent=20, value=3.0),
        ),
    ],
    "direction": [
        ({"direction": "unknown"}, step("add", [1], 20, 21, direction="unknown", alpha=6.0))
    ],
    "negative strength on the prompt": [
        (
            {"direction": "known", "strength": -1.5, "at": "prompt", "layers": [2, 0]},
            step("add", [0, 2], 0, 21, direction="known", alpha=-6.0),
        )
    ],
    "vector on generated tokens": [
        (
            {"vector": VECTOR, "alpha": 5, "layers": [1], "at": "generated"},
            step("add", [1], 21, vector=True, alpha=5.0),
        )
    ],
    "random on a span into the completion": [
        (
            {"random": 7, "alpha": 5, "layers": "all", "at": {"start": 14, "end": 23}},
            step("add", ALL, 14, 23, random=7, alpha=5.0),
        )
    ],
    "latent": [
        (
            {"sae": "topk", "latent": 5, "alpha": 4},
            step("add", [0], sae="topk", latent=5, alpha=4.0),
        )
    ],
    "ablate two": [
        (
            {"direction": name, "op": "ablate", "layers": "all", "at": "all"},
            step("ablate", ALL, direction=name),
        )
        for name in ("known", "unknown")
    ],
    "clamp": [
        (
            {"direction": "spare", "op": "clamp", "value": 9},
            step("clamp", [2], direction="spare", value=9.0),
        )
    ],
    "add, then clamp two latents": [
        (
            {"sae": "jump", "latent": 3, "alpha": 3},
            step("add", [1], sae="jump", latent=3, alpha=3.0),
        ),
        *(
            (
                {"sae": "jump", "latent": latent, "op": "clamp", "value": 4},
                step("clamp", [1], sae="jump", latent=latent, value=4.0),
            )
            for latent in (3, 8)
        ),
    ],
    "orthogonalize": [
        (
            {"direction": "unknown", "op": "orthogonalize"},
            step("orthogonalize", ALL, direction="unknown"),
        )
    ],
    "orthogonalize two at different layers, and add": [
        (
            {"direction": "known", "op": "orthogonalize", "layers": [0, 1]},
            step("orthogonalize", [0, 1], direction="known"),
        ),
        (
            {"direction": "unknown", "op": "orthogonalize", "layers": [1, 2]},
            step("orthogonalize", [1, 2], direction="unknown"),
        ),
        ({"random": 1, "alpha": 3, "layers": [0]}, step("add", [0], random=1, alpha=3.0)),
    ],
}


@pytest.mark.parametrize("case", CASES)
def test_steering_matches_the_reference(every_server, case):
    items, receipt = zip(*CASES[case], strict=True)
    choice = every_server.run(PROMPT, items, scores=SCORES, prompt_scores=True)["choices"][0]
    assert choice["steering"] == [*every_server.edits, *receipt]
    assert len(choice["knowledge"]["prompt_scores"]) == len(PROMPT)
    assert set(SCORES) < choice["token_scores"][0].keys()
    every_server.check(PROMPT, choice, items)

    plain = every_server.run(PROMPT)["choices"][0]
    moved = np.subtract(choice["logprobs"]["token_logprobs"], plain["logprobs"]["token_logprobs"])
    assert np.abs(moved).max() > 10 * TOLERANCE


def test_ablation_ignores_length_and_repetition_and_zeroes_skewed_directions(server):
    tensors = server.reference.profile.tensors
    doubt = tensors["doubt"]

    def run(*vectors):
        items = [{"vector": v.tolist(), "op": "ablate", "layers": "all"} for v in vectors]
        choice = server.run(PROMPT, items)["choices"][0]
        server.check(PROMPT, choice, items)
        return choice["logprobs"]["token_logprobs"]

    once = run(doubt)
    assert close(run(10 * doubt), once)
    assert close(run(doubt, doubt), once)
    skewed = doubt + tensors["name"]
    assert close(run(doubt, skewed), run(skewed, doubt))
    assert not close(run(doubt, skewed), once)


def test_unsteered_matches_the_reference(every_server):
    assert len(PROMPT) > 2 * tiny.WINDOW
    every_server.check(PROMPT, every_server.run(PROMPT, count=12)["choices"][0])


@pytest.mark.parametrize("at", [None, "entity", "entity_onward", "prompt_end"])
def test_positions_in_a_chat(every_server, at):
    server, text = every_server, every_server.rendered()
    tokens = server.chat_tokens()
    name, closing = (server.token_at(text, text.index("Jaws?") + offset) for offset in (3, 5))
    span = {"entity": (name, name + 1), "prompt_end": (closing, len(tokens))}.get(
        at, (name, len(tokens))
    )
    extra = {"entities": ["Jaws"], "steering": [{"direction": "unknown", "at": at}], "scores": True}
    reply = server.chat(extra=extra, logprobs=True, max_tokens=1)

    assert reply.usage.prompt_tokens == len(tokens)
    assert reply.steering == [
        *server.edits,
        step("add", [1], *span, direction="unknown", alpha=6.0),
    ]
    run = server.reference.run(tokens, reply.steering)
    assert close(reply.choices[0].logprobs.content[0].logprob, float(run.logprobs[-1].max()))
    scores = {key: server.reference.score(key, run, name) for key in ("known", "unknown", "keen")}
    assert close(reply.knowledge["entities"], [{"text": "Jaws", **scores}])


def test_a_prompt_has_at_most_one_bos(every_server):
    extra = {"prompt_scores": True}
    chat = every_server.chat(extra=extra).knowledge
    raw = every_server.complete("Who", extra=extra).choices[0].knowledge
    for knowledge in (chat, raw):
        tokens = [entry["token"] for entry in knowledge["prompt_scores"]]
        assert tokens.count(tiny.BOS) == (every_server.family == "gemma2")


def test_a_span_in_a_raw_prompt_counts_the_callers_characters(every_server):
    prompts = ["See Jaws now", "The Nile, too"]
    reply = every_server.complete(
        prompts, extra={"entities": [{"start": 4, "end": 8}], "scores": True}
    )
    assert [choice.knowledge["entities"][0]["text"] for choice in reply.choices] == ["Jaws", "Nile"]


def test_edits_made_at_load_are_in_every_receipt(every_server):
    assert every_server.chat().model_dump().get("steering", []) == every_server.edits


def test_entity_is_never_found_in_the_template(server):
    messages = [
        {
            "role": "user",
            "content": [{"type": "text", "text": t} for t in ("Hello.", "An assistant?")],
        }
    ]
    text = server.rendered([{"role": "user", "content": "Hello.\nAn assistant?"}])
    steering = [{"direction": "unknown", "at": "entity"}]
    for entity in ("assistant", {"message": 0, "start": 10, "end": 19}):
        reply = server.chat(messages, extra={"entities": [entity], "steering": steering})
        assert reply.steering[0]["start"] == server.token_at(text, text.index("assistant?") + 8)
    assert "Paris" in text
    response = server.post("/v1/chat/completions", messages=messages, entities=["Paris"])
    assert (response.status_code, response.json()["error"]["param"]) == (400, "entities[0]")


def test_each_entity_has_its_own_receipt_item(server):
    extra = {"entities": ["Paris", "Jaws"], "steering": [{"direction": "unknown", "at": "entity"}]}
    text = "Jaws in Paris?"
    receipt = server.complete(text, extra=extra).choices[0].steering
    assert [item["start"] for item in receipt] == [
        server.token_at(text, 3),
        server.token_at(text, 12),
    ]


def test_a_preset_is_a_model_name(server):
    name = f"{MODEL}:cautious"
    assert [model.id for model in server.client.models.list()] == [MODEL, name]
    preset = server.chat(model=name, logprobs=True)
    spelled = server.chat(
        extra={"steering": [{"direction": "unknown", "strength": 2}]}, logprobs=True
    )
    assert (preset.model, preset.steering) == (name, spelled.steering)
    assert close(preset.choices[0].model_dump(), spelled.choices[0].model_dump())
    response = server.post("/v1/chat/completions", messages=QUESTION, model=f"{MODEL}:bold")
    assert response.status_code == 404
    assert name in response.json()["error"]["message"]


def test_a_layer_is_read_before_it_is_steered(server):
    def scores(steering):
        reply = server.run(PROMPT, steering, count=1, prompt_scores=True)
        return reply["choices"][0]["knowledge"]["prompt_scores"][-1]

    plain, steered = scores([]), scores([{"direction": "unknown", "at": "all", "strength": 3}])
    assert close([steered["known"], steered["unknown"]], [plain["known"], plain["unknown"]])
    assert not close(steered["epistemic"], plain["epistemic"])


def test_profile_route_says_what_can_be_named(server):
    profile = server.client.get("/profile", cast_to=object)
    assert profile["directions"]["unknown"] == {"layer": 1, "at": "entity_onward", "dose": 6.0}
    assert profile["readouts"]["known"] == {
        "calibrated": True,
        "read_at": "token",
        "layers": [0, 1],
    }
    assert profile["saes"]["topk"] == {"layer": 0, "n_latents": tiny.N_LATENTS, "calibrated": False}
