"""The embedded engine's stop strings, held to a plain search of the whole text."""

from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from knowsteer_server.engines.transformers.choices import Choice
from knowsteer_server.engines.transformers.sequence import Token


def test_sentencepieces_bytes_are_given_as_they_are():
    vocabulary = {"<unk>": 0, "<0xC3>": 1, "<0xA9>": 2, "é": 3}
    backend = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = decoders.ByteFallback()
    speller = SimpleNamespace(backend_tokenizer=backend)
    choice = Choice(0, SimpleNamespace(step=str), [], None, speller)
    logprobs = [each for token in (1, 2, 3) for each in choice.take(Token(token, None)).logprobs]
    assert [each.token.raw for each in logprobs] == [b"\xc3", b"\xa9", b"\xc3\xa9"]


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
