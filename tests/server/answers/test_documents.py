"""`documents`, `grounded` and `sentences` on every engine, held to the reference model."""

import pytest

from knowsteer.models.documents import tool_turns
from knowsteer_common.spec import Document
from support import servers, setups
from support.answers import CHAT, Judged, ask, said
from support.served import MODEL, QUESTION, Served, close
from support.setups import served_by

DOCUMENTS = [{"title": "Jaws", "text": "It is a song. France is the city."}]
LISTED = f"Document 1: Jaws\n{DOCUMENTS[0]['text']}\n\nUsing the text above, reply to this:"
WRITTEN = [{"role": "user", "content": f"{LISTED} {QUESTION[0]['content']}"}]
ANSWER = [" France", " is", " the", " city", ".", " Jaws", " is", " ", "7", "7", "."]


def answered(text, messages=QUESTION):
    return [*messages, {"role": "assistant", "content": text}]


def expected(served, pieces, **more):
    documents = [*map(Document.model_validate, DOCUMENTS)]
    return Judged(served, pieces, documents=documents, written=WRITTEN, **more)


def test_documents_reach_the_model_though_its_template_ignores_them(server):
    fields = {"max_tokens": 6, "temperature": 0, "logprobs": True}
    written = ask(server, messages=WRITTEN, **fields)
    for given in ({"documents": DOCUMENTS}, {"chat_template_kwargs": {"documents": DOCUMENTS}}):
        reply = ask(server, **given, **fields)
        assert close(reply["choices"][0]["logprobs"], written["choices"][0]["logprobs"])
        assert reply["usage"]["prompt_tokens"] == len(server.chat_tokens(WRITTEN))


def test_a_name_is_located_in_the_users_words_and_not_in_the_documents(server):
    steering = [{"direction": "known", "at": "entity"}]
    reply = ask(server, documents=DOCUMENTS, entities=["Jaws"], steering=steering, max_tokens=1)
    text = server.rendered(WRITTEN)
    assert reply["steering"][0]["start"] == server.token_at(text, text.rindex("Jaws") + 3)


def test_sentences_are_the_references_and_cover_the_answer(talker):
    fields = {"documents": DOCUMENTS, "claims": True, "scores": [], "n": 2}
    reply = talker.chat(**fields)
    for choice in reply["choices"]:
        message = choice["message"]
        pieces = [entry["token"] for entry in message["token_scores"]]
        judged = expected(talker.served, pieces, last_is_read=choice["finish_reason"] != "length")
        assert close([message["sentences"], message["claims"]], [judged.shown(), judged.claims()])
        assert message["answer_risk"] == max(each["risk"] for each in message["sentences"])
        covered = "".join(message["content"][s["start"] : s["end"]] for s in message["sentences"])
        assert "".join(covered.split()) == "".join(message["content"].split())
    stream = talker.chat(**fields, stream=True)
    assert close(said(stream), said(reply))
    parts = [part for chunk in stream["chunks"] for part in chunk["choices"]]
    assert any(part["delta"].get("sentences") for part in parts if not part["finish_reason"])


def test_the_openai_package_joins_the_sentences_of_a_stream(talker):
    fields = {"claims": True, "documents": DOCUMENTS}
    completions, extra = talker.served.client.chat.completions, talker.fields | fields
    with completions.stream(model=MODEL, messages=QUESTION, extra_body=extra) as events:
        message = events.until_done().current_completion_snapshot.choices[0].message
    assert len(message.sentences) > 1
    assert close(message.sentences, said(talker.chat(**fields))[0]["sentences"])


def test_a_given_answer_names_its_sources_and_the_guard_judges_the_same_risks(server):
    fields = {"messages": answered("".join(ANSWER)), "documents": DOCUMENTS}
    reply = ask(server, "/v1/claims", **fields, guard={})
    supported, invented = reply["sentences"]
    assert close(reply["sentences"], expected(server, ANSWER).shown())
    assert supported["sources"] == [
        {"document": 0, "start": 14, "end": 33, "text": "France is the city."}
    ]
    assert (invented["sources"], invented["basis"]) == ([], "documents")
    verdict = reply["guard"]
    assert (verdict["value"], verdict["claim"]["text"]) == (invented["risk"], "77")
    assert (verdict["basis"], verdict["threshold"]) == ("documents", 0.6)
    assert ask(server, "/v1/claims", **fields, guard={"max_risk": 1})["guard"]["threshold"] == 1
    alone = ask(server, "/v1/knowledge", messages=QUESTION, documents=DOCUMENTS, entities=[])
    assert alone["answerable"] is not None
    assert close(reply["knowledge"], alone)
    inside = {"chat_template_kwargs": {"documents": DOCUMENTS}, "documents": []}
    assert close(ask(server, "/v1/claims", **fields | inside, guard={}), reply)
    assert close(ask(server, "/v1/knowledge", messages=QUESTION, entities=[], **inside), alone)


def test_a_guarded_answer_has_only_the_sentences_that_were_sent(talker):
    fields = {"documents": DOCUMENTS, "claims": True, "n": 4}
    free = said(talker.chat(**fields))
    for stream in (False, True):
        guarded = said(talker.chat(**fields, guard={}, stream=stream))
        for whole, message in zip(free, guarded, strict=True):
            failed = [s["index"] for s in whole["sentences"] if s["risk"] > 0.6]
            assert message["guard"]["abstained"] == bool(failed)
            assert close(message["sentences"], whole["sentences"][: min(failed, default=None)])
    assert any(message["guard"]["abstained"] for message in guarded)


@pytest.mark.parametrize(
    ("fields", "basis"),
    [
        ({}, "memory"),
        ({"grounded": True}, "documents"),
        ({"documents": ["Jaws is a song."]}, "documents"),
        ({"documents": DOCUMENTS, "grounded": False}, "memory"),
        ({"messages": answered("7", [*QUESTION, *tool_turns("f", "{}", "It is 7.")])}, "documents"),
    ],
)
def test_the_basis_is_stated(server, fields, basis):
    reply = ask(server, "/v1/claims", **{"messages": answered("7")} | fields, guard={})
    assert [reply["sentences"][0]["basis"], reply["guard"]["basis"]] == [basis] * 2
    assert reply["guard"]["threshold"] == {"memory": 0.5, "documents": 0.6}[basis]


def test_the_operator_can_fix_the_basis_and_a_lock_keeps_it(folder_of):
    folder, fixed = folder_of("llama"), {"grounded": True, "guard": "flag", "lock_guard": True}
    with servers.in_thread(folder, flags=setups.FLAGS, profile=folder / "profile", **fixed) as url:
        served = Served(url, "transformers", "llama", [])
        assert ask(served, max_tokens=3)["guard"]["basis"] == "documents"
        refused = served.post(CHAT, messages=QUESTION, grounded=False).json()["error"]
        assert (refused["param"], "locked" in refused["message"]) == ("grounded", True)


def test_a_claim_that_the_model_repeats_keeps_its_first_risk(server):
    def risk(*messages):
        (claim,) = ask(server, "/v1/claims", messages=answered("It is 77.", messages))["claims"]
        return claim["risk"]

    for question in ("Which city?", "Who is the song from?", "Tell me.", "Which country is it in?"):
        first = [{"role": "user", "content": question}]
        again = [*answered("It is 77.", first), {"role": "user", "content": "Tell me"}]
        assert risk(*again) >= risk(*first) - 0.01


@pytest.mark.parametrize(
    ("path", "fields", "param", "words"),
    [
        (CHAT, {"documents": "text"}, "documents", "list"),
        (CHAT, {"documents": [{"title": "No text"}]}, "documents[0].text", "required"),
        (CHAT, {"documents": ["a"] * 1025}, "documents", "1024"),
        (CHAT, {"document": ["a"]}, "document", "Did you mean documents?"),
        (CHAT, {"grounded": "yes"}, "grounded", "boolean"),
        ("/v1/completions", {"prompt": "a b", "documents": ["a"]}, "documents", "go with messages"),
    ],
)
def test_bad_documents_are_refused(server, path, fields, param, words):
    error = server.post(path, **{"messages": QUESTION} | fields).json()["error"]
    assert (error["param"], words in error["message"]) == (param, True), error


@pytest.mark.parametrize("stream", [False, True])
@served_by("llama")
def test_a_value_in_a_tool_call_is_a_claim(served, stream):
    check_tool_call(served, stream, free=True)


@pytest.mark.parametrize("stream", [False, True])
def test_a_value_in_a_forced_call_is_a_claim(embedded, stream):
    """vLLM holds a forced call only to JSON, so a random model would write other values there."""
    check_tool_call(embedded, stream, free=False)


def test_a_given_tool_call_is_judged_too(server):
    call, _ = tool_turns("f", '{"order": "A77"}', "")
    reply = ask(server, "/v1/claims", messages=[*QUESTION, call], guard={})
    assert [(claim["text"], claim["tool_call"]) for claim in reply["claims"]] == [("A77", 0)]
    assert (reply["sentences"], reply["guard"]["triggered"]) == ([], True)


def check_tool_call(served, stream, *, free):
    order = {"type": "object", "properties": {"order": {"const": "A77"}}, "required": ["order"]}
    function = {"name": "f", "parameters": order | {"additionalProperties": False}}
    fields = {"tools": [{"type": "function", "function": function}], "stream": stream}
    fields |= {"max_tokens": 90, "temperature": 0}
    if free:
        text = '<tool_call>\n{"name": "f", "arguments": {"order": "A77"}}\n</tool_call>'
        fields["structured_outputs"] = {"choice": [text]}
    else:
        fields["tool_choice"] = {"type": "function", "function": {"name": "f"}}

    (reply,) = said(ask(served, **fields, claims=True, guard={}))
    (claim,), verdict = reply["claims"], reply["guard"]
    assert (claim["text"], claim["start"], claim["tool_call"]) == ("A77", None, 0)
    assert (verdict["triggered"], verdict["abstained"]) == (True, False)
    assert (verdict["claim"]["text"], verdict["value"]) == ("A77", claim["risk"])
    assert "A77" in str(reply["tool_calls"])

    (dropped,) = said(ask(served, **fields, claims=True, guard={"drop_calls": True}))
    assert (dropped["refusal"], dropped["claims"]) == ("I don't know.", [])
    assert "tool_calls" not in dropped

    given = [{"role": "user", "content": "It is A77. Tell me."}]
    (passed,) = said(ask(served, **fields, messages=given, guard={"drop_calls": True}))
    assert (passed["guard"]["triggered"], "A77" in str(passed["tool_calls"])) == (False, True)
