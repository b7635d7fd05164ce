"""`when`, held to the reference's unsteered scores on the last user message's own tokens."""

from dataclasses import replace

import openai
import pytest

from knowsteer.artifacts.profile import load_profile
from knowsteer_common.spec import Item
from support import servers, setups
from support.served import MODEL, QUESTION, TOLERANCE, Served, close, prompt_of, push

# The question's words are also in the system prompt and in an earlier turn.
SECOND_TURN = [
    {"role": "system", "content": "Is Paris in France?"},
    *QUESTION,
    {"role": "assistant", "content": "Is Paris in France?"},
    {"role": "user", "content": " Is Paris in France?\n"},
]
MARGIN = 10 * TOLERANCE


def own_tokens(server, messages):
    text, own = server.rendered(messages), messages[-1]["content"].strip()
    start = text.rindex(own)
    return range(server.token_at(text, start), server.token_at(text, start + len(own) - 1) + 1)


def highest(server, score, tokens, positions):
    run = server.reference.run(tokens, server.edits)
    values = (server.reference.score(score, run, position) for position in positions)
    return max(value for value in values if value is not None)


def said(reply):
    return reply.choices[0].model_dump()


@pytest.mark.parametrize("score", ["unknown", "jump/3", "epistemic", "entropy", "risk"])
def test_an_item_applies_only_if_the_unsteered_message_meets_its_condition(server, score):
    tokens = server.chat_tokens(SECOND_TURN)
    positions = [len(tokens) - 1] if score == "risk" else own_tokens(server, SECOND_TURN)
    value = highest(server, score, tokens, positions)

    def ask(*steering):
        return server.chat(SECOND_TURN, logprobs=True, extra={"steering": steering, "scores": True})

    # The first item moves every score, and the condition must not see that.
    (always,), (item,) = push(0), push(1)
    without, both = ask(always), ask(always, item)
    assert not close(said(without), said(both))
    for key, bound, met in [("above", -1, True), ("above", 1, False), ("below", 1, True)]:
        when = {"score": score, key: value + bound * MARGIN}
        reply = ask(always, item | {"when": when})
        outcome = {"when": when | {"value": value}, "applied": met}
        assert close(reply.steering, [both.steering[0], both.steering[1] | outcome])
        assert close(said(reply), said(both if met else without))


def test_an_unmet_condition_leaves_a_plain_answer_that_is_not_marked_or_counted(server):
    counted = 'knowsteer_steering_total{direction="random",op="add"}'
    before, extra = server.metric(counted), {"scores": True}
    unmet = {"steering": push(0, when={"score": "known", "below": 0})}
    reply, plain = server.chat(extra=extra | unmet), server.chat(extra=extra)
    assert close([said(reply), reply.knowledge], [said(plain), plain.knowledge])
    assert server.metric(counted) == before
    with server.chat(stream=True, extra=unmet) as stream:
        assert close(next(stream).steering, reply.steering)


def test_documents_are_not_the_users_words(server):
    text = "Tell me about rivers. " * 3
    listed = f"Document 1: Jaws\n{text.strip()}\n\nUsing the text above, reply to this:"
    written = [{"role": "user", "content": f"{listed} Who?"}]
    tokens, whole = server.chat_tokens(written), own_tokens(server, written)
    value = highest(server, "unknown", tokens, whole[-len(server.tokenizer.tokenize(" Who?")) :])
    assert highest(server, "unknown", tokens, whole) > value + MARGIN
    extra = {"documents": [{"title": "Jaws", "text": text.strip()}]}
    extra["steering"] = push(0, when={"score": "unknown", "above": 0})
    reply = server.chat([{"role": "user", "content": "Who?"}], extra=extra)
    assert close(reply.steering[0]["when"]["value"], value)


def test_each_raw_prompt_is_decided_alone_and_without_its_first_token(server):
    prompts = [prompt_of(length, length) for length in (2, 40)]
    values = [highest(server, "jump/3", each, range(1, len(each))) for each in prompts]
    assert abs(values[0] - values[1]) > MARGIN
    item = push(0, when={"score": "jump/3", "above": sum(values) / 2})
    *choices, alone = server.run([*prompts, [5]], item, 3)["choices"]
    for prompt, value, choice in zip(prompts, values, choices, strict=True):
        (step,) = choice["steering"]
        assert close([step["when"]["value"], step["applied"]], [value, value == max(values)])
        server.check(prompt, choice | {"steering": [step] if step["applied"] else []})
    assert (alone["steering"][0]["when"]["value"], alone["steering"][0]["applied"]) == (None, False)


def test_activations_are_steered_on_the_condition(server):
    prompt = {"prompt": prompt_of(9, 0), "layers": [2]}
    for key, steering in (("above", push(0)), ("below", [])):
        item = push(0, when={"score": "known", key: 0})
        got, expected = (server.activations(**prompt, steering=s)["0.2"] for s in (item, steering))
        assert got == pytest.approx(expected, abs=TOLERANCE)


@pytest.mark.parametrize("on", ["prompt", "answer"])
def test_the_guards_second_run_keeps_the_decision(embedded, on):
    steering = [*push(0, when={"score": "known", "below": 0})]
    steering += push(1, when={"score": "known", "above": 0})
    guard = {"on": on, "action": "steer", "max_risk": 0}
    reply = embedded.chat(extra={"steering": steering, "guard": guard})
    assert [step.get("applied") for step in reply.steering] == [False, True, None]


@pytest.mark.parametrize("entities", [["movie", "Jaws"], "auto"])
def test_a_score_of_names_is_read_on_the_entities(embedded, entities):
    extra = {"entities": entities, "scores": True}
    keen = [each["keen"] for each in embedded.chat(extra=extra).knowledge["entities"]]
    reply = embedded.chat(extra=extra | {"steering": push(0, when={"score": "keen", "above": 0})})
    assert close(reply.steering[0]["when"]["value"], max(keen))


@pytest.mark.parametrize("messages", [SECOND_TURN[:1], [{"role": "user", "content": " "}]])
def test_with_no_words_of_a_user_nothing_is_applied(embedded, messages):
    item = push(0, when={"score": "known", "below": 2})
    (step,) = embedded.chat(messages, extra={"steering": item}).steering
    assert (step["when"]["value"], step["applied"]) == (None, False)


def test_a_stored_preset_keeps_its_conditions(folder_of, tmp_path):
    items = [
        {"direction": "known", "when": {"score": "known", key: 0}} for key in ("above", "below")
    ]
    profile = load_profile(folder_of("llama") / "profile")
    presets = {"presets": {"gated": [Item(**item) for item in items]}}
    replace(profile, manifest=profile.manifest.model_copy(update=presets)).save(tmp_path)
    with servers.in_thread(folder_of("llama"), flags=setups.FLAGS, profile=tmp_path) as url:
        served = Served(url, "transformers", "llama", [])
        receipt = served.chat(model=f"{MODEL}:gated").steering
        assert close(receipt, served.chat(extra={"steering": items}).steering)
    assert [step["applied"] for step in receipt] == [True, False]


def test_only_a_condition_costs_a_pass(embedded):
    def steps(**when):
        before = embedded.metric("knowsteer_steps_total")
        embedded.complete([5, 6, 7], max_tokens=1, extra={"steering": push(0, **when) * 2})
        return embedded.metric("knowsteer_steps_total") - before

    assert [steps(), steps(when={"score": "known", "above": 0})] == [1, 2]


def test_the_guard_on_the_prompt_sees_the_messages_own_tokens(server):
    tokens = server.chat_tokens(SECOND_TURN)
    value = highest(server, "unknown", tokens, own_tokens(server, SECOND_TURN))
    at_end = highest(server, "unknown", tokens, [len(tokens) - 1])
    assert value > at_end + MARGIN
    guard = {"on": "prompt", "action": "abstain", "score": "unknown", "max_risk": at_end + MARGIN}
    verdict = server.chat(SECOND_TURN, extra={"guard": guard, "steering": push(0)}).guard
    assert close([verdict["triggered"], verdict["value"]], [True, value])


@pytest.mark.parametrize(
    ("when", "param", "words"),
    [
        ({"score": "known"}, "", "exactly one of above and below"),
        ({"score": "known", "above": 0, "below": 1}, "", "exactly one of above and below"),
        ({"score": "known", "above": 0, "value": 1}, "", "unknown key 'value'"),
        ({"score": "known", "above": "0"}, ".above", "number"),
        ({"score": "french", "above": 0}, ".score", "Valid readouts: "),
        ({"score": "jump/99", "above": 0}, ".score", "latents 0 to 47"),
        ({"score": "jump/top:2", "above": 0}, ".score", "one number"),
        ({"score": "keen", "above": 0}, ".score", "needs entities"),
    ],
)
def test_a_bad_condition_is_named(embedded, when, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        embedded.chat(stream=True, extra={"steering": push(0, when=when)})
    assert caught.value.param == f"steering[0].when{param}"
