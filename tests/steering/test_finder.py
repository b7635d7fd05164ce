from itertools import combinations, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from knowsteer.models.text import pieces_of
from knowsteer.scoring.finder import Region, find_names
from knowsteer_common.spec import MAX_ENTITIES
from support import tiny


@given(st.text("ab é名😀'?\n", min_size=1).filter(str.strip), st.integers(0, 999))
def test_names_are_whole_words_at_their_offsets(text, seed):
    tokens = tiny.tokenizer().encode(f"{text}<start>user\n{text.strip()}")
    pieces = pieces_of(tiny.tokenizer(), tokens)
    region = Region.ending(pieces, text, 2)
    odds = np.random.default_rng(seed).normal(size=(len(region.edges) + 1, 3))
    assert region.first > pieces.index("<start>")
    odds[0, 0] = odds[-1, 2] = 9  # So that there is always a name.
    names = find_names(region, odds.tolist())
    assert names
    for name in names:
        start, end = name.span.start, name.span.end
        assert (name.span.message, text[start:end]) == (2, name.text.strip())
        assert "".join(pieces[: name.last_token + 1]).rstrip().endswith(name.text)
        for cut in (start, end):
            assert not (0 < cut < len(text) and {*text[cut - 1 : cut + 1]} <= {*"abé"})


@pytest.mark.parametrize("seed", range(20))
def test_no_other_choice_of_spans_sums_higher(seed):
    pieces = [f" {letter}" for letter in "abcdefg"]
    odds = np.random.default_rng(seed).normal(size=(8, 3))

    def total(cuts):
        spans = list(pairwise(cuts))[::2]
        return sum(odds[i, 0] + odds[i + 1 : j, 1].sum() + odds[j, 2] for i, j in spans)

    best = max((c for count in (0, 2, 4, 6, 8) for c in combinations(range(8), count)), key=total)
    found = find_names(Region.ending(pieces, "".join(pieces)), odds.tolist())
    assert tuple(cut // 2 for name in found for cut in (name.span.start, name.span.end)) == best


def test_of_too_many_names_the_last_are_kept():
    pieces = [piece for number in range(100) for piece in (f" n{number}", ",")]
    found = find_names(Region.ending(pieces, "".join(pieces)), [(1, -9, 0), (-9, -9, 1)] * 100)
    assert [name.text for name in found] == [f"n{i}" for i in range(100 - MAX_ENTITIES, 100)]
