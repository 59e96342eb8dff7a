"""Answers that cost no token, matches by meaning, corrections and adaptation, each with its receipt."""

import copy
from types import SimpleNamespace

import pytest

import kvgraft
from kvgraft_worker.library import Library, Rejected
from kvgraft_worker.library.storage.store import LibraryStore
from tests.support.artifacts import files_holding
from tests.support.receipts import signed_again

PENS = {
    "question": "Ann has 30 pens. She gives away 12 pens. How many pens does she have left?",
    "program": "def solve(had, given):\n    return had - given",
    "arguments": [30, 12],
    "answer": 18,
    "examples": [{"arguments": [9, 4], "answer": 5}],
}
REWORDED = "After giving away a dozen of her 50 pens, how many pens does Ann have left?"


@pytest.fixture
def entry(library):
    return library.add([PENS])[0].entry


@pytest.fixture
def judge(library, monkeypatch):
    """It is as sure as it is told to be. The real one is in the last test."""
    told = SimpleNamespace(name="told", sure=1.0, asked=[])
    told.entails = lambda *pair: told.asked.append(pair) or told.sure
    monkeypatch.setattr(library.workspace, "has_judge", lambda _: True)
    monkeypatch.setattr(library.workspace, "judge", lambda _: told)
    monkeypatch.setattr("kvgraft_worker.library.finding._NOT_FAR", 0)
    return told


def test_a_recurrence_and_other_values_load_no_model(entry, registry):
    library = Library(registry)
    own, other = (library.ask(PENS["question"].replace("30", had)) for had in ("30", "forty-five"))
    assert [(a.answer, a.mode, a.entry, a.verified, a.decode_tokens) for a in (own, other)] == [
        ("18", "recurrence", entry, True, 0),
        ("33", "transfer", entry, True, 0),
    ]
    assert (
        registry.verify(own.artifact)
        and Library.check_answer(own.receipt)
        and Library.check_answer(other.receipt)
    )
    assert not Library.check_answer(own.receipt, home="stranger")
    absurd = library.ask(PENS["question"].replace("30", "3"), verified_only=True)
    assert (absurd.answer, absurd.mode) == ("", "unverified") and "negative whole number" in absurd.reason


def test_a_negative_count_is_given_as_not_verified_but_is_no_match_by_meaning(entry, library):
    found = library.ask(PENS["question"].replace("30", "3"))
    assert (found.answer, found.mode, found.verified) == ("-9", "transfer", False)
    reworded = "Of 3 pens, 12 are gone. How many remain?"
    library.correct(reworded, entry, same=True, arguments=[3, 12])
    assert "-9, which is no count" in library.ask(reworded, max_new_tokens=1).reason


def test_a_match_by_meaning_shows_its_alignment_and_is_not_verified(library, entry, judge):
    found = library.ask(REWORDED)
    assert (found.answer, found.mode, found.verified, found.decode_tokens) == ("38", "matched", False, 0)
    assert [(slot.entry, slot.asked) for slot in found.alignment] == [("30", "50"), ("12", "a dozen")]
    restated = PENS["question"].replace("30", "50")
    assert {(REWORDED, restated), (restated, REWORDED)} <= {*judge.asked}
    assert library.ask(REWORDED, verified_only=True).answer == ""
    judge.sure = 0.9
    assert [library.ask(REWORDED, max_new_tokens=0, threshold=t).mode for t in (None, 0.8)] == [
        "unverified",
        "matched",
    ]
    with pytest.raises(kvgraft.InvalidInput, match="threshold"):
        library.ask(REWORDED, threshold=98)


@pytest.mark.parametrize(
    ("stored", "near_miss", "harmless"),
    [
        (
            "Mary Ann and Tom share 12 pens.",
            "Mary, Ann and Tom share 12 pens.",
            "Mary Ann and Tom share 12 Pens.",
        ),
        ("Halve 12 mmol in a flask.", "Halve 12 Mmol in a flask.", "Halve 12 mmol, in a flask."),
    ],
)
def test_a_judge_is_not_trusted_with_a_comma_in_a_list_or_a_units_case(
    library, judge, stored, near_miss, harmless
):
    library.add(
        [{"question": stored, "program": "def solve(n): return n / 2", "arguments": [12], "answer": 6}]
    )
    assert library.ask(near_miss, max_new_tokens=0).mode == "unverified"
    assert library.ask(harmless, max_new_tokens=0).mode == "matched"


def test_an_edited_receipt_is_found_even_if_it_is_signed_again(library, entry, judge, home):
    edits = [
        (PENS["question"], ["answer"], "19"),
        (PENS["question"], ["question"], "How many pens has Bo?"),
        (PENS["question"].replace("30", "31"), ["answer"], "18"),
        (PENS["question"].replace("30", "31"), ["arguments"], [32, 13]),
        (REWORDED, ["mode"], "transfer"),
        (REWORDED, ["arguments"], [51, 13]),
        (REWORDED, ["question"], REWORDED.replace("50", "60")),
        (REWORDED, ["alignment"], []),
        (REWORDED, ["program"], "def solve(a, b): return 38"),
        (REWORDED, ["entry", "question"], "Another?"),
        (REWORDED, ["entry"], None),
        (PENS["question"], ["mode"], "matched"),
        (REWORDED, ["correction"], [REWORDED, [51, 12]]),
    ]
    receipts = {question: library.ask(question).receipt for question in {edit[0] for edit in edits}}
    assert all(map(Library.check_answer, receipts.values()))
    for question, path, value in edits:
        edited = copy.deepcopy(receipts[question])
        (edited[path[0]] if path[1:] else edited)[path[-1]] = value
        with pytest.raises(kvgraft.IntegrityError):
            Library.check_answer(signed_again(edited, home))


def test_a_converted_unit_is_shown_and_its_receipt_checked(library, judge, home):
    asked = "Ann walks for 30 minutes, and takes 2 steps a second. How many steps does she take?"
    program = "def solve(minutes, pace): return minutes * 60 * pace"
    library.add([{"question": asked, "program": program, "arguments": [30, 2], "answer": 3600}])
    found = library.ask(asked.replace("30 minutes", "3 hours"))
    assert (found.answer, found.mode, found.alignment[0].asked) == ("21600", "matched", "3 hours")
    assert Library.check_answer(found.receipt)
    hours, pace = found.receipt["alignment"]
    for edit in (
        {"arguments": [3, 2], "answer": "360", "alignment": [hours | {"entry": "30", "asked": "3"}, pace]},
        {"arguments": [2, 2], "answer": "240", "alignment": [pace | {"argument": 0, "entry": "30"}, pace]},
        {"question": found.receipt["question"] + " Add 500."},
    ):
        with pytest.raises(kvgraft.IntegrityError):
            Library.check_answer(signed_again(found.receipt | edit, home))


def test_a_command_reads_no_index_for_a_recurrence_and_never_uses_a_stale_copy(
    library, entry, registry, home, monkeypatch
):
    def ask():
        return Library(registry).ask(PENS["question"], verified_only=True).answer

    assert ask() == "18"
    with monkeypatch.context() as patch:
        patch.setattr(LibraryStore, "load_with_version", None)
        assert ask() == "18"
    [table] = home.glob("routes/*/*/entries.db")
    table.write_bytes(b"junk" * 999)
    assert ask() == "18"
    stale = table.read_bytes()
    assert stale.count(b'"18"') == 1
    table.write_bytes(stale.replace(b'"18"', b'"19"'))
    assert ask() == ""
    library.remove(entry)
    table.write_bytes(stale)
    assert ask() == "" and b"Ann has" not in table.read_bytes()


def test_an_encrypted_library_leaves_no_question_in_the_home(open_library, home, tmp_path, monkeypatch):
    (tmp_path / "master.key").write_text("5a" * 32)
    monkeypatch.setenv("KVGRAFT_MASTER_KEY", str(tmp_path / "master.key"))
    with kvgraft.connect(tmp_path / "sealed") as registry:
        library = open_library(registry)
        library.add([PENS])
        assert library.ask(PENS["question"]).verified and files_holding(home / "routes", b"Ann has")
        registry.namespaces.encrypt()
        assert library.ask(PENS["question"]).verified and not files_holding(home, b"Ann has")


def test_corrections_hold_for_any_values_and_go_with_their_entry(library, entry, judge, registry):
    library.correct(REWORDED, entry, same=False)
    assert library.ask(REWORDED.replace("50", "70"), max_new_tokens=0).mode == "unverified"
    judge.sure = 0
    with pytest.raises(kvgraft.InvalidInput, match="arguments"):
        library.correct("Of her 9 pens and 3 pads, Ann lost 4. What remains?", entry, same=True)
    with pytest.raises(kvgraft.InvalidInput, match="which value is which.*would mean 'Ann has"):
        library.correct("Lost 4 of 9. What remains?", entry, same=True)
    assert library.correct(REWORDED, entry, same=True) == [50, 12]
    found = Library(registry).ask(REWORDED.replace("50", "70"))
    assert (found.answer, found.mode, found.confidence) == ("58", "matched", 1) and Library.check_answer(
        found.receipt
    )
    library.remove(entry)
    assert not library.workspace.store.corrections().wordings


def test_a_near_miss_in_the_entrys_own_words_bars_only_its_values(library, entry):
    asked = [PENS["question"].replace("30", had) for had in ("40", "50", "60")]
    for question in asked[:2]:
        library.correct(question, entry, same=False)
    assert [library.ask(question, verified_only=True).answer for question in asked] == ["", "", "48"]


class Positive:
    name = "positive"

    def check(self, problem, sandbox):
        if float(problem.answer) <= 0:
            raise Rejected("it is not above zero")


@pytest.mark.parametrize(
    ("verifiers", "call", "answer", "accepted"),
    [
        ([], "30, 12)", "42", False),
        ([Positive()], "30, -40)", "-10", False),
        ([Positive()], "30, 12)", "42", True),
    ],
)
def test_an_adapted_program_is_verified_and_kept_only_if_a_verifier_accepts_it(
    entry, open_library, says, verifiers, call, answer, accepted
):
    library, question = open_library(verifiers=verifiers), PENS["question"].replace("gives away", "finds")
    says(library, "a, b):\n    return a + b\n```", call)
    found = library.ask(question, adapt=True)
    assert (found.answer, found.mode, found.verified, found.entry != entry) == (
        answer,
        "adapted",
        accepted,
        accepted,
    )
    assert found.tokens_grafted and len(library.entries()) == 1 + accepted
    assert Library.check_answer(found.receipt) == accepted
    assert library.ask(question, max_new_tokens=0).mode == ("recurrence" if accepted else "unverified")
    assert not library.ask(question.replace("30", "31"), verified_only=True).verified


def test_an_adapted_program_runs_in_the_sandbox_and_a_failure_is_explained(library, entry, says, tmp_path):
    says(
        library, f"a):\n    return open({str(tmp_path / 'escaped')!r}, 'w').write('x')\n```", "1)", "Plainly."
    )
    found = library.ask("Ann finds 3 pens. Now?", adapt=True)
    assert (found.mode, found.answer) == ("unverified", "Plainly.") and "FileNotFoundError" in found.reason


def test_an_evaluation_has_the_new_modes_and_their_proofs(library, entry, judge, says):
    says(library, "a):\n    return a\n```" + " " * 3)
    library.evaluate([{"question": REWORDED, "answer": 38}], "receipts.json", adapt=True)
    scores, _ = Library.check_receipts("receipts.json")
    assert (scores.graft.verified, scores.direct.matched, scores.direct.correct, scores.direct.verified) == (
        0,
        1,
        1,
        0,
    )


@pytest.mark.slow
def test_the_real_small_models_tell_a_rewording_from_near_misses_and_rank_pages(open_library, tmp_path):
    library = open_library(embedder=None)
    library.add([PENS])
    asked = {
        "Ann owns 50 pens and gives away twenty-five of them. How many pens remain with her?": "25",
        PENS["question"].replace("gives away", "is given"): "",
        PENS["question"].replace("does she have left", "did she have at first"): "",
        "Ann gives away 12 pens and has 40 left. How many pens did she have before?": "",
        "Ann has some pens. She gives away 12 pens. How many pens does she have left?": "",
    }
    assert {question: library.ask(question, max_new_tokens=0).answer for question in asked} == asked
    (tmp_path / "a.txt").write_text("Staff may take 25 days of paid leave each year.")
    (tmp_path / "b.txt").write_text("Staff who leave the building must return their pass each day.")
    library.index("a.txt", "b.txt")
    assert library.ask("How many days of holiday do staff get?", max_new_tokens=0).citation.file == "a.txt"
    assert library.ask("Who painted the Mona Lisa?", max_new_tokens=0).citation is None
