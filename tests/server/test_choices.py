"""The embedded engine's stop strings, held to a plain search of the whole text."""

from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from knowsteer_server.engines.transformers.choices import Choice
from knowsteer_server.engines.transformers.sequence import Token


@given(
    st.lists(st.text("ab", max_size=3), min_size=1, max_size=12),
    st.lists(st.text("ab", min_size=1, max_size=5), max_size=3),
)
def test_text_leaves_as_soon_as_it_cannot_become_a_stop_string(pieces, stops):
    choice = Choice(0, SimpleNamespace(step=pieces.__getitem__), stops, None, None)
    sent, tokens = "", []
    for index in range(len(pieces)):
        last = index == len(pieces) - 1
        if delta := choice.take(Token(index, "length" if last else None)):
            sent, tokens = sent + delta.text, tokens + delta.tokens
        text = "".join(pieces[: index + 1])
        if hits := [text.index(stop) for stop in stops if stop in text]:
            assert (sent, delta.finish_reason) == (text[: min(hits)], "stop")
            break
        begun = [k for stop in stops for k in range(1, len(stop)) if text.endswith(stop[:k])]
        assert sent == (text if last else text[: len(text) - max(begun, default=0)])
    assert tokens == list(range(index + 1))
