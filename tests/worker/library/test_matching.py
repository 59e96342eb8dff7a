import re
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvgraft_worker.library.matching import answers, wording
from kvgraft_worker.library.matching.alignment import alignments
from kvgraft_worker.library.matching.template import arguments_for
from kvgraft_worker.library.pages import paging

RECTANGLE = "A rectangle has width 3 and height 4. What is its area?", [3, 4]
MEDIAN = "What is the median of 4, 9, 1?", [[4, 9, 1]]


@pytest.mark.parametrize(
    ("stored", "arguments", "asked", "wanted"),
    [
        (*RECTANGLE, "a rectangle has width 3 and height 4, what's its area", [3, 4]),
        (*RECTANGLE, "A rectangle has width 1,200 and height seven. Find its area.", [1200, 7]),
        ("Raise 2 to the power 5.", [5, 2], "Raise 3 to the power 9.", [9, 3]),
        (*MEDIAN, "What is the median of 8,7,6 and 5?", [[8, 7, 6, 5]]),
        ("How far is (3,4)?", [[3, 4]], "How far is (5, 12)?", [[5, 12]]),
        ("Add 12,18.", [12, 18], "Add 20,30.", [20, 30]),
        ("Halve 2.5", [2.5], "Halve 3.142", [3.142]),
        ("Tax $68 at 15% a year.", [68, 15], "Tax $50 at 12 percent a year.", [50, 12]),
        (*MEDIAN, "What is the median of twenty one and twenty two?", [[21, 22]]),
        ("Halve 2.5", [2.5], "Halve 7", [7]),
        (*MEDIAN, "What is the median of 8, 7, and 5?", [[8, 7, 5]]),
        ("Ann has 5 pens. How many has she?", [5], "Ann  has 6 pens.\n\nhow many has she", [6]),
        ("If 5 pens go, how many are gone?", [5], "if 6 pens go. How many are gone?", [6]),
        ("Double -3", [-3], "Double −8", [-8]),
        ('Reverse "ab, c"', ["ab, c"], "Reverse 'Is it? (5)'", ["Is it? (5)"]),
        ("Wie viele Teiler hat 36?", [36], "Wie viele Teiler hat 48?", [48]),
        ("36有多少个约数", [36], "48有多少个约数", [48]),
    ],
)
def test_the_same_question_gives_its_own_arguments(stored, arguments, asked, wanted):
    assert arguments_for(stored, arguments, asked) == wanted


@pytest.mark.parametrize(
    ("stored", "arguments", "asked"),
    [
        (*RECTANGLE, "A rectangle has width 3 and area 4. What is its height?"),
        (*RECTANGLE, "A rectangle has width 3 and height 4. What is its area? Double it."),
        (*RECTANGLE, "A rectangle has width 3.5 and height 4. What is its area?"),
        (*RECTANGLE, "A rectangle has width -3 and height 4. What is its area?"),
        (*RECTANGLE, "A rectangle has width 3,5 and height 4. What is its area?"),
        (*RECTANGLE, "A rectangle has width 3k and height 4. What is its area?"),
        (*MEDIAN, "What is the median of 100,200, 5?"),
        ("Start with 5. Add 3. Multiply by 2.", [5, 3, 2], "Start with 5. Multiply by 2. Add 3."),
        ("A car goes 60 miles. How many km?", [60], "A car goes 60 km. How many miles?"),
        (
            "It weighs 7 kg on Earth. Find its weight on Mars.",
            [7],
            "Find its weight on Earth. It weighs 7 kg on Mars.",
        ),
        ("Ann keeps 5 of 9 pens. How many are left?", [5, 9], "How many are left? Ann uses 5 of 9 pens."),
        (
            "I have 9. I lose half. I buy 3. How many now?",
            [9, 3],
            "I have 9. I buy 3. I lose half. How many now?",
        ),
        ("Sum the squares of the cubes to 9", [9], "Up to 9, sum the cubes of the squares"),
        ("There are 7 red and 2 blue. Both red?", [7, 2], "There are 7 red and 2 blue. Both blue?"),
        ("What is a 20% discount on $50?", [20, 50], "What is $50 with a 20% discount?"),
        ("Ann is 30. How old will she be in 5 years?", [30, 5], "Ann will be 30 in 5 years. How old is she?"),
        ("Is 3 a factor of 12?", [3, 12], "Does 12 have a factor of 3?"),
        ("What is the square root of 16?", [16], "What has a square root of 16?"),
        ('Does "banana" contain "nan"?', ["banana", "nan"], 'Is "nan" in "banana"?'),
        ("4 tickets cost 20. How much is a ticket?", [4, 20], "4 tickets cost 20. How much are the tickets?"),
        ("Chance of a 6 in 3 rolls?", [6, 3], "Chance of a 6 in all 3 rolls?"),
        (*MEDIAN, "What is the median of 12 500 and 13 250?"),
        ("What is 20% of 50?", [20, 50], "20% is 50. What is it?"),
        ("3 pens cost 12. What does each pen cost?", [3, 12], "3 pens cost 12 each. What do pens cost?"),
        (*MEDIAN, "What is the median of 2 million 500 thousand and 3 million?"),
        *[
            ("Double 8", [8], f"Double {n}")
            for n in ("hundreds", "o", "one thousand two dozen", "9" * 5000, "7" * 35 + " thousand")
        ],
        ("What is 2 plus 3, squared?", [2, 3], "What is 2 plus 3 squared?"),
        ("Compute n! when n is 5.", [5], "Compute n when n is 6."),
        ("What is 12 : 4?", [12, 4], "What is 12 and 4?"),
        (*MEDIAN, "What is the median of 1,5 and 2,5?"),
        ("What is 3,5 times 4?", [3.5, 4], "What is 3 and 5 times 4?"),
        ("Double 3.600 euros", [3600], "Double 3.6 euros"),
        ("Halve 2.5", [2.5], "Halve 1.200"),
        ("Convert 5 Cal to joules", [5], "Convert 5 cal to joules"),
        ("Convert 5 MB to bits", [5], "Convert 5 Mb to bits"),
        ("Is 7 prime?", [7], "Find 7 primes."),
        ("Compute 5!", [5], "Compute 5."),
        ("What is 5 - 3?", [5, 3], "What is 5 -3?"),
        ("Sum the integers from 1 to 9", [9], "Sum the integers from 2 to 9"),
        # Which 2 is the argument cannot be told, and 600 may follow from 20.
        ("What is 2 to the power 2?", [2], "What is 3 to the power 3?"),
        ("Tile 20 by 30.", [20, 30, 600], "Tile 25 by 30."),
    ],
)
def test_anything_that_could_change_the_answer_is_refused(stored, arguments, asked):
    assert arguments_for(stored, arguments, asked) is None


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Mary Ann and Tom share 12 sweets.", "Mary, Ann and Tom share 12 sweets."),
        ("Mary Ann and Tom share 12 sweets.", "Mary\nAnn and Tom share 12 sweets."),
        ("Share 12 among Mary, Ann; Tom.", "Share 12 among Mary; Ann, Tom."),
        ("Buy 12 each of ice cream and cake.", "Buy 12 each of ice, cream and cake."),
        ("12 boys who are late leave.", "12 boys, who are late, leave."),
        ("Add 12. If it rains add more.", "Add 12 if it rains. Add more."),
        ("Add 12, and square.", "Add 12 and square."),
        ("Take 12: 4 times.", "Take 12; 4 times."),
        ("Sum the first row of 12 2\n3 4", "Sum the first row of 12 2 3\n4"),
        ("Sum 12, 1/2", "Sum 12 1/2"),
        ("Count 12, 1/2", "Count 12 and 1/2"),
        ("Sum 12, -3", "Sum 12 -3"),
        ("Convert 12 mol to mmol.", "Convert 12 mol to Mmol."),
        ("Convert 12 mmol to mol.", "Convert 12 Mmol to mol."),
        ("mmol in 12 mol?", "Mmol in 12 mol?"),
        ("Take 12 kg. mg in that?", "Take 12 kg. Mg in that?"),
        ("Give 12 J in cal.", "Give 12 J in Cal."),
        ("Price 12 tins of polish wax.", "Price 12 tins of Polish wax."),
        ("A = 12. a = 3. Find a.", "a = 12. A = 3. Find a."),
        ("Give 12 J in calories.", "Give 12 J in Calories."),
        ("Give 12 rem in mrem.", "Give 12 rem in Mrem."),
        ("Weigh 12 5 kg bags.", "Weigh 12 and 5 kg bags."),
        ("Weigh 12 mol of CO2.", "Weigh 12 mol of CO 2."),
        ("Run:\n for a in b:\n  n += 12\n  n += n", "Run:\n for a in b:\n  n += 12\n n += n"),
    ],
)
def test_punctuation_and_case_that_can_change_the_meaning_count(first, second):
    assert arguments_for(first, [12], second) is None
    assert arguments_for(second, [12], first) is None
    assert arguments_for(first, [12], first.replace("12", "14")) == [14]


def test_a_number_with_more_digits_than_a_float_keeps_is_not_taken_for_another():
    assert arguments_for("Halve 2.5", [2.5], "Halve 2.50000000000000000001") is None
    assert arguments_for("Halve 2.5", [2.5], "Halve 123456789012345678.5") is None


@pytest.mark.parametrize(
    ("body", "wanted"), [("a * b", [3.5, 4]), ("a * b // 1", None), ("int(a) * b", None)]
)
def test_a_fraction_is_given_only_to_a_formula(body, wanted):
    asked = "A rectangle has width 3.5 and height 4. What is its area?"
    assert arguments_for(*RECTANGLE, asked, f"def solve(a, b): return {body}") == wanted


@pytest.mark.parametrize(
    ("spelled", "value"),
    [
        ("a dozen", 12),
        ("half a dozen", 6),
        ("Two dozen", 24),
        ("twenty-five", 25),
        ("a hundred and five", 105),
        ("one thousand two hundred", 1200),
        ("1.5 million", 1_500_000),
        ("1.5\xa0million", 1_500_000),
        ("1,200.50", 1200.5),
    ],
)
def test_a_value_is_the_same_however_it_is_spelled(spelled, value):
    stored, asked = "Ann pays $8 for eggs.", f"Ann pays ${spelled} for eggs."
    assert arguments_for(stored, [8], asked, "def solve(n): return n") == [value]
    assert wording.shape(stored) == wording.shape(asked)


def by_the_next_word(text, spans):
    following = (re.match(r"\W*(\w*)", text[end:])[1] for _, end in spans)
    return np.array([np.eye(999)[zlib.crc32(word.encode()) % 999] for word in following], np.float32)


SHOP = "Buy 3 pens at 20 dollars, with 10% off and 1/4 refunded."
COST = "def solve(n, p, d, a, b): return n * p * (1 - d) * (1 - a / b)"


@pytest.mark.parametrize(
    ("asked", "wanted"),
    [
        (
            "With a third refunded and 15 per cent off, at 1,200.50 dollars, buy a dozen pens.",
            [[12, 1200.5, 0.15, 1, 3]],
        ),
        (
            "At 3 dollars buy 20 pens, with 10% off and 1/4 refunded.",
            [[3, 20, 0.1, 1, 4], [20, 3, 0.1, 1, 4]],
        ),
        ("Buy 3 pens, with 10% off and 1/4 refunded.", []),
        ("Buy 3 pens and 7 pads at 20 dollars, with 10% off and 1/4 refunded.", []),
        ("Buy 3 pens at 20 dollars, with 10 off and 1/4 refunded.", []),
        ("Buy 3 pens at 1.200 dollars, with 10% off and 1/4 refunded.", []),
        ("Buy 3,20 pens, with 10% off and 1/4 refunded.", []),
        ("Buy -3 pens at 20 dollars, with 10% off and 1/4 refunded.", []),
    ],
)
def test_quantities_are_aligned_in_any_order_and_none_may_be_missing_or_left_over(asked, wanted):
    found = alignments(SHOP, [3, 20, 0.1, 1, 4], COST, asked, by_the_next_word, may_vary=True)
    assert [each.arguments for each in found] == wanted
    assert all(asked.startswith(slot.asked, slot.start) for each in found for slot in each.slots)


@pytest.mark.parametrize(
    ("arguments", "program", "may_vary"),
    [
        ([3], "def solve(n): return n * 20", True),
        ([3, 20], "def solve(n, p): return n * 20", True),
        ([3, 20], "def solve(n, p): return n * p", False),
    ],
)
def test_a_value_that_the_program_does_not_take_must_stay(arguments, program, may_vary):
    given = ("Buy 3 pens at 20 dollars.", arguments, program)
    assert alignments(*given, "At 20 dollars, get 3 pens.", by_the_next_word, may_vary=may_vary)
    assert not alignments(*given, "At 25 dollars, get 3 pens.", by_the_next_word, may_vary=may_vary)


RUN, PAY = "Ann runs 30 minutes at 2 steps a second.", "Ann earns $30 a day. What does she earn in 2 days?"


@pytest.mark.parametrize(
    ("stored", "body", "asked", "wanted"),
    [
        (RUN, "a * 60 * b", RUN.replace("30 minutes", "3\u202fhours"), [[180, 2]]),
        (RUN, "a * 60 * b", RUN.replace("30 minutes", "half an hour"), [[30, 2]]),
        (PAY, "a * b", PAY.replace("2 days", "3 weeks"), [[30, 21]]),
        (PAY, "a * b", PAY.replace("2 days", "half a day"), [[30, 0.5]]),
        # A day of work is not 24 hours, and a month has no one number of days.
        (PAY, "a * b", PAY.replace("2 days", "48 hours"), []),
        (PAY, "a * b", PAY.replace("2 days", "3 months"), []),
        ("Divide 30 m^2 by 2 m.", "a / b", "Divide 300000 cm^2 by 2 m.", []),
        # The answer's unit may rest on the entry's, as a watt does on the second.
        (PAY, "a * b", PAY.replace("2 days", "3 weeks").replace("a day", "a week"), []),
        ("Lend 30 for 2 years at a fixed rate.", "a * b", "Lend 30 for 6 months at a fixed rate.", []),
        (RUN, "a * 60 * b", RUN.replace("30 minutes", "3 hours").replace("a second", "a minute"), []),
    ],
)
def test_another_unit_is_converted_or_declined(stored, body, asked, wanted):
    def by_place(text, spans):
        return np.array([np.eye(9)[sorted({*spans}).index(span)] for span in spans], np.float32)

    found = alignments(stored, [30, 2], f"def solve(a, b): return {body}", asked, by_place, may_vary=True)
    assert [each.arguments for each in found] == wanted


@given(
    st.lists(
        st.sampled_from(
            [
                "1",
                "0",
                "/",
                " ",
                "%",
                "a",
                "half",
                "dozen",
                "third",
                "one",
                "and",
                "-",
                " hour",
                ".",
                '"',
                "İ",
            ]
        ),
        max_size=14,
    )
)
def test_any_text_is_aligned_or_declined(pieces):
    asked = "".join(pieces)
    for found in alignments(
        "Take 1/2 of it.", [1, 2], "def solve(a, b): return a / b", asked, by_the_next_word, may_vary=True
    ):
        assert len(found.arguments) == 2


@given(st.text("ab 12.,-'\"?!%\n", max_size=30), st.text(max_size=30))
def test_a_question_with_another_word_added_never_matches(stored, more):
    assert arguments_for(stored, [1], f"zebra {more} {stored}") is None


def test_answers_are_compared_by_value():
    assert all(
        answers.same(*pair) for pair in [("070", "70"), ("1,200", "1200.0"), ("1/2", ".5"), ("TRUE", "true")]
    )
    assert answers.same(answers.written(0.1 + 0.2), "0.3") and answers.same("[1,2]", "[1, 2]")
    assert [answers.written(v) for v in (12345678901.23 + 0.02, 10.0**23)] == ["12345678901.25", "1e+23"]
    big = 10**30
    assert not any(answers.same(*pair) for pair in [(str(big), str(big + 1)), ("3,5", "35"), ("Ab", "ab")])


@pytest.mark.parametrize(
    ("reply", "final"),
    [
        ("So \\boxed{70}. That took 3 steps.", "70"),
        ("The answer is 12, as 3 * 4.", "12"),
        ("3 * 4 = 1,200.", "1,200"),
    ],
)
def test_the_final_answer_of_a_free_reply(reply, final):
    assert answers.final(reply) == final


@given(
    st.lists(st.sampled_from(["word", " ", "\n", "\n\n", ". ", "# Head\n", "x" * 130, "\f"]), max_size=200)
)
def test_pages_hold_all_the_text_and_cite_their_own_lines(pieces):
    text = "".join(pieces)
    pages, lines = list(paging.cut(text, 100)), text.split("\n")
    assert "".join("".join(page.text.split()) for page in pages) == "".join(text.split())
    for page in pages:
        assert 0 < len(page.text) <= 100 and page.text in "\n".join(
            lines[page.first_line - 1 : page.last_line]
        )
