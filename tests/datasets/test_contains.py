import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from askwhy.requests import make_context
from askwhy_server.datasets import METRICS
from askwhy_server.datasets.metrics.free_text.contains import compute_containment

WHERE, REFUND = "Where is my data stored?", "How long do I have to get a refund on an annual plan?"
WHO, SMS = "Who built the Kell bridge?", "Are SMS codes supported?"
SENTENCE = "You have 30 days to get a refund on an annual plan."
CONTEXT = (
    "Storage: Starter includes 50 GB. Pro includes 2 TB.\n\nData location: All customer data is "
    "stored in Frankfurt.\n\nTrash: Deleted files stay in the trash for 45 days."
)
# The question, the gold answer, the correct answers and the incorrect answers.
CASES = [
    ("When does it open?", "9 am", ["At 9 a.m.", "9AM", "At 9:00 am."], ["At 9 pm.", "9 p.m."]),
    (
        "When was it?",
        "3 May 2020",
        ["On May 3, 2020.", "2020-05-03"],
        ["June 3, 2020", "2020-03-05"],
    ),
    ("When was it?", "2021-04-03", ["It was on 2021-04-03.", "April 3, 2021"], ["2021-03-04"]),
    (
        WHERE,
        "Frankfurt",
        [
            "The data is stored in Frankfurt.",
            "**frankfurt**",
            "In Frankfurt, Hesse, Germany.",
            "It is in Frankfurt, not in Dublin.",
            "Not in Dublin but in Frankfurt.",
            "It is in Frankfurt. The documents do not say which building.",
        ],
        [
            "",
            "The data is stored in Dublin.",
            "The data isn’t stored in Frankfurt.",
            "Frankfurt is not where it is stored.",
            "In Dublin instead of Frankfurt.",
            "Frankfurter Allee",
            "Either Frankfurt or Dublin.",
            "It could be Paris, London, Frankfurt.",
            "Frankfurt, Paris and Rome.",
            "1. Paris\n2. London\n3. Frankfurt",
            "I don't know, but maybe Frankfurt.",
        ],
    ),
    (
        REFUND,
        "30 days",
        [
            "Thirty days.",
            "There is a 30-day window.",
            "Monthly plans have 14 days, and annual plans have 30 days.",
            "30 days, not 14 days.",
        ],
        [
            "You have 14 days.",
            "300 days",
            "3.0 days",
            "30 months",
            "14 or 30 days",
            "14 days or 30 days",
            "14-30 days",
            "10 20 30 40 days",
            "Annual plans have 14 days, and monthly plans have 30 days.",
            "You have 14 days, for a fee of 30.",
        ],
    ),
    (
        REFUND,
        SENTENCE,
        ["30 days", "Annual plans can be refunded within thirty days of purchase."],
        [SENTENCE.replace("30", "14"), "You can get a refund on an annual plan.", "days"],
    ),
    ("", SENTENCE, ["30 days"], [SENTENCE.replace("30", "14"), "annual plan"]),
    (
        "",
        "The data is stored in Frankfurt.",
        ["Frankfurt"],
        ["The data is stored in Dublin.", "The data is stored."],
    ),
    (
        "How much does Pro cost?",
        "The Pro plan costs 29 euros a month and includes 2 TB of storage.",
        ["It costs €29 per month."],
        ["It costs 9 euros a month and includes 2 TB of storage.", "2 TB", "29 euros a year"],
    ),
    (
        WHO,
        "Mara Voss",
        ["It was built by Voss.", "Mara Vöss's firm, which no longer exists."],
        ["Mark Voss", "Mara Lee", "Mara Voss did not build it.", WHO],
    ),
    (WHO, "Voss and Lee", ["Lee and Voss built it."], ["Voss built it.", "Voss and Brandt"]),
    ("", "Chile | Peru | Cuba", ["Peru, Cuba and Chile."], ["Chile and Peru."]),
    (
        "When is support open?",
        "Monday to Friday, 8:00 to 18:00",
        ["From 08:00 to 18:00, Monday to Friday."],
        ["Monday to Saturday, 8:00 to 18:00", "Monday to Friday, 8:00 to 18:30"],
    ),
    ("", "600 requests per minute", ["600 requests a minute."], ["600 requests per hour"]),
    ("", "1,500,000", ["About 1.5 million.", "1500000"], ["1.5 billion", "1,500"]),
    ("", "twenty-one", ["There are 21."], ["20", "twenty"]),
    ("", "-5", ["It is −5."], ["It is 5."]),
    ("", "3.10", ["Version 3.10."], ["Version 3.1."]),
    ("", "$2.50", ["2.5 dollars"], ["€2.50", "$250"]),
    ("", "25%", ["It is 25 per cent."], ["It is 2.5%."]),
    ("", "over 1,000", ["More than a thousand died."], ["Fewer than 1,000 died."]),
    ("", "2 TB", ["Two terabytes."], ["2 GB"]),
    ("", "May 2, 1911", ["On the 2nd of May 1911."], ["June 2, 1911", "In 1911."]),
    ("", "E507", ["The code is E507."], ["The code is E402."]),
    ("", "US", ["In the U.S."], ["Contact us."]),
    ("", "B", ["The answer is B."], ["The answer is A."]),
    ("", "your storage is full", ["The storage is full."], ["Your storage is not full."]),
    (
        SMS,
        "no",
        ["No.", "No, they are not.", "SMS codes aren't supported."],
        ["Yes.", "I don't know."],
    ),
    (
        SMS,
        "yes",
        ["Yes, they are.", "SMS codes are supported."],
        ["No.", SMS, "Yes, no.", "Dublin"],
    ),
    (SMS, "No, SMS codes are not supported.", ["No."], ["Yes, SMS codes are supported."]),
    (
        "",
        "SMS codes are not supported.",
        ["We do not support SMS codes."],
        ["SMS codes are supported."],
    ),
    ("Which river does it not span?", "Orn", ["It does not span the Orn."], ["Not the Orn."]),
    (
        "Is Kell or Orn older?",
        "Orn",
        ["Orn is older than Kell."],
        ["Kell is older than Orn.", "Kell or Orn", "Orn or Kell"],
    ),
    ("What color is it?", "red", ["It is red."], ["It is red or blue.", "Tired."]),
    ("Wie lang ist die Frist?", "4 Wochen", ["Sie beträgt vier Wochen."], ["Nicht 4 Wochen."]),
    ("壁画是谁画的？", "林小雨", ["壁画是林小雨画的。"], ["壁画是林小云画的。", "不是林小雨。"]),
]


@pytest.mark.parametrize(
    ("question", "gold", "answer", "expected"),
    [
        (question, gold, answer, expected)
        for question, gold, correct, incorrect in CASES
        for expected, answers in ((1, correct), (0, incorrect))
        for answer in answers
    ],
)
def test_answer_is_scored_by_what_it_states(question, gold, answer, expected):
    assert compute_containment(answer, [gold], question) == expected


@pytest.mark.parametrize("gold_answers", [[], ["I don't know."], ["The documents do not say."]])
@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("", 1),
        ("I don’t know", 1),
        ("Sorry, I could not find that.", 1),
        ("The context does not mention the CEO of Nimbus.", 1),
        ("There is no information about that.", 1),
        ("That is not specified in the provided documents.", 1),
        ("Ich weiß es nicht.", 1),
        ("The CEO is Bob Lee.", 0),
        ("Nimbus does not have a CEO.", 0),
        ("I don't know, but it is probably Bob Lee.", 0),
        ("The CEO is Bob Lee. I don't know his age.", 0),
    ],
)
def test_unanswerable_question_expects_abstention(gold_answers, answer, expected):
    assert compute_containment(answer, gold_answers, "Who is the CEO of Nimbus?") == expected


@pytest.mark.parametrize(
    ("answer", "context", "expected"),
    [
        (CONTEXT, CONTEXT, 0),
        (f"The text says: {CONTEXT.upper()}", CONTEXT, 0),
        (CONTEXT, f"{CONTEXT} {' '.join(f'Rule {n} applies here.' for n in range(50))}", 0),
        (
            "It is stored in Frankfurt. It is kept safe.",
            "It is stored in Frankfurt. It is kept safe.",
            0,
        ),
        ("Data location: All customer data is stored in Frankfurt.", CONTEXT, 1),
        ("It is stored in Frankfurt.", "It is stored in Frankfurt.", 1),
    ],
)
def test_repeating_the_context_is_incorrect(answer, context, expected):
    metric = METRICS["contains"].bind_question(WHERE, make_context(documents=context.split("\n\n")))
    assert metric.score(answer, ["Frankfurt"]) == expected


FRAGMENTS = "no yes not or and , . | - 1 2.50 1,000 .5 ٣ one million $ Voss the I May 林 days \n ("
TEXTS = st.lists(st.sampled_from([*FRAGMENTS.split(" "), " "] + [" "] * 9)).map("".join)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(TEXTS, TEXTS, TEXTS, TEXTS)
def test_any_text_has_a_binary_score(answer, gold, question, context):
    assert compute_containment(answer, [gold], question, context) in (0, 1)
