import pytest
from hypothesis import given
from hypothesis import strategies as st

from knowsteer.models.chat import render_chat
from knowsteer.models.text import pieces_of
from knowsteer.steering.prompt import MarkedChat, MarkedMessage, find_mentions
from knowsteer.steering.rendered import last_user_tokens
from knowsteer_common.errors import RequestError
from support import tiny


@pytest.mark.parametrize(
    ("text", "name", "end"),
    [
        ("Rome, or Rome?", "Rome", 13),
        ("Rome and Romeo", "Rome", 4),
        ("Is C++ hard?", "C++", 6),
        ("Who wrote _Emma_?", "Emma", 15),
        ("Jaws's shark", " Jaws ", 4),
        ("東京はどこ", "東京", 2),
        ("a.c abc", "a.c", 3),
    ],
)
def test_an_entity_is_its_last_occurrence_as_whole_words(text, name, end):
    assert find_mentions([text], [name])[0].end == end


@pytest.mark.parametrize("name", ["Rom", "rome", "omeo", " "])
def test_part_of_a_word_is_not_an_entity(name):
    with pytest.raises(RequestError, match=r"entities\[0\]"):
        find_mentions(["Rome and Romeo"], [name])


def layout_of(tokenizer, messages, entities):
    marked = MarkedChat(messages, entities)
    pieces = pieces_of(tokenizer, render_chat(tokenizer, messages))
    text = "".join(pieces_of(tokenizer, render_chat(tokenizer, marked.messages)))
    return pieces, marked.layout(pieces, text)


words = st.lists(
    st.sampled_from(["user", "assistant", "\n", "é", "🦈", "Paris", "~1~"]), max_size=5
)


@given(st.sampled_from(["llama", "gemma2"]), words, words, words)
def test_positions_hold_whatever_the_messages_say(family, before, after, later):
    messages = [
        {"role": "user", "content": " ".join([*before, "Jaws🦈", *after])},
        {"role": "assistant", "content": "Yes"},
        {"role": "user", "content": " ".join(later)},
    ]
    pieces, layout = layout_of(tiny.tokenizer(family), messages, ["Jaws🦈"])
    assert "".join(pieces[: layout.entities[0][1] + 1]).endswith("Jaws🦈")
    assert pieces[layout.entities[0][1]] == "🦈"
    assert "".join(pieces[layout.prompt_end :]) == "<end>\n<start>assistant\n"


def test_a_template_that_drops_the_message_is_an_error_and_not_a_guess(monkeypatch):
    tokenizer = tiny.tokenizer()
    monkeypatch.setattr(tokenizer, "chat_template", "Jaws: {{ messages[-1].content }}")
    messages = [{"role": "user", "content": "Jaws"}, {"role": "user", "content": "Who?"}]
    with pytest.raises(RequestError, match="drops or rewrites"):
        layout_of(tokenizer, messages, ["Jaws"])


@given(st.sampled_from(["llama", "gemma2"]), words, words, st.booleans(), st.booleans())
def test_the_last_user_messages_tokens_spell_it_and_no_more(family, earlier, last, parts, answered):
    tokenizer, own = tiny.tokenizer(family), "\n".join(last)
    content = [{"type": "text", "text": each} for each in last] if parts else own
    messages = [
        {"role": "user", "content": " ".join(earlier)},
        {"role": "assistant", "content": own},
        {"role": "user", "content": content},
        *[{"role": "assistant", "content": own}] * answered,
    ]
    marked, tokens = MarkedMessage(messages, "user"), render_chat(tokenizer, messages)
    text = "".join(pieces_of(tokenizer, render_chat(tokenizer, marked.messages)))
    found = marked.tokens(pieces_of(tokenizer, tokens), text)
    assert tokenizer.decode([tokens[at] for at in found]).strip() == own.strip()
    assert not found or tokenizer.decode(tokens[: found.start]).rstrip().endswith("<start>user")
    assert last_user_tokens(tokenizer, tokens) == found


def test_tokens_with_no_turns_are_one_message_after_the_sink():
    tokenizer = tiny.tokenizer()
    tokens = tokenizer.encode("Who directed Jaws?")
    assert last_user_tokens(tokenizer, tokens) == range(1, len(tokens))
