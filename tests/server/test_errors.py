"""Bad requests get OpenAI's error body, naming the field, before any streamed byte."""

import httpx
import openai
import pytest

from support import servers, tiny
from support.served import MODEL, QUESTION

CHAT = "/v1/chat/completions"


def steer(**item):
    return {"steering": [item]}


# The fields, the `param` at fault, and words that the message must hold.
BAD = [
    (steer(direction="unknwn"), "steering[0].direction", "known, spare, unknown"),
    (
        steer(direction="known", strenght=1),
        "steering[0]",
        "unknown key 'strenght'. Valid keys: alpha",
    ),
    (steer(direction="known", layers=[3]), "steering[0].layers", "0 to 2"),
    (steer(direction="known", layers=[-1]), "steering[0].layers", "0 to 2"),
    (steer(direction="known", at="entity"), "steering[0].at", "needs entities"),
    (steer(direction="known", at="start"), "steering[0].at", "'prompt_end'"),
    (steer(direction="known", op="orthogonalize", at="all"), "steering[0]", "no 'at'"),
    (steer(direction="known", at={"start": 200, "end": 201}), "steering[0].at", "reach only"),
    (steer(sae="profile:1", latent=4, alpha=1), "steering[0].latent", "only latents 7, 3, 20"),
    ({"scores": ["profile:1/top:2"]}, "scores[0]", "Load the whole SAE"),
    (steer(direction="spare"), "steering[0].alpha", "no calibrated dose"),
    (steer(vector=[1.0], alpha=1, layers=[0]), "steering[0].vector", "needs 64 numbers; got 1"),
    (steer(vector=[0] * 64, alpha=1, layers=[0]), "steering[0].vector", "all zeros"),
    (steer(random=1, alpha=1), "steering[0].layers", "no home layer"),
    (steer(sae="nope", latent=0, alpha=1), "steering[0].sae", "jump, profile:1, topk"),
    (steer(sae="jump", latent=48, alpha=1), "steering[0].latent", "0 to 47"),
    (steer(sae="topk", latent=0, op="clamp", value=1), "steering[0].op", "TopK"),
    ({"steering": [{"direction": "known"}] * 17}, "steering", "at most 16"),
    (
        {"steering": [{"random": i, "op": "orthogonalize"} for i in range(5)]},
        "steering",
        "4 orthogonalize",
    ),
    ({"scores": ["nope"]}, "scores[0]", "knowsteer calibrate"),
    ({"scores": ["jump/top:0"]}, "scores[0]", "1 to 48"),
    ({"scores": ["entropy"] * 17}, "scores", "at most 16"),
    ({"entities": ["Jaw"]}, "entities[0]", "whole words"),
    ({"entities": [{"message": 1, "start": 0, "end": 2}]}, "entities[0]", "0 to 0"),
    ({"entities": "Jaws"}, "entities", "'auto'"),
    ({"guard": {"action": "block"}}, "guard.action", "'flag', 'abstain', 'steer' or 'retry'"),
    ({"guard": {"action": "flag", "max_risk": 2}}, "guard.max_risk", "equal to 1"),
    ({"guard": {"action": "flag", "locked": False}}, "guard", "Valid keys: action"),
    ({"scores": True, "echo": True}, "echo", "prompt_scores"),
    ({"scores": True, "use_beam_search": True}, "use_beam_search", "beam search"),
]


@pytest.mark.parametrize(("fields", "param", "words"), BAD, ids=[f"{p} {w}" for _, p, w in BAD])
def test_a_bad_field_is_named_before_the_stream(server, fields, param, words):
    with pytest.raises(openai.BadRequestError) as caught:
        server.chat(extra=fields, stream=True)
    assert caught.value.param == param
    assert words in caught.value.body["message"]


@pytest.mark.parametrize(
    "body",
    [
        b"{",
        b"[]",
        b"[" * 10_000,
        b'{"messages": [{"role": "user", "content": "\\ud800"}]}',
        b'{"messages": [], "entities": ["a"]}',
        b'{"messages": [{"role": "user", "content": 5}], "steering": [{"direction": "known"}]}',
        b'{"messages": [{"role": "user", "content": "a"}], '
        b'"steering": [{"direction": "known", "alpha": NaN}]}',
    ],
    ids=lambda body: body[:60].decode(),
)
def test_a_malformed_body_is_a_400(server, body):
    response = httpx.post(
        server.url + CHAT, content=body, headers={"content-type": "application/json"}
    )
    assert response.status_code == 400
    assert response.json()["error"]["message"]


@pytest.mark.parametrize("extra", [None, {"scores": True}], ids=["plain", "scored"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("prompt", "max_tokens"),
    [
        ([5] * (tiny.CONTEXT + 1), 1),
        ([5] * tiny.CONTEXT, 1),
        ([5], tiny.CONTEXT + 1),
        ("a b " * 10_000, 1),
    ],
    ids=["over", "full", "the answer alone", "a long text"],
)
def test_a_prompt_past_the_context_has_openais_code(server, prompt, max_tokens, stream, extra):
    with pytest.raises(openai.BadRequestError, match=str(tiny.CONTEXT)) as caught:
        server.complete(prompt, max_tokens=max_tokens, stream=stream, extra=extra)
    assert caught.value.code == "context_length_exceeded"


def test_so_has_an_answer_that_cannot_fit_which_vllm_would_shorten(embedded):
    response = embedded.post("/v1/completions", prompt=[5] * 20, max_tokens=tiny.CONTEXT - 10)
    assert response.json()["error"]["code"] == "context_length_exceeded"


def test_only_that_error_has_the_code(server):
    long = [{"role": "user", "content": "a b " * tiny.CONTEXT}]
    for path in (CHAT, "/v1/knowledge"):
        assert server.post(path, messages=long).json()["error"]["code"] == "context_length_exceeded"
    error = server.post(CHAT, messages=QUESTION, temperature=-1).json()["error"]
    assert error["code"] != "context_length_exceeded"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("bad", [{"temperature": -1}, {"logprobs": 500}, {"model": "other"}])
def test_vllms_errors_are_the_same_with_and_without_our_fields(vllm, bad, stream):
    body = {"prompt": "a", "stream": stream, **bad}
    plain = vllm.post("/v1/completions", **body | {"stream": False})
    assert plain.json()["error"]["code"] == plain.status_code
    for ours in ({"scores": True}, {"guard": {"action": "abstain"}}):
        assert vllm.post("/v1/completions", **body, **ours).json() == plain.json()


def test_an_unknown_model_is_a_404(server):
    with pytest.raises(openai.NotFoundError, match="other"):
        server.chat(model="other")


@pytest.mark.parametrize(
    "parameter",
    [
        {"min_tokens": 3},
        {"structured_outputs": {"choice": ["a"]}},
        {"stering": []},
    ],
    ids=lambda parameter: next(iter(parameter)),
)
def test_the_embedded_engine_names_what_it_does_not_support(embedded, parameter):
    with pytest.raises(openai.BadRequestError) as caught:
        embedded.chat(extra=parameter)
    assert [caught.value.param] == list(parameter)


def test_the_embedded_engine_takes_parameters_that_change_nothing(embedded):
    idle = {"frequency_penalty": 0, "tools": [], "logit_bias": None, "user": "u", "store": False}
    assert embedded.chat(extra=idle).choices == embedded.chat().choices


@pytest.mark.parametrize("prompt", ["", [], [tiny.VOCABULARY], [-1], [1.5], [["a"]], 7], ids=str)
def test_the_embedded_engine_refuses_an_impossible_prompt(embedded, prompt):
    response = embedded.post("/v1/completions", prompt=prompt)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "prompt")


@pytest.mark.parametrize("path", ["/v1/messages", "/invocations", f"{CHAT}/batch"])
def test_other_routes_reject_the_fields(vllm, path):
    response = vllm.post(path, messages=QUESTION, input="Hi", steering=[{"direction": "known"}])
    assert (response.status_code, response.json()["error"]["param"]) == (400, "steering")


@pytest.mark.parametrize("fields", [{"steering": [{"direction": "known"}]}, {"scores": True}])
def test_beam_search_rejects_the_fields(vllm, fields):
    response = vllm.post(CHAT, messages=QUESTION, use_beam_search=True, n=2, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "use_beam_search")


def test_a_plan_cannot_be_smuggled_through_vllm_xargs(vllm):
    # The list has a ticket's form, and would end the worker if it were taken for one.
    for plan in ("plan", ["id", 0, "programs", "digest", 0]):
        smuggled = vllm.chat(extra={"vllm_xargs": {"knowsteer": plan}})
        assert smuggled.choices[0].message.content == vllm.chat().choices[0].message.content


def test_the_key_guards_all_but_health_and_metrics(folder_of):
    flags = [f"--served-model-name={MODEL}"]
    with servers.in_thread(folder_of("llama"), flags=flags, api_keys=["sesame"]) as url:
        paths = ("/health", "/metrics", "/v1/models", "/v1/profile", "/elsewhere")
        assert [httpx.get(url + path).status_code for path in paths] == [200, 200, 401, 401, 401]
        with pytest.raises(openai.AuthenticationError):
            openai.OpenAI(base_url=f"{url}/v1", api_key="wrong").models.list()
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="sesame")
        # A model with no profile still steers by vector.
        extra = {"steering": [{"random": 0, "alpha": 1, "layers": [0]}]}
        reply = client.chat.completions.create(
            model=MODEL, messages=QUESTION, max_tokens=1, extra_body=extra
        )
        assert reply.steering[0]["random"] == 0
