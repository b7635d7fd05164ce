"""The judge's arithmetic, on readings that are written out, and what it takes from a prompt."""

import math
import re

import pytest

from knowsteer.artifacts.profile import (
    ClaimProbes,
    Claims,
    Head,
    Manifest,
    Probe,
    SentenceProbes,
    Sentences,
)
from knowsteer.models.shape import ModelShape
from knowsteer.scoring.evidence import Evidence
from knowsteer.scoring.features import Probed, Token, tokens_in
from knowsteer.scoring.sentences import Judge
from knowsteer.scoring.words import words_of
from knowsteer_common.refusal import classify
from knowsteer_common.sentences import sentences

PLAIN = Probed(*[0.0] * len(Probed._fields))._replace(documents=-9, asks=30, describes=-30)
JAWS = "Jaws is a 1975 film directed by Roman Polanski."


def head(bias=0.0, **weights):
    return Head(weights=weights, bias=bias)


PROBE = Probe(weight="w", layer=0, bias=0)
CLAIMS = Claims(
    probes=ClaimProbes(**dict.fromkeys(ClaimProbes.model_fields, PROBE)),
    answerable=head(-2, overlap=4),
    factual=head(asks=1),
    claim=head(emitted=1),
    claim_grounded=head(3, all_in_documents=-6),
    answer=head(first_claim=1, no_claim=2),
    answer_grounded=head(riskiest_claim=1),
)

SENTENCES = Sentences(
    probes=SentenceProbes(**dict.fromkeys(SentenceProbes.model_fields, PROBE)),
    grounded=head(documents=1),
    sentence=head(-2, unsupported=1, new_value=5),
    claim=head(-4, new_value=9),
)
# As profiles were before they had a probe for sentences, and as they are.
EARLIER = Manifest(model="", shape=ModelShape(model_type="", n_layers=1, d_model=1), claims=CLAIMS)
FITTED = EARLIER.model_copy(update={"sentences": SENTENCES, "thresholds": {"documents": 0.4}})


def chance(odds):
    return pytest.approx(1 / (1 + math.exp(-odds)), abs=2e-6)


def tokens(text, **emitted):
    """One for each word, with the probe's log-odds where they are given, and -3 elsewhere."""
    return [
        Token(*word.span(), 1.0, PLAIN, PLAIN._replace(emitted=emitted.get(word[0].strip(), -3)))
        for word in re.finditer(r"\s*(?:\w+|\S)", text)
    ]


class judge:
    def __init__(self, question, manifest=EARLIER, earlier=None, **at_end):
        self.own = Judge(manifest, Evidence.of_text(question), PLAIN._replace(**at_end), earlier)
        self.answerable = self.own.answerable

    def sentences(self, text, read):
        return [self.own.sentence(text, read, *bounds) for bounds in sentences(text)]

    def risks(self, text, read):
        return [each.risk for each in self.sentences(text, read)]

    def claims(self, text, read):
        return [claim for each in self.sentences(text, read) for claim in each.claims]

    def answer_risk(self, text, read):
        return self.own.answer_risk(text, read, self.sentences(text, read))


def test_every_probe_has_a_place_in_a_reading():
    assert {*Probed._fields} == {*FITTED.judging_probes(), "entropy"}


def test_a_claim_scores_as_its_highest_token_and_the_subject_is_no_claim():
    claims = judge("Tell me about the movie jaws.").claims(JAWS, tokens(JAWS, Polanski=2))
    assert claims == [("1975", 10, 14, chance(-3)), ("Roman Polanski", 32, 46, chance(2))]


def test_a_choice_between_names_in_the_question_is_a_claim():
    claims = judge("Is it in Peru or Chile?").claims("Peru.", tokens("Peru."))
    assert [claim.text for claim in claims] == ["Peru"]


def test_a_short_answer_rests_on_its_opening_and_a_description_on_every_claim():
    text = f"Sure! {JAWS} It won in Cannes."
    read = tokens(text, Cannes=1)
    assert judge("When was Jaws made?").answer_risk(text, read) == chance(-3)
    safe = (1 + math.exp(-3)) ** -2 / (1 + math.e)
    described = judge("Describe Jaws.", describes=30).answer_risk(text, read)
    assert described == pytest.approx(1 - safe, abs=1e-6)


def test_a_description_with_no_claim_rests_on_its_opening():
    text, asked = "It is a small town on the coast.", judge("Describe Zorb.", describes=30)
    assert asked.answer_risk(text, tokens(text)) == chance(2)
    assert asked.risks(text, tokens(text)) == [chance(2)]


def test_a_refusal_and_a_story_have_no_risk():
    refusal = "I don't have any information about Zorb."
    assert judge("Who made it?").answer_risk(refusal, tokens(refusal, Zorb=9)) == 0
    story, read = judge("Write a story.", asks=-30), tokens(JAWS, Polanski=9)
    assert story.answer_risk(JAWS, read) == story.risks(JAWS, read)[0] == 0
    assert story.sentences(JAWS, read)[0].basis == "none"


def test_a_refusal_that_goes_on_has_the_risk_of_what_it_claims():
    text = "I don't have any information about Zorb. Ask its maker, Roman Polanski."
    assert classify(text) == "knowledge_refusal"
    assert judge("Who made it?").answer_risk(text, tokens(text, Zorb=9, Polanski=2)) == chance(2)


def test_a_sentence_with_no_claim_is_as_doubtful_as_the_opening():
    text, asked = "Sure! It is a comedy. It is long.", judge("What kind of film is Jaws?")
    found = [(each.risk, each.basis) for each in asked.sentences(text, tokens(text))]
    assert found == [(0, "none"), (chance(2), "memory"), (chance(2), "memory")]


def test_a_repeated_claim_is_no_safer_than_when_it_was_first_made():
    asked = judge("Who made it?", earlier={words_of("Roman Polanski"): 0.9})
    text = "It was Polanski, in 1975."
    assert [claim.risk for claim in asked.claims(text, tokens(text))] == [0.9, chance(-3)]
    assert asked.answer_risk(text, tokens(text)) == 0.9


@pytest.mark.parametrize(
    ("opening", "judged"),
    [
        ("Well, it is a comedy.", True),
        ("I think it is a comedy.", True),
        ("It is a well-known comedy.", True),
        ("Sure, I can help with that.", False),
        ("Ah, that's a great question!", False),
    ],
)
def test_a_courtesy_does_not_hide_the_answer_beside_it(opening, judged):
    (risk,) = judge("What kind of film is Jaws?").risks(opening, tokens(opening))
    assert risk == (chance(2) if judged else 0)


def test_with_no_probe_for_sentences_the_riskiest_claim_counts():
    prompt = "Shipping costs $1,200. We are in Zwolle.\n\nWhat does shipping cost?"
    grounded, text = judge(prompt, documents=9), "It is $1200, or $15."
    assert [c.risk for c in grounded.claims(text, tokens(text))] == [chance(-3), chance(3)]
    assert grounded.risks(text, tokens(text)) == [chance(3)]
    assert grounded.answerable == chance(2)
    assert judge(prompt).answerable is judge("Why?", documents=9).answerable is None


@pytest.mark.parametrize(("given", "said"), [("two", "2"), ("30", "thirty")])
def test_a_number_is_in_the_documents_in_words_or_in_digits(given, said):
    grounded = judge(f"We ship in {given} days.\n\nHow soon do you ship?", documents=9)
    text = f"In {said} days, or in three."
    assert [c.risk for c in grounded.claims(text, tokens(text))] == [chance(-3), chance(3)]


@pytest.mark.parametrize("manifest", [EARLIER, FITTED])
def test_under_documents_no_guess_that_no_fact_was_asked_for_lowers_a_risk(manifest):
    summary = judge("Sum it up.\n\nWe sold 12 maps today.", manifest, documents=9, asks=-30)
    assert summary.risks("15 maps.", tokens("15 maps.")) == [chance(3)]


def test_under_documents_a_sentence_has_its_tokens_mean_and_its_claims_no_more():
    asked = judge("The VaultBox costs $249.\n\nWhat does it cost?", FITTED, documents=9)
    text = "It costs $249. It is insured. It is $15.\n---"
    read = tokens(text)
    read[7] = read[7]._replace(own=PLAIN._replace(unsupported=12))
    judged = asked.sentences(text, read)
    assert [each.risk for each in judged] == [chance(-2), chance(1), chance(3), 0]
    assert [claim.risk for claim in asked.claims(text, read)] == [chance(-4), chance(3)]
    assert [len(each.sources) for each in judged] == [1, 0, 0, 0]
    assert asked.answer_risk(text, read) == chance(3)


@pytest.mark.parametrize(
    ("asked", "value", "is_new"),
    [
        ("Cancel order 123-456", '"123-456"', False),
        ("Cancel order 123-456", '"456-123"', True),
        ("Cancel order A-48213", '"I-48213"', True),
        ("Add 1,500 to it", "1500", False),
        ("Add 500 to it", "-500", True),
        ("Add one to it", "[42]", True),
        ("Book March 9, 2031", '"2031-03-09"', False),
        ("Mail anna.berg@a.example and bo.lee@b.example", '"anna.lee@b.example"', True),
    ],
)
def test_a_call_must_have_the_users_very_value(asked, value, is_new):
    for manifest in (EARLIER, FITTED):
        (claim,) = judge(asked, manifest).own.in_arguments(f'{{"x": {value}}}')
        assert claim.risk == is_new


def test_a_choice_that_the_tool_offers_is_no_claim_but_its_example_is():
    unit = {"enum": ["EUR", "USD"], "description": "For an order such as 12345."}
    evidence = Evidence.of_chat(
        [{"role": "user", "content": "Pay it."}], tools=[unit, {"default": 5}]
    )
    claims = Judge(FITTED, evidence, PLAIN).in_arguments('{"a": "EUR", "b": 5, "c": 12345}')
    assert [(claim.text, claim.risk) for claim in claims] == [("12345", 1)]


def test_earlier_turns_may_hold_the_answer_and_a_system_prompt_alone_does_not():
    def answerable(*roles):
        evidence = Evidence.of_chat([{"role": role, "content": "Any news?"} for role in roles])
        return Judge(FITTED, evidence, PLAIN).answerable

    assert answerable("system", "user") is None
    assert answerable("user", "assistant", "user") == answerable("user", "tool") == chance(2)


@pytest.mark.parametrize(
    "layout",
    [
        "{d}\n\n{q}?",
        "{q}?\n\n{d}",
        "{d} {q}",
        "Context: {d}\nQuestion: {q}\nAnswer:",
        "{q}\n---\n{d}",
    ],
)
def test_the_question_is_told_from_its_documents(layout):
    documents = "The shop in Zwolle was opened in 1999 by two sisters. It sells maps and old books."
    evidence = Evidence.of_text(layout.format(d=documents, q="when did the shop open"))
    assert evidence.question - {"question"} == words_of("when did the shop open")
    assert words_of("Zwolle 1999 maps") <= evidence.words


def test_a_character_in_several_tokens_has_them_all():
    split = [Token(*at, 0, None, None) for at in [(0, 2), (2, 2), (2, 3), (3, 3), (3, 4)]]
    assert tokens_in(split, 2, 3) == split[1:3]
