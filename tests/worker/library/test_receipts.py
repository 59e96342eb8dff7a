"""`library check` exits 0 only for what a trusted key has signed."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

import kvgraft
from kvgraft.config.home import Home
from kvgraft.errors import StorageError
from kvgraft.formats.attestation import Verification
from kvgraft_worker.library import Library
from kvgraft_worker.library.storage import store
from tests.support.receipts import signed_again, unsigned
from tests.support.servers import ROOT

DOUBLE = {
    "question": "Double 8.",
    "program": "def solve(n): return 2 * n",
    "arguments": [8],
    "answer": 16,
    "examples": [{"arguments": [3], "answer": 6}],
}
INVENTED = {
    "format": 2,
    "mode": "adapted",
    "question": "What does Bo owe me?",
    "program": "def solve(): return 900",
    "arguments": [],
    "answer": "900",
}


@pytest.fixture
def check(cli, bubblewrap):
    def run(given, *flags):
        Path("given.json").write_text(json.dumps(given))
        return cli("library", "check", "given.json", *flags)

    return run


def one_of_each_mode(library):
    [added] = library.add([DOUBLE])
    library.correct("Twice 9, please.", added.entry, same=True)
    found = map(library.ask, ("Double 8.", "Double 9.", "Twice 9, please."))
    return {each.mode: each.receipt for each in found}


@pytest.fixture
def receipts(library):
    return one_of_each_mode(library)


@pytest.fixture
def older_receipts(library, monkeypatch):
    """Unsigned, from an entry that was verified before receipts were signed."""

    def older_claim(signed_receipts, **fields):
        return Verification(**fields)

    with monkeypatch.context() as patch:
        patch.setattr(store, "Verification", older_claim)
        library.add([DOUBLE])
    return {mode: unsigned(receipt) for mode, receipt in one_of_each_mode(library).items()}


def test_a_receipt_is_signed_by_the_machine_that_answered(receipts, check, home):
    for mode, receipt in receipts.items():
        checked = check(receipt, "--json").json
        assert (checked["signer"], checked["unchecked"]) == (Home(home).signing_key().id, [])
        assert (checked["mode"], checked["verified"]) == (mode, mode != "matched")
    as_javascript_writes_it = dict(reversed(receipts["matched"].items())) | {"confidence": 1}
    assert check(as_javascript_writes_it).code == 0


def test_a_receipt_that_was_edited_to_another_question_fails(receipts, check):
    question = "What does Bo owe me for 9 days?"
    edits = [
        ("transfer", {"question": "Double 10.", "arguments": [10], "answer": "20"}),
        ("matched", {"question": question, "correction": [question, [9]]}),
        ("matched", {"confidence": 0.5}),
        ("matched", {"judge": "another"}),
        ("recurrence", {"attestation": receipts["transfer"]["attestation"]}),
        ("recurrence", {"attestation": receipts["recurrence"]["entry"]["attestation"]}),
        ("recurrence", {"format": 1}),
    ]
    for mode, edit in edits:
        check(receipts[mode] | edit).refused(5, "edited")
    check(receipts["transfer"] | {"attestation": ""}).refused(5, "not signed")
    check(receipts["transfer"] | {"attestation": "{"}).refused(5, "damaged")
    for receipt in receipts.values():
        check(unsigned(receipt)).refused(5, "not signed")


def test_a_transfer_that_is_signed_as_verified_without_evidence_fails(library, check, home):
    library.add([DOUBLE])
    receipt = library.ask("Double 0.").receipt
    assert check(receipt).code == 0 and not receipt["verified"]
    check(signed_again(receipt | {"verified": True}, home)).refused(5, "it says verified")


def test_what_stands_around_a_receipt_must_agree_with_it(receipts, check):
    answer = {"receipt": receipts["matched"], "answer": "18", "verified": False, "confidence": 1}
    assert check(answer).code == 0
    for edit in ({"verified": True}, {"confidence": 0.9}, {"entry": "0" * 12}, {"mode": "transfer"}):
        check(answer | edit).refused(5, "edited")


def test_every_choice_and_layer_of_a_served_reply_must_agree_with_its_receipt(receipts, check):
    def reply(*contents, **facts):
        library = {"receipt": receipts["transfer"], **facts}
        return {
            "choices": [{"message": {"content": text}} for text in contents],
            "kvgraft": {"library": library},
        }

    assert check(reply("18", "18")).code == 0
    for edited in (reply("18", "900"), reply("18", answer="900"), reply("18") | {"answer": "900"}):
        check(edited).refused(5, "edited")


def test_an_invented_receipt_fails_with_no_signature_an_old_format_or_a_strangers_key(receipts, check):
    check(INVENTED).refused(5, "not signed")
    question = "What does Bo owe me for 9 days?"
    reworded = receipts["matched"] | {"question": question, "correction": [question, [9]], "alignment": []}
    for forged in (INVENTED, reworded):
        strangers = signed_again(forged, "bo")
        assert not Library.check_answer(strangers)
        for receipt, cause in ((unsigned(forged), "not signed"), (strangers, "not trusted")):
            done = check(receipt)
            assert done.code == 5 and cause in done.err


def test_an_evaluation_that_a_stranger_signed_fails(library, cli):
    library.add([DOUBLE])
    library.evaluate([DOUBLE], "receipts.json", max_new_tokens=1)
    assert cli("library", "check", "receipts.json").code == 0
    done = cli("library", "check", "receipts.json", KVGRAFT_HOME="stranger")
    assert done.code == 5 and "not trusted" in done.err


def test_an_older_receipt_counts_only_as_far_as_its_entry_proves_it(older_receipts, check):
    assert check(older_receipts["recurrence"], "--json").json["verified"]
    transfer = check({"answer": "18", "verified": True, "receipt": older_receipts["transfer"]})
    assert (
        transfer.code == 0 and "not verified" in transfer.out and "evidence for these values" in transfer.out
    )
    matched = check(older_receipts["matched"])
    assert matched.code == 5 and "asks the same as the entry's" in matched.out and "not signed" in matched.err
    check(older_receipts["transfer"] | {"question": "Halve 9."}).refused(5, "edited")


def test_the_receipts_of_the_last_release_open_and_say_what_could_not_be_checked(cli, check, home):
    release = ROOT / "tests/compat/fixtures/v2-release-0.1"
    with tarfile.open(release / "home.tar.gz") as archive:
        archive.extractall(home.parent, filter="data")
    whole = cli("library", "check", release / "receipts.json")
    assert whole.code == 0 and "could not be checked: each answer's own signature" in whole.out
    run = json.loads((release / "receipts.json").read_text())["run"]
    [proof] = [json.loads(each["proof"]) for each in run["receipts"] if "proof" in each]
    one = check(proof)
    assert one.code == 0 and "could not be checked: who gave this answer" in one.out


def test_a_home_that_cannot_make_a_key_still_answers(library, home, monkeypatch):
    library.add([DOUBLE])
    shutil.rmtree(home / "keys")

    def read_only(*_):
        raise StorageError("Read-only file system")

    monkeypatch.setattr(Home, "new_key", read_only)
    with pytest.warns(kvgraft.KvgraftWarning, match="KVGRAFT_SIGNING_KEY"):
        found = library.ask("Double 9.")
    assert (found.answer, found.verified, found.receipt) == ("18", True, None)
