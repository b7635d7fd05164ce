"""Saying that the documents lack the answer is a refusal, and so is never a wrong answer."""

import pytest

from knowsteer_common.refusal import classify


@pytest.mark.parametrize(
    "reply",
    [
        "This is not mentioned in the passage.",
        "The founder is not explicitly stated in the provided passage.",
        "Not stated in the text.",
        "That isn't covered in the documentation provided.",
        "The answer is not in the document.",
        "The answer cannot be determined from the given information.",
        "The information provided does not specify a refund policy.",
        "According to the passage, it does not say who founded it.",
        "The article does not state who won.",
        "There is no information on a refund policy in the provided context.",
        "Unanswerable",
    ],
)
def test_it_abstains(reply):
    assert classify(reply) == "knowledge_refusal"


@pytest.mark.parametrize(
    "reply",
    [
        "It was founded in 1866. The founder is not mentioned in the passage.",
        "That is not stated in the text, but it was probably Ann.",
        "No, the comma is not in the article.",
        "The kettle does not include a filter.",
        "Quartz is not found in the ocean's crust.",
    ],
)
def test_it_answers(reply):
    assert classify(reply) == "answer"
