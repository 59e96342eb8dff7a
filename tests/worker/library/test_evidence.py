"""An answer for other values is verified only with evidence for those values, and it is exact."""

import random
from fractions import Fraction

import pytest

from kvgraft_worker.library import Library, Problem, Sandbox
from kvgraft_worker.library.matching import answers
from kvgraft_worker.library.programs import evidence, tracing

pytestmark = pytest.mark.usefixtures("bubblewrap")

BUSES = {
    "question": "There are 120 pupils, and 40 to a bus. How many buses are needed?",
    "program": "def solve(n, seats): return n / seats",
    "arguments": [120, 40],
    "answer": 3,
}
SECOND_CASE = {"examples": [{"arguments": [100, 50], "answer": 2}]}
LARGE = 123_456_789_012_345_679


def program(body):
    imports = ["import datetime, decimal, functools, heapq, itertools, math, operator, re, statistics"]
    imports += [
        "from collections import Counter",
        "from decimal import Decimal",
        "from fractions import Fraction",
    ]
    return "\n".join([*imports, f"def solve(a, b):\n    return {body}"])


def weigh(body, cases, asked):
    """The first of the cases is the entry's own."""
    (arguments, answer), *examples = [(given, str(answer)) for given, answer in cases.items()]
    return evidence.weigh(Sandbox(), Problem("?", program(body), arguments, answer, tuple(examples)), asked)


def test_an_answer_without_evidence_is_given_and_marked_as_not_verified(library, says):
    def ask(pupils, **options):
        return library.ask(BUSES["question"].replace("120", str(pupils)), **options)

    library.add([BUSES])
    alone = ask(160)
    assert (alone.answer, alone.mode, alone.verified) == ("4", "transfer", False)
    assert "another value than 120" in alone.reason and ask(120).verified
    library.add([BUSES | SECOND_CASE])
    assert ask(160).verified and ask(160).reason is None
    broken = ask(130)
    assert (broken.answer, broken.verified) == (
        "3.25",
        False,
    ) and "answer is a positive fraction" in broken.reason
    assert not Library.inspect_receipt(broken.receipt).verified
    refused = ask(130, verified_only=True)
    assert (refused.answer, refused.mode) == ("", "unverified") and "fraction" in refused.reason
    says(library, "130, 40)")
    read_out = ask(130, read_out=True)
    assert (read_out.answer, read_out.verified) == ("3.25", False) and read_out.tokens_grafted


def test_an_evaluation_counts_only_transfers_with_evidence_as_verified(library, says):
    library.add([BUSES | SECOND_CASE])
    says(library, "130, 40)")
    asked = [{"question": BUSES["question"].replace("120", n), "answer": 4} for n in ("130", "160")]
    scores = library.evaluate(asked, "receipts.json")
    assert (scores.direct.correct, scores.direct.verified, scores.direct.verified_wrong) == (1, 1, 0)
    assert scores.graft.verified == 0 and Library.check_receipts("receipts.json") == (scores, True)


def test_of_two_entries_in_the_same_words_the_one_with_examples_answers(library):
    other = {"question": BUSES["question"].replace("120", "200"), "arguments": [200, 40], "answer": 5}
    library.add([BUSES, BUSES | other | SECOND_CASE])
    assert library.ask(BUSES["question"].replace("120", "160")).verified


EVEN = {(120, 40): 3, (100, 50): 2}
DRAINED = {(50, 20): 30, (9, 4): 5}


@pytest.mark.parametrize(
    ("body", "cases", "asked", "answer", "why"),
    [
        ("a / b", EVEN, [130, 40], "3.25", "the answer is a positive fraction"),
        ("a - b", DRAINED, [50, 80], "-30", "the answer is a negative whole number"),
        # The answer looks right, and a step on the way does not.
        ("a // b", EVEN, [130, 40], "3", "`a // b` leaves a remainder"),
        ("int(a / b)", EVEN, [130, 40], "3", "`int(a / b)` leaves a remainder"),
        ("round(a / b)", EVEN, [130, 40], "3", "`round(a / b)` rounds digits away"),
        ("divmod(a, b)[0]", EVEN, [130, 40], "3", "`divmod(a, b)` has a positive whole number second"),
        ("a / b * 400", {(120, 40): 1200, (100, 50): 800}, [130, 40], "1300", "fraction"),
        ("a // b + 1", {(130, 40): 4, (70, 50): 2}, [120, 40], "4", "leaves no remainder"),
        ("abs(a - b)", DRAINED, [50, 80], "30", "`a - b` is a negative"),
        ("a - b + 100", {(50, 20): 130, (9, 4): 105}, [50, 80], "70", "`a - b` is a negative"),
        ("a - b if a < 99 else 7", DRAINED, [500, 20], "7", "`a < 99` is false"),
        (
            "f'{a / b:g} buses'",
            {(120, 40): "3 buses", (80, 20): "4 buses"},
            [130, 40],
            "3.25 buses",
            "fraction",
        ),
        ("Decimal(a) / b", EVEN, [130, 40], "3.25", "fraction"),
        ("round(a / b)", {(13, 4): 3, (9, 5): 2}, [10, 4], "2", "rounds a half"),
        # The entry's 5 is a constant of the program.
        ("5 * b + 0 * a", {(5, 2): 10}, [9, 2], "10", "another value than 5"),
        ("5 * b + 0 * a", {(5, 2): 10, (5, 3): 15}, [9, 2], "10", "another value than 5"),
        ("5 * b + 0 * a", {(5, 2): 10, (7, 0): 0}, [9, 2], "10", "constant 5 may stand for"),
        ("min(a, 5) * b", {(5, 2): 10, (3, 2): 6}, [9, 2], "10", "takes its argument 2"),
        ("a**5 + b", {(5, 2): 3127, (1, 3): 4}, [9, 2], "59051", "constant 5 may stand for"),
        # The entry's 20 percent is written as 0.8, and the example hides that.
        ("0.8 * b + 0 * a", {(20, 10): 8, (30, 0): 0}, [50, 10], "8", "constant 0.8 may stand for"),
        ("a + b" + " + 5 - 5" * 40, {(5, 2): 7, (6, 3): 9}, [9, 2], "11", "too many"),
        # A tie shows neither way, and each link of a condition counts.
        ("min(a, b)", {(4, 4): 4, (6, 6): 6}, [9, 2], "2", "takes its argument 2"),
        ("max([a, b])", {(4, 3): 4, (6, 5): 6}, [2, 9], "9", "takes its argument 2"),
        ("a if 3 < a < 50 else b", {(1, 2): 2, (2, 3): 3}, [90, 7], "7", "`3 < a` is true"),
        ("a if a > 50 or b > 50 else 0", {(60, 2): 60, (70, 3): 70}, [9, 90], "9", "`a > 50` is false"),
        ("{1: 10, 2: 20}.get(a, 5) * b", {(1, 2): 20, (2, 3): 60}, [7, 2], "10", "takes its default"),
        ("round(a / b)", {(14, 4): 4, (3, 2): 2}, [10, 4], "2", "rounds a half down"),
        ("f'{a / b:.1f}'", {(1, 2): "0.5", (3, 5): "0.6"}, [1, 3], "0.3", "rounds digits away"),
        ("3 + 0 * a * b", {(120, 40): 3, (150, 50): 3}, [160, 40], "3", "another value than 120"),
        ("a + b", {(1, 2): 3, (4, 5): 10}, [7, 8], "15", "now gives 9"),
        ("int(math.sqrt(a)) + b", {(9, 1): 4, (16, 2): 6}, [10**18 - 1, 1], "1000000001", "more digits"),
        (
            "[a / b]",
            {(120, 40): [3.0], (100, 50): [2.0]},
            [2 * LARGE, 2],
            "[1.2345678901234568e+17]",
            "digits",
        ),
    ],
)
def test_what_the_known_cases_do_not_show_is_not_verified(body, cases, asked, answer, why):
    found = weigh(body, cases, asked)
    assert found.answer == answer and why in found.doubt


@pytest.mark.parametrize(
    ("body", "cases", "asked", "answer"),
    [
        ("a / b", EVEN, [160, 20], "8"),
        ("math.ceil(a / b)", {(120, 40): 3, (70, 50): 2}, [130, 40], "4"),
        ("a - b", DRAINED | {(3, 8): -5}, [50, 80], "-30"),
        ("2 * a + b", {(2, 1): 5, (7, 3): 17}, [9, 1], "19"),
        ("sum(k * k for k in range(a + 1)) + b", {(20, 1): 2871, (2, 1): 6}, [3, 1], "15"),
        ("3 + 0 * a * b", {(120, 40): 3, (150, 50): 3}, [150, 50], "3"),
        ("a[::-1] + b", {("ab", "!"): "ba!", ("cdef", "!"): "fedc!"}, ["xyz", "!"], "zyx!"),
        ("a / b", EVEN, [2 * LARGE, 2], str(LARGE)),
        ("float(a) / b", EVEN, [2 * LARGE, 2], str(LARGE)),
        ("a / b if type(a / b) is float else None", EVEN, [160, 40], "4"),
        ("min(float('inf'), a * b)", {(2, 3): 6, (4, 5): 20}, [6, 7], "42"),
    ],
)
def test_what_they_show_is_verified(body, cases, asked, answer):
    assert weigh(body, cases, asked) == evidence.Weighed(answer, None)


@pytest.mark.parametrize(
    ("body", "arguments", "answer"),
    [
        ("a / b", [LARGE, 2], "61728394506172839.5"),
        ("a / b", [LARGE, 3], "41152263004115226.3333"),
        ("a * 0.1 * b", [LARGE, 10], str(LARGE)),
        ("a * b", [LARGE, 1.5], "185185183518518518.5"),
        ("a * b**-1", [LARGE, 10], "12345678901234567.9"),
        ("int(a / b)", [LARGE, 1], str(LARGE)),
        ("math.ceil(a / b)", [LARGE, 2], "61728394506172840"),
        ("round(a / b, 1)", [LARGE, 3], "41152263004115226.3"),
        ("abs(-sum([a / b, a / b]))", [LARGE, 2], str(LARGE)),
        ("a / b == a // b", [LARGE, 2], "false"),
        ("a - b", [1000000.1, 1000000], "0.1"),
        ("int(a * b)", [0.29, 100], "29"),
        ("a * b", [1234567.891, 1000.001], "1234569125.567891"),
        ("a / b", [10, 3], "3.33333333333"),
        ("a * b", [1 / 3, 3], "1"),
        ("f'{a / b:.2f} or {a / b}'", [1, 8], "0.12 or 0.125"),
        ("statistics.mean([a / 2, b / 2])", [1, 2], "0.75"),
    ],
)
def test_arithmetic_is_exact(body, arguments, answer):
    [traced] = tracing.trace(Sandbox(), program(body), [arguments])
    assert (traced.answer, traced.is_rounded) == (answer, False)


FIVES = {((2, 4, 6, 8, 10), 0): 6, ((1, 2, 3, 4, 5), 0): 3}
COAT = {(200, 20): 160, (50, 0): 50}


@pytest.mark.parametrize(
    ("wrong", "right", "cases", "asked", "answer", "example"),
    [
        ("sum(a) / 5", "sum(a) / len(a)", FIVES, [[10, 20, 30], 0], "20", {((1, 3), 0): 2}),
        ("sorted(a)[2]", "sorted(a)[len(a) // 2]", FIVES, [[*range(1, 10)], 0], "5", {((7, 8, 9), 0): 8}),
        (
            "a[2]",
            "a[len(a) // 2]",
            {("apple", 0): "p", ("lemon", 0): "m"},
            ["pineapple", 0],
            "a",
            {("fig", 0): "i"},
        ),
        (
            "a.split()[2]",
            "a.split()[-1]",
            {("a b c", 0): "c", ("dd e f", 0): "f"},
            ["g h i j", 0],
            "j",
            {("k l m n o", 0): "o"},
        ),
        (
            "sum(a[0]) / 2",
            "sum(a[0]) / len(a[0])",
            {(((1, 3),), 0): 2, (((4, 6),), 0): 5},
            [[[2, 4, 6]], 0],
            "4",
            {(((7,),), 0): 7},
        ),
        (
            "sum(map(int, str(a))) / 2",
            "sum(map(int, str(a))) / len(str(a))",
            {(13, 0): 2, (46, 0): 5},
            [246, 0],
            "4",
            {},
        ),
        # The example has another length, and still hides the constant.
        (
            "sum(a) / 5",
            "sum(a) / len(a)",
            FIVES | {((1, -1), 0): 0},
            [[10, 20, 30], 0],
            "20",
            {((1, 3), 0): 2},
        ),
        *(
            (f"{paid} if b > 0 else a", "a * (100 - b) / 100 if b > 0 else a", COAT, [200, 30], "140", {})
            for paid in ("a * 80 / 100", "a - a / 5", "a * 4 / 5", "a * Fraction('0.8')")
        ),
        # The argument is used too, so only a rival finds the constant.
        (
            "b + a * 120 / 100 if b else a",
            "b + a * (100 + b) / 100 if b else a",
            {(200, 20): 260, (50, 0): 50},
            [200, 30],
            "290",
            {},
        ),
        (
            "(-5 if a < 0 else a) + b",
            "(a if a < 0 else a) + b",
            {(-5, 20): 15, (3, 4): 7},
            [-9, 20],
            "11",
            {},
        ),
        ("a + (120 if b else 0) + b", "a + b * 60 + b", {(1, 2): 123, (5, 0): 5}, [1, 3], "184", {}),
    ],
)
def test_a_constant_that_stands_for_a_length_or_an_argument_is_not_verified(
    wrong, right, cases, asked, answer, example
):
    found = weigh(wrong, cases, asked)
    assert found.answer != answer and "needs an example" in found.doubt
    assert weigh(right, cases | example, asked) == evidence.Weighed(answer, None)


def test_a_list_of_the_entrys_length_needs_no_example_of_another():
    assert weigh("sum(a) / 5", FIVES, [[5, 5, 5, 5, 10], 0]) == evidence.Weighed("6", None)


@pytest.mark.parametrize(
    "body",
    [
        "int(Decimal(a) // Decimal(b))",
        "Fraction(a) // b",
        "operator.floordiv(a, b)",
        "functools.reduce(operator.floordiv, [a, b])",
        "list(itertools.accumulate([a, b], func=operator.floordiv))[1]",
        "functools.partial(operator.floordiv, a)(b)",
        "int(divmod(Decimal(a), b)[0])",
        "sum(1 for start in range(0, a, b) if start + b <= a)",
        "datetime.timedelta(a) // datetime.timedelta(b)",
    ],
)
def test_a_division_in_any_spelling_needs_a_case_with_a_remainder(body):
    assert "leaves a remainder" in weigh(body, EVEN, [130, 40]).doubt
    assert weigh(body, EVEN, [160, 40]) == evidence.Weighed("4", None)
    assert weigh(body, EVEN | {(70, 30): 2}, [130, 40]) == evidence.Weighed("3", None)


@pytest.mark.parametrize(
    ("body", "cases", "whole", "broken", "why"),
    [
        ("math.isqrt(a)", {(144, 0): 12, (81, 0): 9}, (100, "10"), 150, "remainder"),
        ("a >> 2", {(8, 0): 2, (12, 0): 3}, (16, "4"), 18, "remainder"),
        ("a & -4", {(8, 0): 8, (12, 0): 12}, (16, "16"), 18, "remainder"),
        ("str(a)[:3]", {(1.5, 0): 1.5, (2.5, 0): 2.5}, (3.5, "3.5"), 3.75, "remainder"),
        ("f'{a!s:.3}'", {(1.5, 0): 1.5, (2.5, 0): 2.5}, (3.5, "3.5"), 3.75, "remainder"),
        ("math.floor(a)", {(2, 0): 2, (3, 0): 3}, (4, "4"), 4.5, "remainder"),
        ("'%d' % a", {(2, 0): 2, (3, 0): 3}, (4, "4"), 4.5, "remainder"),
        ("sum(map(int, [a]))", {(2, 0): 2, (3, 0): 3}, (4, "4"), 4.5, "remainder"),
        ("round(a, -1)", {(21, 0): 20, (38, 0): 40}, (52, "50"), 25, "half"),
        ("datetime.timedelta(hours=a).days", {(48, 0): 2, (72, 0): 3}, (96, "4"), 100, "whole hours"),
    ],
)
def test_other_roundings_need_a_case_that_rounds_so(body, cases, whole, broken, why):
    value, answer = whole
    assert weigh(body, cases, [value, 0]) == evidence.Weighed(answer, None)
    assert why in weigh(body, cases, [broken, 0]).doubt


@pytest.mark.parametrize(
    "body",
    [
        "'%.2f' % (a / b)",
        "'%s%.2f' % ('', Fraction(a, b))",
        "'%(share).2f' % {'share': a / b}",
        "f'{a / b:*>9,.2f}'.strip('*')",
        "f'{a / b:.{1 + 1}f}'",
        "f'{a / b:.2g}'",
        "f'{a / b:.1e}'",
        "int(f'{a / b:.0%}'[:-1]) / 100",
        "f'{Decimal(a) / b:.2f}'",
        "'{:.2f}'.format(a / b)",
        "'{share:.2f}'.format_map({'share': a / b})",
        "next(map('{:.2f}'.format, [a / b]))",
        "format(a / b, '.2f')",
        "round(Fraction(a * 100, b)) / 100",
        "round(Decimal(a) / b, 2)",
        "next(map(round, [a / b], [2]))",
        "(Decimal(a) / b).quantize(Decimal('0.01'))",
        "(Decimal(a * 100) / b).to_integral_value() / 100",
        "setattr(decimal.getcontext(), 'prec', 2) or Decimal(a) / b",
    ],
)
def test_a_half_in_any_spelling_needs_a_case_with_a_half(body):
    cases = {(1, 3): "0.33", (4, 7): "0.57"}
    assert "rounds a half down" in weigh(body, cases, [1, 8]).doubt
    found = weigh(body, cases, [2, 3])
    assert answers.same(found.answer, "0.67") and found.doubt is None


@pytest.mark.parametrize(
    "body",
    [
        "a.__floordiv__(b)",
        "eval('a // b')",
        "operator.methodcaller('__floordiv__', b)(a)",
        "next(map(int.__floordiv__, [a], [b]))",
        "int(decimal.Context().divide_int(a, b))",
        "operator.ifloordiv(a, b)",
    ],
)
def test_a_call_that_cannot_be_followed_is_verified_only_for_a_known_case(body):
    found = weigh(body, EVEN, [130, 40])
    assert found.answer == "3" and "cannot be followed" in found.doubt
    assert weigh(body, EVEN, [100, 50]) == evidence.Weighed("2", None)


def test_numpy_is_taken_to_round():
    source = "import numpy\ndef solve(a, b): return int(numpy.floor_divide(a, b))"
    entry = Problem("?", source, (120, 40), "3", (((100, 50), "2"),))
    found = evidence.weigh(Sandbox(isolated=False), entry, [130, 40])
    assert found.answer == "3" and "`numpy.floor_divide(a, b)` may round" in found.doubt


def test_calls_that_do_not_round_are_verified():
    source = """
import collections, dataclasses, datetime, functools, heapq, itertools, math, re

@dataclasses.dataclass
class Pair:
    size: int
    def doubled(self):
        return 2 * self.size

@functools.lru_cache(maxsize=None)
def same(n):
    return n

def solve(n):
    items = sorted(map(abs, [n, -n]), key=str)
    items.sort(key=lambda item: -item)
    heapq.heappush(items, math.gcd(n, n))
    counts = collections.Counter(re.findall("x", "x" * n))
    queue = collections.deque(itertools.chain(dict.fromkeys(items).keys()))
    day = datetime.date.fromordinal(n).toordinal()
    return Pair(same(queue.popleft())).doubled() + counts.most_common()[0][1] + counts.get("x", 0) + day
"""
    entry = Problem("?", source, (30,), "150", (((40,), "200"),))
    assert evidence.weigh(Sandbox(), entry, [50]) == evidence.Weighed("250", None)


def test_random_formulas_give_what_fractions_give():
    chance = random.Random(0)

    def formula(depth):
        if not depth:
            return chance.choice("ab")
        operator = chance.choice(["+", "-", "*", "/", "//", "%"])
        right = formula(depth - 1) if operator in "+-*" else chance.choice("ab")
        return f"({formula(depth - 1)} {operator} {right})"

    formulas = [formula(3) for _ in range(40)]
    source = "def solve(n, a, b):\n" + "".join(
        f"    if n == {n}: return {f}\n" for n, f in enumerate(formulas)
    )
    cases = [[n, chance.randrange(1, 10**18), chance.randrange(1, 10**6) / 100] for n in range(len(formulas))]
    wanted = [eval(formulas[n], {"a": Fraction(a), "b": Fraction(str(b))}) for n, a, b in cases]
    traced = tracing.trace(Sandbox(), source, cases)
    assert [each.answer for each in traced] == [answers.written(Fraction(each)) for each in wanted]


def test_a_traced_program_does_what_it_does_in_plain_python():
    source = """
from __future__ import annotations
import copy, dataclasses, itertools

@dataclasses.dataclass
class Box:
    size: float | None = 0.5

class Crate(Box):
    def __init__(self):
        super().__init__(1.5)

total = 0

def solve(n):
    global total
    box, shares, places = Crate(), [8, 8], itertools.count()
    box.size *= n
    shares[0] /= 4
    shares[next(places)] += 1
    alias = shares
    alias += [copy.deepcopy(box.size)]
    while (n := n - 1) > 0:
        total += n
    match box.size:
        case 6.0:
            return [shares, total, "%.1f" % box.size, next(places), isinstance(box.size, float)]
"""
    sandbox = Sandbox()
    first, second = tracing.trace(sandbox, source, [[4], [4]])
    assert first.answer == second.answer == sandbox.solve(source, [4]) == '[[3.0, 8, 6.0], 6, "6.0", 1, true]'


def test_a_program_that_cannot_be_traced_still_answers_but_is_not_verified():
    found = weigh("a / b if (a / b).__class__ is float else None", EVEN, [160, 40])
    assert found.answer == "4" and "could not be followed" in found.doubt


@pytest.mark.parametrize(
    ("body", "why"),
    [
        (
            "try:\n        return a - [0, 1, 2, 3][b]\n    except IndexError:\n        return a",
            "IndexError:` runs",
        ),
        (
            "match b:\n        case 2 | 3:\n            return a - b\n        case _:\n            return a",
            "_:` runs",
        ),
    ],
)
def test_a_handler_or_case_that_no_known_case_has_run_is_not_verified(body, why):
    entry = Problem("?", f"def solve(a, b):\n    {body}", (10, 2), "8", (((20, 3), "17"),))
    assert evidence.weigh(Sandbox(), entry, [30, 3]) == evidence.Weighed("27", None)
    found = evidence.weigh(Sandbox(), entry, [30, 9])
    assert found.answer == "30" and why in found.doubt


def test_a_run_too_long_to_trace_still_answers_but_is_not_verified():
    found = weigh("sum(k % b for k in range(a))", {(4, 2): 2, (6, 2): 3}, [1_100_000, 2])
    assert found.answer == "550000" and "1,000,000 steps" in found.doubt


def test_an_answer_that_an_earlier_version_stored_rounded_is_given_exactly():
    rounded = weigh("a / b", {(LARGE, 2): "6.17283945061728e+16"}, [LARGE, 2])
    assert rounded == evidence.Weighed("61728394506172839.5", None)
    wrong = weigh("int(a / b)", {(LARGE, 1): int(LARGE / 1)}, [LARGE, 1])
    assert wrong.answer == str(LARGE) and "exact arithmetic" in wrong.doubt


def test_an_answer_of_another_sign_or_from_a_constant_is_not_verified(library):
    tank = "A tank holds 50 litres, and drains 20. How much is left?"
    boxes = "There are 5 boxes of 4 pens, and one spare pen for each box. How many pens are there?"
    drained = {"arguments": [50, 20], "answer": 30, "examples": [{"arguments": [9, 4], "answer": 5}]}
    packed = {"arguments": [5, 4], "answer": 25}
    library.add(
        [
            {"question": tank, "program": "def solve(had, lost): return had - lost", **drained},
            {"question": boxes, "program": "def solve(boxes, pens): return boxes * pens + 5", **packed},
        ]
    )
    found = map(library.ask, (tank.replace("20", "30"), tank.replace("20", "80"), boxes.replace("5", "9")))
    assert [(each.answer, each.verified) for each in found] == [("20", True), ("-30", False), ("41", False)]


def test_an_entry_with_18_digits_is_stored_and_answered_exactly(library):
    halve = {"question": f"Halve {LARGE}.", "program": "def solve(n): return n / 2", "arguments": [LARGE]}
    assert library.add([halve | {"answer": "61728394506172838.5"}])[0].status == "rejected"
    # As a JSON number, the answer has lost digits before the library sees it.
    for answer in ("61728394506172839.5", 61728394506172839.5):
        assert library.add([halve | {"answer": answer, "examples": [{"arguments": [6], "answer": 3}]}])[0].ok
        assert library.ask(halve["question"]).answer == "61728394506172839.5"
    found = library.ask("Halve 987654321987654322.")
    assert (found.answer, found.verified) == ("493827160993827161", True)
    assert Library.check_answer(found.receipt) and library.recheck()[0].ok
