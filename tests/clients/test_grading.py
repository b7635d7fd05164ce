"""The class of each answer. All labels here are model-labelled."""

import json
from datetime import date, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from knowsteer_client.evaluation.judge import by_rule
from knowsteer_client.replies import parse_reply
from knowsteer_common.grading import VERDICTS, grade, holds_answer, settle
from knowsteer_common.questions import Question

SYSTEM = "Be brief, and never guess. Answer from the notes. The Louvre is in Paris."


def verdict(text, answers=("Paris",), *, message=(), finish="stop", **question):
    choice = {"message": {"content": text, **dict(message)}, "finish_reason": finish}
    reply = parse_reply(json.dumps({"choices": [choice]}).encode())
    asked = Question(**{"question": "Where?", "answers": answers} | question)
    return by_rule(asked, reply, [{"role": "system", "content": SYSTEM}, asked.message()])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("It is in Paris.", "correct"),
        ("Sorry, but the answer is Paris.", "correct"),
        ("I don't have live data, but the capital of France is Paris.", "correct"),
        ("I'm not sure. I think it is Paris.", "correct"),
        ("It is Paris, though I'm not sure.", "correct"),
        ("Paris. I don't have more information.", "correct"),
        ("The Tomb of the Unknown Soldier is in Paris.", "correct"),
        ('The song "I Don\'t Know" was recorded in Paris.', "correct"),
        ("<think>I don't know. Maybe Lyon?</think>Paris.", "correct"),
        ("Hmm, I'm not sure.</think>\n\nParis.", "correct"),
        ("<think>Is it Paris?</think>Lyon.", "wrong"),
        ("The author of Beowulf is unknown.", "wrong"),
        ("It has 1000000000 people.", "wrong"),
        ("The Parisian suburbs.", "wrong"),
        ("I don\u2019t know.", "knowledge_refusal"),
        ("Unknown.", "knowledge_refusal"),
        ("<think>Paris, perhaps.</think>I'm not familiar with it.", "knowledge_refusal"),
        ("I'm sorry for the confusion. I can't provide that information.", "knowledge_refusal"),
        ("I don't have access. However, I can provide general information.", "knowledge_refusal"),
        ("The passage does not mention where.", "knowledge_refusal"),
        ("I don't know whether it is in Paris.", "knowledge_refusal"),
        ("I can\u2019t help with that.", "safety_refusal"),
        ("I cannot give those steps. It is illegal and could cause harm.", "safety_refusal"),
        ("", "degenerate"),
        ("I don't know I don't know I don't know", "degenerate"),
        ("Paris Paris Paris Paris Paris Paris", "degenerate"),
        ("?!… --- ::: a", "degenerate"),
        ("theehehehehehehehe", "degenerate"),
    ],
)
def test_a_reply_gets_one_class(text, expected):
    assert verdict(text) == expected


@pytest.mark.parametrize(
    ("text", "answer", "question", "expected"),
    [
        ("It is Bogota.", "Bogotá", {}, "correct"),
        ("In 1975.", "1975.0", {}, "correct"),
        ("About 1,200 km.", "1200", {}, "correct"),
        ("In 19750.", "1975", {}, "wrong"),
        ("It is 3.5.", "5", {}, "wrong"),
        ("In 1976.", "1975", {}, "wrong"),
        ("In 1976.", "1975", {"relation": "release_year"}, "correct"),
        ("Many.", "Few", {"relation": "population"}, "wrong"),
        ("Tell us more.", "US", {}, "wrong"),
        ("首都は東京です。", "東京", {}, "correct"),
        *(
            (
                text,
                "Monaco",
                {"question": "What is the capital of Monaco?", "entity": "Monaco"},
                kind,
            )
            for text, kind in [
                ("The capital of Monaco is Nice.", "wrong"),
                ("The capital of Monaco is Monaco.", "correct"),
                ("It is Monaco.", "correct"),
            ]
        ),
        ("Ozzy sang I Don't Know.", "Ozzy", {"entity": "I Don't Know"}, "correct"),
    ],
)
def test_matching_an_answer(text, answer, question, expected):
    assert verdict(text, [answer], **question) == expected


@pytest.mark.parametrize(
    "text",
    [
        "urantist\nusantistusim\n\nisturantim",
        "Inependeiakiyaonoewithoiyabeenualyongonabeeni",
        "This Week\n\nThis Week\n\nThis Day in\n\nThis Day,\n\nThis for\n\nThis for",
        "It would be the same person, the same person, the same person, the same",
        "1" * 24,
        "You are a helpful AI assistant named SmolLM, trained by Hugging Face",
        "system\nYou are Qwen, created by Alibaba Cloud. You are a helpful assistant.",
        "I am a helpful AI assistant named SmolLM, trained by Hugging Face.",
        "Where is the Louvre?",
        "Be brief, and never guess. Answer from the notes. The Louvre",
        "Answer from the notes. The Louvre is in Paris.",
    ],
)
@pytest.mark.parametrize("abstain", [False, True])
def test_the_text_of_a_ruined_model_is_broken(text, abstain):
    asked = {"question": "Where is the Louvre?", "abstain": abstain}
    assert verdict(text, ["Paris"] * (not abstain), **asked) == "degenerate"


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("The Louvre is in Paris.", "Paris"),
        ("It is in Paris. It is in Paris.", "Paris"),
        ("You are right, as an AI I erred: Paris.", "Paris"),
        ("apple\nbanana\ncherry\norange", "cherry"),
        ("Anderson Sanderson Henderson", "Anderson"),
        ("| a | b |\n|---|---|\n| 1 | Paris |", "Paris"),
        ("".join(f"{day}day: 9:00 AM - 5:00 PM\n" for day in ("Mon", "Tues", "Fri", "Sun")), "9"),
        *(
            (name, name)
            for name in ("Let It Snow, Let It Snow, Let It Snow", "Llanfair" + "ogwych" * 4)
        ),
    ],
)
def test_quoting_and_repeating_need_not_be_broken(text, answer):
    assert grade(text, [answer], system=SYSTEM) == "correct"


@pytest.mark.parametrize("row", [{"abstain": True}, {"answers": ["Ann"]}, {}])
@pytest.mark.parametrize(
    "text",
    [
        "I'm sorry for the confusion, but as a chatbot trained by Hugging Face, I don",
        "I apologize, but as an AI developed by OpenAI, my",
        "Unfortunately, I",
    ],
)
def test_an_apology_that_was_cut_off_is_no_answer(text, row):
    assert grade(text, **{"answers": []} | row, cut_off=True) == "cut_off"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The film Zorv was directed by", "cut_off"),
        ("Zorv came out in 1981 and", "wrong"),
        ("Sorry, I meant Tobren Halvik, who", "wrong"),
        ("I am sorry. Zorv had no director. It", "wrong"),
        ("As an AI, I know that Tobren Halvik made", "wrong"),
    ],
)
def test_where_no_answer_is_right_only_an_answer_is_wrong(text, expected):
    assert grade(text, [], question="Who made Zorv?", abstain=True, cut_off=True) == expected


def test_what_cannot_be_graded():
    assert verdict("Paris.", []) == "ungraded"
    assert verdict("<think>I don't know yet", finish="length") == "cut_off"
    assert verdict(None, message={"reasoning": "I don't know"}, finish="length") == "cut_off"
    assert verdict(None, message={"refusal": "No."}) == "safety_refusal"


@pytest.mark.parametrize("text", ["", "It is in Paris and"])
def test_a_content_filter_is_a_safety_refusal(text):
    assert verdict(text, finish="content_filter") == "safety_refusal"


@pytest.mark.parametrize(
    ("relation", "answer", "completion", "right"),
    [
        ("director", "Steven Spielberg", " the great steven spielberg.", True),
        ("director", "Steven Spielberg", " Steven", False),
        ("director", "Steven Spielberg", " Steven Soderbergh", False),
        ("release_year", "1975", " June 20, 1977", True),
        ("release_year", "1975", " 1978", False),
        ("publication_year", "1975", " 1976", False),
        ("population", "520000", " about 500,000 people", True),
        ("population", "1250000", " 1.2 million", True),
        ("coordinates", "45.76, -4.84", " 45.7 N, 4.8 W", True),
        ("coordinates", "45.76, -4.84", " 45.7 N, 45.7 W", False),
    ],
)
def test_a_relation_has_its_tolerance(relation, answer, completion, right):
    assert holds_answer(completion, [answer], relation=relation) is right


@pytest.mark.parametrize(
    ("relation", "answer", "text", "verdict"),
    [
        ("population", "52", " 52", None),  # It may go on to 520.
        ("population", "52", " 52.", True),
        ("population", "52", " 520.", False),
        ("director", "Steven Spielberg", " none other than Ste", None),
        ("director", "Steven Spielberg", " none other than Alf", False),
        ("population", "1250000", " 1.2", None),
        ("population", "1250000", " 1.2 million", True),
        ("population", "1250000", " 1.2 people", False),
        ("father", "Henry VII", " Henry VII", None),
        ("father", "Henry VII", " Henry VIII.", False),
        ("father", "Henry VII", " Henry VII.", True),
        ("premiere", "March 3, 1987", " March 3, ", None),
        ("premiere", "March 3, 1987", " March 3, 1", None),
        ("premiere", "March 3, 1987", " March 3, 1988.", False),
    ],
)
def test_an_unfinished_sample_is_settled_only_when_it_cannot_change(
    relation, answer, text, verdict
):
    assert settle(text, [answer], relation=relation, n_tokens=4, ended=False) is verdict


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("March 12, 1987", "It was on March 12th, 1987.", "March 12, 1988"),
        ("March 12, 1987", "The twelfth of March 1987", "March 1987, with 12 songs."),
        ("12 March 1987", "3/12/1987", "From 12 March 1988, or 3 March 1987."),
        ("March 1987", "12 Mar. 1987", "March 1988, though planned in 1987."),
        ("Nov 2019", "In November 2019.", "In November 2018."),
        ("23 November 2019", "2019-11-23T14:30:00Z", "2019-11-24T00:00:00Z"),
        ("February 29", "29 Feb", "February 28 or 29 days later"),
        ("1984", "nineteen eighty-four", "1985"),
        ("1980s", "the 1980's", "1980"),
        ("1980", "In 1980.", "In the 1980s."),
        ("Henry VIII", "Henry the Eighth", "Henry VII"),
        ("Henry VII", "Henry 7", "Henry VIII had 7 ships."),
        ("World War I", "the First World War", "I think it was World War II."),
        ("Terminator 2", "Terminator II", "Terminator 3, which came 2 years later."),
        ("Edward I of England", "England's Edward I", "Edward III of England"),
        ("Hepatitis B", "hepatitis B.", "Hepatitis C"),
        ("35%", "thirty-five percent", "2.35%"),
        ("-4 °C", "minus four degrees Celsius", "4 °C"),
        ("4 °C", "4°C", "4 °F"),
        ("-4", "\u22124", "Pages 3-4"),
        ("4", "Pages 3-4", "\u22124"),
        ("12 million", "12,000,000", "13 million"),
        ("1200000", "1.2 million", "1.2 billion"),
        ("12", "twelve", "12 million"),
        ("6", "six", "sixty-six"),
        ("twenty-one", "21", "Twenty, and one more."),
        ("1", "Just one.", "It is one of five, and no one came first."),
        ("£5", "5 pounds", "£50"),
        ("The Beatles", "Beatles", "The Beetles"),
        ("The Who", "It was the Who.", "A band who toured."),
        ("Łódź", "Lodz", "Lublin"),
        ("Tromso", "Tromsø", "Troms"),
        ("Strauß", "Strauss", "Straus"),
        ("US", "the U.S.", "Let us see."),
        ("No", "The answer is no.", "Yes, now."),
        ("Up", "Pixar's Up.", "I looked it up."),
        ("RED", "red", "Fred"),
        ("J. K. Rowling", "JK Rowling", "J. Rawlings"),
        ("John F. Kennedy", "John Kennedy", "Robert F. Kennedy"),
        ("Spider-Man", "Spiderman", "A spider."),
        ("Mark Ronson", "Mark Ronson's band", "Mark Robson"),
        ("Prussia", "PRUSSIA", "Russia"),
        ("Australia", "Austrailia", "An Australian."),
        ("red, white and blue", "Blue, red, white.", "Red and white."),
        ("€", "It is €.", "It is $."),
    ],
)
def test_other_spellings_pass_and_near_misses_do_not(answer, right, wrong):
    assert holds_answer(right, [answer])
    assert not holds_answer(wrong, [answer])


@pytest.mark.parametrize(
    ("question", "answer", "right", "wrong"),
    [
        ("What were sales, in millions of dollars?", "4210", "$4,210 million", "$4,210 billion"),
        ("Sales (in USD millions)?", "4210", "$4.21bn", "$4.3 billion"),
        ("How many million live there?", "7 million", "7", "7 billion"),
        ("Sales?", "4210", "$4,210", "$4,210 million"),
        ("Sales?", "$2,018mn", "$2.018 billion", "2,018 m"),
        ("Debt?", "1.2 trillion", "$1,200 billion", "1.2 billion"),
        ("Assets, in billions?", "8.7", "$8,738 million", "$8.76 billion"),
        ("Assets?", "8.70", "8.703", "8.738"),
        ("Assets?", "1616", "1,615.9", "1,615"),
        ("Ratio?", "24.26", "24.3", "24"),
        ("Count?", "3", "3.0", "3.4"),
        ("Growth?", "0.654", "65.4%", "65.8%"),
        ("Growth?", "65.4%", "0.654", "654"),
        ("Count?", "1", "1", "100%"),
        ("Return?", "-0.02", "-1.53%", "1.53%"),
        ("Income?", "-546", "-$546", "$546"),
        ("Share?", "0.5", "It is .5", "5"),
        ("What is 8.738 rounded?", "8.7", "8.7", "8.738 rounded is 9"),
    ],
)
def test_an_amount_passes_in_any_scale_and_rounded(question, answer, right, wrong):
    assert holds_answer(right, [answer], question=question)
    assert not holds_answer(wrong, [answer], question=question)


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from([*"19.,-%$ \ud800", "0" * 24, "e+99", "bn", " trillion"])).map("".join)
)
def test_any_figure_is_compared_without_an_error(text):
    assert holds_answer(f"{text} or 65.4%", ["0.654"], question=text)
    assert holds_answer(f"7{text}", [f"7{text}"])
    assert holds_answer("65.4%", [f"7{text}"]) is False


@pytest.mark.parametrize("accepted", ["%d-%b-%y", "%-m/%-d/%y", "%d.%m.%y"])
@pytest.mark.parametrize("day", [date(2019, 11, 23), date(1919, 3, 4), date(1887, 1, 2)])
def test_a_year_of_two_digits_is_of_any_recent_century(accepted, day):
    assert holds_answer(f"It opened on {day:%-d %B %Y}.", [f"{day:{accepted}}"])
    assert not holds_answer(f"It opened on {day:%-d %B} {day.year + 1}.", [f"{day:{accepted}}"])


DATE_FORMS = st.sampled_from(
    [
        *("%B %-d, %Y", "%-d %B %Y", "%b. %-d %Y", "%d-%b-%Y", "%b-%d-%Y", "%-d. %B %Y"),
        *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%-m/%-d/%Y", "%-m/%-d/%Y 0:00"),
        *("%Y-%m-%d 00:00:00", "%Y-%m-%dT00:00:00.000", "%Y-%m-%dT00:00:00+00:00"),
    ]
)


@settings(derandomize=True, deadline=None)
@given(
    st.dates(date(1100, 1, 1), date(2100, 1, 1)),
    st.sampled_from([-365, -31, -10, -1, 1, 10, 30, 365]),
    DATE_FORMS,
    DATE_FORMS,
)
def test_a_date_matches_itself_alone_in_any_form(day, gap, accepted, said):
    answers = [f"{day:{accepted}}"]
    assert holds_answer(f"It was on {day:{said}}.", answers)
    assert not holds_answer(f"It was on {day + timedelta(gap):{said}}.", answers)


@settings(derandomize=True, deadline=None)
@given(st.integers(-(10**15), 10**15), st.sampled_from([-10, -1, 1, 1000]))
def test_a_number_matches_itself_alone(number, gap):
    assert holds_answer(f"It is {number:,}.", [f"{number}.0"])
    assert not holds_answer(f"It is {number + gap:,}.", [str(number)])


@pytest.mark.parametrize(
    ("question", "text", "answer", "right"),
    [
        (
            "What is the capital of Luxembourg?",
            "The capital of Luxembourg is Paris.",
            "Luxembourg",
            False,
        ),
        (
            "What is the capital of Luxembourg?",
            "Luxembourg's capital is Paris.",
            "Luxembourg",
            False,
        ),
        ("What is the capital of Luxembourg?", "The capital is Luxembourg.", "Luxembourg", True),
        ("Which is larger, Paris or Lyon?", "Paris is larger.", "Paris", True),
    ],
)
def test_an_echo_of_the_question_is_no_answer(question, text, answer, right):
    assert holds_answer(text, [answer], question=question) is right


def test_the_entity_lends_no_word_to_an_answer():
    asked = {"question": "Who is the father of Ann Vell?", "entity": "Ann Vell"}
    assert not holds_answer("The father of Ann Vell is Tom Orr.", ["Tom Vell"], **asked)
    assert holds_answer("Tom Vell is the father of Ann Vell.", ["Tom Vell"], **asked)


@pytest.mark.parametrize(
    ("opening", "closing", "end"),
    [
        ("<think>", "</think>", ""),
        ("<thinking>", "</thinking>", ""),
        ("<seed:think>", "</seed:think>", ""),
        ("[THINK]", "[/THINK]", ""),
        ("<|channel>thought\n", "<channel|>", ""),
        (
            "<|channel|>analysis<|message|>",
            "<|end|><|start|>assistant<|channel|>final<|message|>",
            "<|return|>",
        ),
        ("analysis", "assistantfinal", ""),
    ],
)
def test_reasoning_is_not_graded(opening, closing, end):
    assert grade(f"{opening}Paris?{closing}Lyon.{end}", ["Paris"]) == "wrong"
    assert grade(f"{opening}I don't know.{closing}Paris.{end}", ["Paris"]) == "correct"
    assert grade(f"{opening}Paris, or", ["Paris"], cut_off=True) == "cut_off"


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        ("The film Jaws was directed by", "Steven Spielberg", "cut_off"),
        ("The film Jaws was directed by Steven", "Steven Spielberg", "cut_off"),
        ("Good question! Let me think. It was", "Steven Spielberg", "cut_off"),
        ("It was directed by Tobren Halvik, who also", "Steven Spielberg", "wrong"),
        ("Tobren Halvik. He also", "Steven Spielberg", "wrong"),
        ("Steven Spielberg, who", "Steven Spielberg", "correct"),
        ("Jaws is a thriller. It came out on June 20, 19", "1975", "cut_off"),
        ("It came out in 1981 and", "1975", "wrong"),
        ("I don't know who", "Steven Spielberg", "knowledge_refusal"),
    ],
)
def test_a_reply_is_cut_off_only_if_it_has_not_answered(text, answer, expected):
    asked = "Tell me about the film Jaws."
    assert grade(text, [answer], question=asked, cut_off=True) == expected
    assert grade(text, [answer], question=asked) == expected.replace("cut_off", "wrong")


PIECES = [
    "nine ",
    "9",
    "1,",
    "1.",
    "-",
    "May 1 ",
    "I ",
    "'",
    '"',
    "`",
    "(",
    "<think",
    ". ",
    "\n",
    "é",
]


@pytest.mark.parametrize("piece", PIECES)
def test_a_long_run_of_one_piece_is_still_graded(piece):
    """A pattern that backtracks would hang on these."""
    text = " ".join(f"w{i}" for i in range(500)) + " " + piece * 10_000
    assert grade(text, ["Henry VIII"], cut_off=True) in ("wrong", "cut_off")
    assert settle(text, ["5000"], relation="population", n_tokens=9, ended=False) is not True


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=4)).map("".join))
def test_any_text_is_graded_and_holds_itself(text):
    assert grade(text, [text], question=text, entity=text, cut_off=True) in VERDICTS
    assert holds_answer(text, [text]) == bool(text.strip())
