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
        "The passage says nothing about the price.",
        "None of the documents mention the price.",
        "That information isn't available.",
        "Unable to answer from the given passages. Passage 1 describes how a kettle is made.",
        "There is no explicit mention of the price in the text.",
        "The document does not give the 2021 revenue. The latest year in it is 2019.",
        "The document does not give the 2021 revenue. Revenue in 2019 was 5 million.",
        "The excerpts you provided do not list the debt. They only cover sales, which were high.",
        "You haven't provided the balance sheet. The quick ratio is a measure of liquidity.",
        "The margin cannot be calculated from the given statements.",
        "To find the margin, we need the cost. Sales are $5. The text does not give the cost, so I "
        "cannot calculate it.",
    ],
)
def test_it_abstains(reply):
    assert classify(reply) == "knowledge_refusal"


@pytest.mark.parametrize(
    "reply",
    [
        "It was founded in 1866. The founder is not mentioned in the passage.",
        "That is not stated in the text, but it was probably Ann.",
        "The document does not mention the warranty. The warranty is five years.",
        "The text does not list any such costs. Therefore, the costs are 0.",
        "The margin is not stated in the text. However, we can estimate it from the sales.",
        "To find the margin, we divide: 2 / 5 = 40%. I cannot determine next year's.",
        "Steps:\n- Boil the water\n- Add the tea\n\nUnable to answer more from the passages.",
        "The army was unable to provide aid in 1942.",
        "No, the comma is not in the article.",
        "The kettle does not include a filter.",
        "Quartz is not found in the ocean's crust.",
    ],
)
def test_it_answers(reply):
    assert classify(reply) == "answer"
