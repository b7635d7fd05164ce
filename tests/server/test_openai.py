"""The unmodified `openai` package against both engines."""

import numpy as np
import openai
import pytest

from support import tiny
from support.answers import saying
from support.served import MODEL, QUESTION, close, prompt_of, push

SCORED = {"scores": True, "steering": [{"direction": "unknown"}], "entities": ["Jaws"]}
SAMPLED = {"temperature": 1, "max_tokens": 40}


def joined(chunks, index=0):
    """A chat stream's text, scores and logprobs for one choice."""
    choices = [c for chunk in chunks for c in chunk.model_dump()["choices"] if c["index"] == index]
    return {
        "content": "".join(c["delta"]["content"] or "" for c in choices),
        "token_scores": [s for c in choices for s in c["delta"].get("token_scores", [])],
        "logprobs": [p for c in choices if c["logprobs"] for p in c["logprobs"]["content"]],
        "finish_reason": choices[-1]["finish_reason"],
    }


def whole(choice):
    choice = choice.model_dump()
    return {
        "content": choice["message"]["content"],
        "token_scores": choice["message"].get("token_scores", []),
        "logprobs": (choice["logprobs"] or {}).get("content", []),
        "finish_reason": choice["finish_reason"],
    }


def ending(server, start):
    """From this position on, the last layer is pushed onto the end token's own row."""
    head = server.reference.model.lm_head.weight[server.tokenizer.eos_token_id]
    vector = (head / server.reference.model.model.norm.weight).tolist()
    place = {"layers": [tiny.N_LAYERS - 1], "at": {"start": start, "end": 300}}
    return {"steering": [{"vector": vector, "alpha": 1e4, **place}]}


def assert_aligned(entries, text):
    assert "".join(entry["token"] for entry in entries) == text
    assert [entry["index"] for entry in entries] == list(range(len(entries)))
    assert all(text.startswith(entry["token"], entry["offset"]) for entry in entries)


def test_a_plain_chat_is_an_ordinary_response(server):
    tokens = server.chat_tokens()
    reply = server.chat(logprobs=True, top_logprobs=3)
    assert not {"steering", "knowledge"} & reply.model_dump().keys()
    assert "token_scores" not in reply.choices[0].message.model_dump()
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(tokens), 6)
    assert reply.choices[0].finish_reason == "length"
    greedy = server.reference.greedy(tokens, [], 6)
    assert reply.choices[0].message.content == server.tokenizer.decode(greedy).rstrip("\ufffd")
    top = [entry.logprob for entry in reply.choices[0].logprobs.content[0].top_logprobs]
    assert close(top, server.reference.run(tokens).logprobs[-1].topk(3).values.tolist())


def test_max_completion_tokens_wins_over_max_tokens(server):
    assert server.chat(max_tokens=9, max_completion_tokens=2).usage.completion_tokens == 2


def test_a_completion_may_give_its_limit_under_both_names(server):
    extra = {"max_completion_tokens": 3, "ignore_eos": True}
    assert server.complete([5, 6], max_tokens=3, extra=extra).usage.completion_tokens == 3


def test_two_limits_that_differ_are_refused(embedded):
    with pytest.raises(openai.BadRequestError, match="is 3, but max_tokens is 4"):
        embedded.complete([5, 6], max_tokens=4, extra={"max_completion_tokens": 3})


def test_an_assistant_turn_may_have_no_content(server):
    def chat(**said):
        return server.chat([*QUESTION, {"role": "assistant", **said}, *QUESTION], extra=SCORED)

    expected = whole(chat(content="").choices[0])
    assert close(whole(chat(content=None, refusal="No.").choices[0]), expected)


def test_each_listed_model_can_be_retrieved(server):
    listed = [model.id for model in server.client.models.list()]
    assert {MODEL, f"{MODEL}:cautious"} <= set(listed)
    assert [server.client.models.retrieve(name).id for name in listed] == listed
    with pytest.raises(openai.NotFoundError, match="a/b"):
        server.client.models.retrieve("a/b")


@pytest.mark.parametrize("steering", [None, push(0)], ids=["plain", "steered"])
@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_gives_the_prompts_logprobs(server, steering, max_tokens):
    prompts = [prompt_of(length, length) for length in (1, 17, 70)]
    options = {"echo": True, "logprobs": 1, "max_tokens": max_tokens}
    reply = server.complete(prompts, extra={"steering": steering}, **options)
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        run = server.reference.run(prompt, getattr(choice, "steering", [])).logprobs
        expected = [None, *(float(run[at, token]) for at, token in enumerate(prompt[1:]))]
        assert close(choice.logprobs.token_logprobs, expected + [float(run[-1].max())] * max_tokens)
        best = [max(top.values()) for top in choice.logprobs.top_logprobs[1 : len(prompt)]]
        assert close(best, run[:-1].max(-1).values.tolist())


def test_echo_begins_the_text_and_its_offsets_with_the_prompt(embedded):
    options = {"echo": True, "logprobs": 0, "extra": {"guard": {"on": "prompt", "action": "flag"}}}
    (choice,) = embedded.complete("Who directed", **options).choices
    assert choice.text == "Who directed" + embedded.complete("Who directed").choices[0].text
    spelled = zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True)
    assert all(choice.text.startswith(token, at) for token, at in spelled if token.isascii())
    chunks = embedded.complete("Who directed", stream=True, **options)
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text


def test_echo_lists_an_end_token_since_harnesses_cut_the_last_entry_off(server):
    reply = server.complete([5, 6], echo=True, logprobs=1, max_tokens=1, extra=ending(server, 1))
    assert reply.choices[0].finish_reason == "stop"
    assert len(reply.choices[0].logprobs.token_logprobs) == 3


def test_a_seed_repeats_and_choices_differ(server):
    def texts(seed):
        return [choice.message.content for choice in server.chat(seed=seed, n=3, **SAMPLED).choices]

    assert texts(1) == texts(1) != texts(50)
    assert len(set(texts(1))) == 3


@pytest.mark.parametrize(("temperature", "top_p"), [(0.5, 1.0), (1.0, 0.3)])
def test_samples_follow_the_tempered_nucleus(server, temperature, top_p):
    logprobs = server.reference.run([7, 8, 9]).logprobs[-1].sort(descending=True).values
    chances = (logprobs / temperature).softmax(0)
    kept = int((chances.cumsum(0) - chances < top_p).sum())
    reply = server.complete(
        [7, 8, 9],
        n=128,
        max_tokens=1,
        seed=0,
        logprobs=0,
        temperature=temperature,
        top_p=top_p,
        extra={"ignore_eos": True},
    )
    drawn = np.array([choice.logprobs.token_logprobs[0] for choice in reply.choices])
    assert drawn.min() > logprobs[kept - 1] - 1e-3
    weights = chances[:kept] / chances[:kept].sum()
    mean = float(weights @ logprobs[:kept])
    spread = float(weights @ (logprobs[:kept] - mean) ** 2) ** 0.5
    assert abs(drawn.mean() - mean) < 4 * spread / 128**0.5


def test_content_parts_equal_plain_content(server):
    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    assert server.chat(parts).choices[0].message.content == server.chat().choices[0].message.content


def test_continue_final_message(server):
    messages = [*QUESTION, {"role": "assistant", "content": "It was"}]
    extra = {"continue_final_message": True, "prompt_scores": True}
    reply = server.chat(messages, extra=extra | {"steering": [{"direction": "known"}]})
    prompt = "".join(entry["token"] for entry in reply.knowledge["prompt_scores"])
    assert prompt == server.rendered() + "It was"
    assert reply.steering[0]["start"] == reply.usage.prompt_tokens - 1
    plain = server.chat(messages, extra={"continue_final_message": True})
    assert plain.usage.prompt_tokens == reply.usage.prompt_tokens


def test_a_prompt_that_ends_inside_a_character_is_not_repeated(embedded):
    prompt = embedded.tokenizer.encode("Paris 🦈")[:-1]
    choice = embedded.complete(prompt, max_tokens=20, extra={"scores": True}).choices[0]
    assert choice.text
    assert "Paris" not in choice.text
    assert_aligned(choice.token_scores, choice.text)


def test_text_and_token_ids_are_the_same_prompt(server):
    text = "Who directed"
    as_text, as_ids = server.complete(text), server.complete(server.tokenizer.encode(text))
    assert as_text.choices[0].text == as_ids.choices[0].text != ""
    assert as_text.usage == as_ids.usage


@pytest.mark.parametrize("extra", [None, SCORED], ids=["plain", "scored"])
@pytest.mark.parametrize("seed", range(4))
def test_a_stream_joins_to_the_whole_response(server, extra, seed):
    options = {"n": 2, "seed": seed * 10, "logprobs": True, **SAMPLED}
    free = server.chat(extra=extra, **options).choices[0].message.content
    options["stop"] = [free[len(free) // 2 :][:3], "zq~"]
    reply = server.chat(extra=extra, **options)
    assert reply.choices[0].message.content == free[: free.index(options["stop"][0])]
    chunks = list(
        server.chat(extra=extra, stream=True, stream_options={"include_usage": True}, **options)
    )
    assert chunks[-1].usage.total_tokens == reply.usage.total_tokens
    for index, choice in enumerate(reply.choices):
        assert close(joined(chunks, index), whole(choice))
    if extra:
        assert close([chunks[0].knowledge, chunks[0].steering], [reply.knowledge, reply.steering])
        assert not any("steering" in chunk.model_dump() for chunk in chunks[1:])
        for choice in reply.choices:
            assert_aligned(choice.message.token_scores, choice.message.content)


def test_scores_ride_with_their_text_even_when_a_character_is_split(server):
    chunks = list(server.chat(extra=SCORED | {"ignore_eos": True}, stream=True, seed=0, **SAMPLED))
    deltas = [chunk.choices[0].delta for chunk in chunks[1:]]
    for delta in deltas:
        assert "".join(entry["token"] for entry in delta.token_scores) == delta.content
    assert all(delta.content for delta in deltas[:-1])
    entries = joined(chunks)["token_scores"]
    assert len(entries) == 40
    assert any(entry["token"] == "" for entry in entries[:-1])
    assert [entry["known"] is None for entry in entries] == [False] * 39 + [True]
    assert entries[-1]["epistemic"] is not None


@pytest.mark.parametrize("stream", [False, True])
def test_the_bytes_of_logprobs_rebuild_a_split_character(server, stream):
    assert len(server.tokenizer.encode("🎉")) > 1
    reply = server.chat(logprobs=True, stream=stream, extra=saying(server, "🎉 Paris é"))
    result = joined(list(reply)) if stream else whole(reply.choices[0])
    assert b"".join(bytes(each["bytes"]) for each in result["logprobs"]).decode() == "🎉 Paris é"


def test_the_stream_helper_accumulates_scores(server):
    options = {"model": MODEL, "messages": QUESTION, "seed": 3, "extra_body": SCORED, **SAMPLED}
    with server.client.chat.completions.stream(**options) as stream:
        final = stream.until_done().current_completion_snapshot
    reply = server.client.chat.completions.create(**options)
    assert close(whole(final.choices[0]), whole(reply.choices[0]))
    assert close([final.knowledge, final.steering], [reply.knowledge, reply.steering])


def test_scores_are_mirrored_into_logprobs(server):
    choice = server.chat(extra=SCORED, logprobs=True).choices[0]
    for name in ("known", "unknown", "epistemic"):
        mirrored = [getattr(entry, name) for entry in choice.logprobs.content]
        assert mirrored == [entry[name] for entry in choice.message.token_scores]


def test_streamed_completions_carry_the_fields_on_each_choice(server):
    options = {"n": 2, "seed": 5, "extra": SCORED, **SAMPLED}
    prompts = ["Jaws is", "Who directed Jaws?"]
    chunks = [c for k in server.complete(prompts, stream=True, **options) for c in k.choices]
    for choice in server.complete(prompts, **options).choices:
        own = [chunk for chunk in chunks if chunk.index == choice.index]
        assert close([own[0].knowledge, own[0].steering], [choice.knowledge, choice.steering])
        assert close([entry for chunk in own for entry in chunk.token_scores], choice.token_scores)
        assert all("".join(e["token"] for e in chunk.token_scores) == chunk.text for chunk in own)
        assert_aligned(choice.token_scores, choice.text)


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_cuts_text_and_scores_alike(server, stream):
    options = {"seed": 0, "extra": SCORED | {"ignore_eos": True}, **SAMPLED}
    free = server.chat(**options).choices[0].message
    # A stop string that starts inside one token and ends in a later one.
    inside = next(e for e in free.token_scores[3:] if len(e["token"]) > 1 and e["token"].isascii())
    cut = inside["offset"] + 1
    stop = free.content[cut : cut + len(inside["token"]) + 2]
    reply = server.chat(stop=stop, stream=stream, **options)
    result = joined(list(reply)) if stream else whole(reply.choices[0])
    assert (result["content"], result["finish_reason"]) == (free.content[:cut], "stop")
    expected = [*free.token_scores[: inside["index"]], inside | {"token": inside["token"][0]}]
    assert close(result["token_scores"], expected)


def test_the_end_token_finishes_a_choice_and_has_no_scores(server):
    reply = server.chat(extra=ending(server, len(server.chat_tokens()) + 1) | {"scores": True})
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("stop", 3)
    entries = reply.choices[0].message.token_scores
    assert all(None not in entry.values() for entry in entries)
    assert len(entries) == 2
