"""The exact checks of a sentence against its evidence, and the passages that it rests on."""

import random
from datetime import date

import pytest

from knowsteer.models.documents import Shows, tool_turns
from knowsteer.scoring.evidence import Evidence
from knowsteer.scoring.spans import in_arguments
from knowsteer.scoring.support import OF_A_SENTENCE, Support
from knowsteer_common.spec import Document

KETTLE = """# Kettle
It is made in Leeds. The kettle costs $40, and the toaster costs $25.
The warranty lasts two years. Returns are taken for 30 days.
Monthly plans are not refundable. Write to help@kettle.example for repairs."""
FAULTS = ("new_value", "new_name", "new_opener", "asked_value")


def user(text):
    return {"role": "user", "content": text}


def support(document, sentence, question="Can you help?"):
    return Support(Evidence.of_chat([user(question)], [Document(text=document)]), sentence)


def faults(*given):
    features = support(*given).features
    return {name for name in FAULTS if features[name]}


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ("It costs $1,250.00.", "It costs $1250."),
        ("It costs 40 dollars.", "It costs $40."),
        ("It is due on 2021-03-09.", "It is due on March 9, 2021."),
        ("We raised $50 thousand.", "We raised $50,000."),
        ("It lasts 2 years.", "It lasts 24 months."),
        ("It lasts a year.", "It lasts twelve months."),
        ("We ship in two weeks.", "We ship in 14 days."),
        ("We ship in 3 to 5 business days.", "We ship in three to five days."),
        ('{"return_days": 30}', "You have 30 days."),
        ("We are open 08:00-17:30.", "We are open from 8 a.m. to 5:30 pm."),
        ("It costs $0.28 per minute.", "It costs 28 cents a minute."),
        ("The annual fee is $79.", '{"annual_fee": 79}'),
        ("A thesis may have 60,000 words.", "Una tesis puede tener hasta 60.000 palabras."),
        ('{"price": "\\u20ac12", "note": "Returns:\\n30 days"}', "It is €12, with 30 days."),
        ("item,price,stock\nkettle,12,250", "There are 250."),
        ("The sizes are [120,135,150].", "It comes in 135."),
        ("The fee is 15 percent.", "The fee is 15%."),
        ("[2] It has a warranty of three years.", "It has a warranty of three years [Source 7]."),
        ("It has a warranty of three years.", "According to Document 7, it lasts three years.[9]"),
        (KETTLE, "Der Wasserkocher kostet 40 Dollar und hat zwei Jahre Garantie."),
        (KETTLE, "La garantie dure deux ans et la bouilloire coûte 40,00 $."),
        (KETTLE, "7. Write to Help@Kettle.example."),
    ],
)
def test_a_value_is_supported_however_it_is_written(given, said):
    assert faults(given, said) == set()


@pytest.mark.parametrize(
    ("given", "said", "fault"),
    [
        ("It is kept at -18 degrees.", "It is kept at 18 degrees.", "new_value"),
        ("It is a three-day event.", "It is a nine-day event.", "new_value"),
        ("It seats 40 people.", "It seats __90__ people.", "new_value"),
        ("It is due on 9 March.", "It is due on April 9.", "new_value"),
        ("We open at 8 am.", "We open at 8 pm.", "new_value"),
        (KETTLE, "The warranty lasts two months.", "new_value"),
        (KETTLE, "Returns are taken for 40 days.", "new_value"),
        (KETTLE, "The warranty lasts a year.", "new_value"),
        (KETTLE, "It costs $30.", "new_value"),
        (KETTLE, '{"price": "10.00"}', "new_value"),
        (KETTLE, "1-866-777-7777", "new_value"),
        (KETTLE, "Der Wasserkocher hat fünf Jahre Garantie.", "new_value"),
        ("There is no fee in the first 30 days.", "$30", "new_value"),
        ("The sizes are 38 and 40.", '{"sizes": [44, 46]}', "new_value"),
        ("The sizes are 38 and 40.", "[44, 46]", "new_value"),
        ("Its director is Peter Lund.", "The director is Jürgen Müller.", "new_name"),
        ("Its director is Peter Lund.", "Hans Zimmermann", "new_name"),
        ("Its director is Christina Lund.", "It is Christopher Lund.", "new_name"),
        ("The warranty lasts three years.", "Die Garantie beträgt zwei Jahre.", "new_value"),
        (KETTLE, "It is made in York.", "new_name"),
        (KETTLE, "Write to sales@kettle.example.", "new_name"),
        ("Its director is Peter Lund.", "Kowalski directs it.", "new_opener"),
    ],
)
def test_a_value_or_a_name_that_the_evidence_lacks_is_found(given, said, fault):
    assert faults(given, said) == {fault}


@pytest.mark.parametrize("seed", range(3))
def test_a_date_or_a_sum_matches_only_itself(seed):
    rng = random.Random(seed)
    days = ["{:%Y-%m-%d}", "{0.day} {0:%B %Y}", "{0:%B} {0.day}, {0:%Y}", "{0:%b}. {0.day}, {0:%Y}"]
    sums = ["${:,}", "${}.00", "{} dollars", "USD {:,}"]
    for _ in range(40):
        day, amount = rng.randrange(730_000, 740_000), rng.randrange(2, 10**6)
        for forms, one, other in [
            (days, date.fromordinal(day), date.fromordinal(day + rng.randint(1, 300))),
            (sums, amount, amount + rng.randint(1, 99)),
        ]:
            given, same, changed = (
                f"It is {rng.choice(forms).format(x)}." for x in (one, one, other)
            )
            assert (faults(given, same), faults(given, changed)) == (set(), {"new_value"}), given


@pytest.mark.parametrize("opening", ["The policy says that", "Please note that", "Yes,"])
def test_a_lead_in_neither_hides_a_negation_nor_makes_one(opening):
    said = (f"{opening} monthly plans are {x}refundable." for x in ("not ", ""))
    same, turned = (support(KETTLE, each) for each in said)
    assert same.features["flipped"] == 0 < turned.features["flipped"]
    assert [each.text for each in same.sources()] == ["Monthly plans are not refundable."]


def test_only_a_value_in_another_form_is_restated():
    found = [
        support(KETTLE, f"It lasts {x} in all.").restated()
        for x in ("24 months", "two years", "9 days")
    ]
    assert found == [[range(9, 18)], [], []]


def test_evidence_needs_no_spaces_and_may_be_a_dialogue():
    chinese = Evidence.of_text("保修期为3年。价格是12元。\n保修期多久\uff1f")
    assert [each.text for each in chinese.passages] == ["保修期为3年。", "价格是12元。"]
    call = Evidence.of_text("Sum this up.\nAgent: Hello, I can help.\nCustomer: I paid $40 twice.")
    assert "40" in call.values


def test_a_question_does_not_say_that_its_value_is_so():
    two = "Does it last five years? Does it cost $99?"
    assert faults(KETTLE, "It lasts five years.", two) == {"asked_value"}
    asked = "Wie lange gilt eigentlich die Garantie auf diesen Wasserkocher?"
    assert support("It lasts two years.", "Sie gilt zwei Jahre.", asked).features["translated"]
    assert faults(KETTLE, "Zwei Jahre.", "Wie lange gilt die Garantie?") == set()
    assert faults(KETTLE, "Yes, it lasts five years.", "Does it last five years?") == {
        "asked_value"
    }


def test_only_the_assistants_turns_are_no_evidence():
    chat = [
        {"role": "system", "content": "Shipping costs $5."},
        user("Is the fee $7?"),
        {"role": "assistant", "content": "The kettle costs $10."},
        user("My budget is $60. What does it cost?"),
        *tool_turns("f", {}, "The toaster costs $25."),
    ]
    evidence = Evidence.of_chat(chat)
    lacking = [n for n in (5, 7, 10, 60, 25) if Support(evidence, f"${n}.").features["new_value"]]
    assert (lacking, evidence.grounded) == ([10], True)
    assert Support(evidence, "$7.").features["asked_value"]
    assert [each.source() for each in Support(evidence, "Your budget is $60.").sources()] == [
        {"message": 3, "start": 0, "end": 17, "text": "My budget is $60."}
    ]


def test_a_negation_and_a_value_in_the_wrong_role_are_seen():
    same, turned = (support(KETTLE, f"Monthly plans are {x}refundable.") for x in ("not ", ""))
    assert (same.features["flipped"], turned.features["flipped"]) == (0, 1)
    listed = "Used sleeping bags, ropes and helmets cannot be returned."
    same, turned = (
        support(listed, f"Used sleeping bags {x} be returned.") for x in ("can't", "can")
    )
    assert (same.features["flipped"], turned.features["flipped"]) == (0, 1)
    text = "The kettle costs $40. Express delivery costs $25."
    right, wrong = (support(text, f"Express delivery costs ${n}.") for n in (25, 40))
    assert right.features["misplaced"] == 0 < wrong.features["misplaced"]
    assert right.features.keys() == OF_A_SENTENCE


@pytest.mark.parametrize(
    ("question", "said", "sources"),
    [
        ("How long is the warranty?", "It lasts 24 months.", ["The warranty lasts two years."]),
        ("Is there a warranty?", "Yes.", ["The warranty lasts two years."]),
        (
            "Tell me more.",
            "Returns are taken for 30 days, and it is made in Leeds.",
            ["Returns are taken for 30 days.", "It is made in Leeds."],
        ),
        ("Is the kettle blue?", "The document does not say what colour the kettle is.", []),
        ("Is the kettle blue?", "Hello there!", []),
    ],
)
def test_sources_are_exact_and_best_first(question, said, sources):
    document = f"\U0001f600 Café.\n{KETTLE}"
    found = [each.source() for each in support(document, said, question).sources()]
    assert [each["text"] for each in found] == sources
    assert [document[each["start"] : each["end"]] for each in found] == sources


def test_a_source_is_found_among_thousands_of_sentences():
    lines = [f"Part {n} of the kettle weighs {n + 7000} grams." for n in range(3000)]
    (source,) = support(" ".join(lines), "The kettle's part 2718 weighs 9718 grams.").sources()
    assert source.text == lines[2718]


def test_only_the_values_of_a_call_are_claims():
    arguments = '{"Order2": "ord9x", "to": "Ann Lee", "n": -3, "note": "it is late", "ok": true}'
    assert [arguments[a:b] for a, b, _ in in_arguments(arguments)] == ["ord9x", "Ann Lee", "-3"]


def test_what_a_template_would_drop_is_written_in():
    chat = [user("Hi"), {"role": "assistant", "content": "Hello"}, user("Price?")]
    documents = [Document(title="Kettle", text="It is $40.", url="k.example"), Document(text="Two")]
    written = "Document 1: Kettle\nurl: k.example\nIt is $40.\n\nDocument 2\nTwo\n\n"
    written += "Using the text above, reply to this: Price?"
    assert Shows(False, True).prepared(chat, documents) == ([*chat[:2], user(written)], {})
    parts = [*chat[:2], user([{"type": "text", "text": "Price?"}])]
    assert Shows(False, True).prepared(parts, documents)[0][-1] == user(written)
    given = {"documents": [each.model_dump() for each in documents]}
    assert Shows(True, True).prepared(chat, documents) == (chat, given)
    turns, _ = Shows(True, False).prepared([*chat, *tool_turns("f", {}, "It is $40.")], [])
    assert turns[-1] == user("It is $40.")
