import pytest

from knowsteer.calibrate import grading


@pytest.mark.parametrize(
    ("attribute", "answer", "completion", "right"),
    [
        ("director", "Steven Spielberg", " the great steven spielberg.", True),
        ("director", "Steven Spielberg", " Steven", False),
        ("director", "Steven Spielberg", " Steven Soderbergh", False),
        ("release_year", "1975", " June 20, 1977", True),
        ("release_year", "1975", " 1978", False),
        ("publication_year", "1975", " 1976", False),
        ("population", "520000", " about 500,000 people", True),
        ("coordinates", "45.76, -4.84", " 45.7 N, 4.8 W", True),
        ("coordinates", "45.76, -4.84", " 45.7 N, 45.7 W", False),
    ],
)
def test_grading(attribute, answer, completion, right):
    assert grading.is_right(attribute, [answer], completion) is right


@pytest.mark.parametrize(
    ("attribute", "answer", "text", "verdict"),
    [
        ("population", "52", " 52", None),  # It may go on to 520.
        ("population", "52", " 52.", True),
        ("population", "52", " 520.", False),
        ("director", "Steven Spielberg", " none other than Ste", None),
        ("director", "Steven Spielberg", " none other than Alf", False),
    ],
)
def test_an_unfinished_sample_is_settled_only_when_it_cannot_change(
    attribute, answer, text, verdict
):
    assert grading.settle(attribute, [answer], text, 4, ended=False) is verdict
