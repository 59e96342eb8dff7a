import json
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest

import kvgraft
from kvgraft.base.digest import Digest
from kvgraft.formats.attestation import Verification
from kvgraft_worker.library import CommandVerifier, Library, Rejected, Sandbox
from kvgraft_worker.library.scoring import energy, receipts
from tests.support.artifacts import sql
from tests.support.embedders import tiny_embedder

PROGRAM = "def solve(a, b):\n    return a * b"
ENTRY = {"question": "What is 6 times 7?", "program": PROGRAM, "arguments": [6, 7], "answer": 42}
OTHER = {
    "question": "Double 8.",
    "program": "def solve(n):\n    return 2 * n",
    "arguments": [8],
    "answer": 16,
}


def statuses(outcomes):
    return [outcome.status for outcome in outcomes]


def states(registry):
    return [row for row in registry.artifacts() if row.kind == "state"]


def test_only_what_verifies_is_deposited_and_it_is_attested(library, registry):
    wrong = [
        OTHER | {"answer": 17},
        OTHER | {"program": "def solve(n:"},
        OTHER | {"program": ""},
        OTHER | {"answer": None},
        OTHER | {"examples": [{"arguments": [1], "answer": 3}]},
        OTHER | {"question": "Far too long? " * 200},
        ENTRY | {"program": PROGRAM + " + 0"},
    ]
    outcomes = library.add([ENTRY, *wrong])
    assert statuses(outcomes) == ["added"] + ["rejected"] * 7 and outcomes[-1].line == 8
    causes = [
        "gives 16, and",
        "SyntaxError",
        "no program",
        "no answer",
        "2 for [1]",
        "tokens, past",
        "line 1 has",
    ]
    assert all(cause in outcome.reason for cause, outcome in zip(causes, outcomes[1:], strict=True))
    [row] = states(registry)
    [signed] = registry.verify(row.digest)[0].claims(Verification)
    hashes = [Digest.of(text.encode()) for text in (ENTRY["question"], PROGRAM, "42")]
    assert [signed.claim.question, signed.claim.program, signed.claim.output] == hashes
    assert statuses(library.add([ENTRY])) == ["unchanged"]
    assert statuses(library.add([wrong[-1]])) == ["added"]
    assert len(list(registry.artifacts())) == 2 and not registry.audit().findings


def test_reading_out_grafts_only_that_entry(library, registry, says):
    entry = library.add([ENTRY, OTHER])[0].entry
    says(library, " 42\n")
    found, text = (library.ask("what's 6 times 7", read_out=True, fresh=fresh) for fresh in (False, True))
    assert (found.answer, found.mode, found.entry, found.verified) == ("42", "recurrence", entry, True)
    assert found.tokens_grafted == registry.inspect(found.artifact)[0].tokens and text.tokens_grafted == 0
    assert found.logits_sha256 == text.logits_sha256
    says(library, "12, 1000)")
    found = library.ask("Compute 12 times 1,000.", read_out=True)
    assert (found.answer, found.mode) == ("12000", "transfer") and found.tokens_grafted


@pytest.mark.parametrize(
    ("question", "reply", "why"),
    [
        ("What is 6 times 7?", " 420\n", "misread"),
        ("What is 12 times 5?", "6, 7)", "misread"),
        ("What is 12 times 5?", "5, 12)", "misread"),
        ("What is 12 times 5?", "__import__('os'))", "misread"),
        ("What is 6 plus 7?", " 42\n", "no entry"),
        ('NEAR("x" OR', " 42\n", "no entry"),
    ],
)
def test_a_misread_or_a_misroute_is_never_verified(library, says, question, reply, why):
    library.add([ENTRY])
    says(library, reply)
    found = library.ask(question, read_out=True)
    assert (found.mode, found.verified, found.entry) == ("unverified", False, None) and why in found.reason


def test_a_program_that_ignores_an_argument_or_fails_on_a_variant_does_not_transfer(library, says):
    library.add(
        [
            ENTRY | {"program": "def solve(a, b):\n    return a * 7"},
            OTHER | {"program": "def solve(n):\n    return 128 // n"},
        ]
    )
    says(library, "2, 3)")
    assert library.ask("What is 2 times 3?").mode == "unverified"
    says(library, "0)")
    assert "ZeroDivisionError" in library.ask("Double 0.").reason


def test_solve_deposits_only_candidates_that_verify_within_the_budget(library, open_library, says):
    teacher, problem = open_library(), {name: ENTRY[name] for name in ("question", "arguments", "answer")}
    says(teacher, "a, b):\n    return a + b\n```")
    [failed] = library.solve([problem], teacher=teacher.workspace.worker, budget=6)
    assert (failed.status, failed.decode_tokens) == ("unsolved", 6) and "gives 13" in failed.reason
    says(teacher, "a, b):\n    return a + b\n```", "a, b):\n    return a * b\nprint(solve(1))\n```")
    [solved] = library.solve([problem], teacher=teacher.workspace.worker)
    assert (solved.status, solved.decode_tokens) == ("added", 4)
    assert library.entries()[solved.entry].program == PROGRAM
    assert library.solve([problem])[0].decode_tokens == 0
    # A model's program answers variants only once it has passed a second example.
    says(library, "2, 3)")
    assert library.ask("What is 2 times 3?").mode == "unverified"
    library.solve([problem | {"examples": [{"arguments": [4, 5], "answer": 20}]}])
    assert library.ask("What is 2 times 3?").answer == "6"


def test_recheck_withdraws_what_a_test_command_now_fails(open_library, registry, monkeypatch):
    Path("checks").mkdir()
    Path("checks/check.py").write_text("import solution")
    checked = open_library(verifiers=[CommandVerifier("python check.py", "checks")])
    assert statuses(checked.add([ENTRY | {"answer": None}, OTHER])) == ["added", "added"]
    Path("checks/check.py").write_text("import solution\nassert solution.solve(2, 2) == 4")
    assert statuses(Library(registry).recheck()) == ["unchecked", "unchecked"]
    with monkeypatch.context() as patch, pytest.raises(kvgraft.KvgraftError, match="no sandbox"):
        patch.setenv("PATH", "")
        Library(registry).recheck()
    assert (
        sorted(statuses(checked.recheck(dry_run=True))) == ["passed", "withdrawn"]
        and len(checked.entries()) == 2
    )
    checked.recheck()
    assert [problem.answer for problem in checked.entries().values()] == ["42"] and len(states(registry)) == 1


def test_a_verifier_of_ones_own_can_reject(open_library):
    class Even:
        name = "even"

        def check(self, problem, sandbox):
            if int(sandbox.solve(problem.program, [1] * len(problem.arguments))) % 2:
                raise Rejected("it is odd")

    outcomes = open_library(verifiers=[Even()], sandbox=Sandbox(seconds=30)).add([ENTRY, OTHER])
    assert [outcome.reason for outcome in outcomes] == ["even: it is odd", None]


def test_a_new_librarys_pages_survive_a_collection_before_it_has_an_index(library, registry):
    Path("notes.txt").write_text(
        "".join(f"Gate {number} has the code {number}417.\n" for number in range(12))
    )
    removed = []
    report = library.index(
        "notes.txt", page_size=100, progress=lambda *_: removed.extend(registry.collect(keep_last=1).removals)
    )
    assert report.pages > 2 and not removed
    assert not [
        tag for row in registry.artifacts(library_parts=True) for tag in row.tags if tag.endswith(":pin")
    ]


def test_a_library_survives_any_retention(library, registry, says):
    Path("notes.txt").write_text("The gate code is 4417.")
    library.add([ENTRY, OTHER])
    library.index("notes.txt")
    library.workspace.worker.deposit(["not of the library"], "plain")
    sql(registry, "UPDATE artifacts SET used_at = 0")
    assert registry.collect(unused_for=timedelta(seconds=1)).artifacts == 1
    assert registry.collect(keep_last=1).artifacts == 0
    says(library, " 42")
    assert (
        library.ask(ENTRY["question"], read_out=True).tokens_grafted
        and library.ask("The gate code?").tokens_grafted
    )
    library.destroy()
    assert list(registry.artifacts()) == []


def test_another_machine_needs_only_trust_and_one_command(open_library, serve, tmp_path, says):
    address = serve("--no-auth").address
    ours, theirs = (kvgraft.connect(address, home=tmp_path / name) for name in ("ours", "theirs"))
    open_library(ours).add([ENTRY])
    other = open_library(theirs, step=64, embedder=None)
    says(other, " 42")
    with pytest.raises(kvgraft.TrustError, match="not trusted"):
        other.ask(ENTRY["question"])
    theirs.keys.trust(ours.keys.own().pem)
    with pytest.warns(kvgraft.KvgraftWarning, match="library deposit"):
        computed = other.ask(ENTRY["question"], read_out=True)
    assert computed.verified and not computed.tokens_grafted
    assert statuses(other.deposit()[0]) == ["added"]
    grafted = other.ask(ENTRY["question"], read_out=True)
    assert grafted.tokens_grafted and grafted.logits_sha256 == computed.logits_sha256


def test_an_entry_without_a_trusted_verification_is_not_verified(library, registry, says):
    library.add([ENTRY])
    sql(registry, "DELETE FROM attestations WHERE kind = 'verification'")
    says(library, " 42")
    assert "no trusted key has verified" in library.ask(ENTRY["question"]).reason
    assert statuses(library.add([ENTRY])) == ["added"] and library.ask(ENTRY["question"]).verified


def test_writers_at_once_lose_no_entry(open_library):
    def add(library, numbers):
        for n in numbers:
            library.add([OTHER | {"question": f"Double {n}.", "arguments": [n], "answer": 2 * n}])

    libraries = [open_library() for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(add, libraries, [range(n, 12, 3) for n in range(3)]))
    assert len(libraries[0].entries()) == 12


def test_a_library_keeps_its_embedder(library, open_library):
    library.add([ENTRY])
    with pytest.raises(kvgraft.FingerprintMismatch, match="embedder"):
        open_library(embedder=tiny_embedder("other", seed=1)).add([OTHER])


def test_receipts_are_scored_again_and_any_edit_is_found(library, registry, says, monkeypatch, tmp_path):
    monkeypatch.setattr(energy, "POWERCAP", tmp_path)
    library.add([ENTRY])
    says(library, "It is 41.", " 42", " 42", "\\boxed{070}")
    questions = [{"problem": ENTRY["question"], "answer": "042"}, {"problem": "Name it.", "answer": 70}]
    scores = library.evaluate(questions, "receipts.json")
    assert [(arm.correct, arm.verified) for arm in (scores.plain, scores.text, scores.graft)] == [
        (1, 0),
        (2, 1),
        (2, 1),
    ]
    assert (scores.direct.correct, scores.direct.decode_tokens) == (2, 2)
    assert scores.identical == 2 and scores.graft.joules is None and scores.graft.cpu_seconds > 0
    assert scores.text.tokens_computed == scores.graft.tokens_computed + scores.graft.tokens_grafted
    home = registry.connection.home
    assert receipts.check("receipts.json", home) == (scores, True)
    for field, value in [
        ("output", "42"),
        ("correct", True),
        ("decode_tokens", 0),
        ("logits_sha256", "0" * 64),
    ]:
        signed = json.loads(Path("receipts.json").read_text())
        signed["run"]["receipts"][0][field] = value
        Path("edited.json").write_text(json.dumps(signed))
        with pytest.raises(kvgraft.IntegrityError):
            receipts.check("edited.json", home)


def test_joules_come_from_package_counters_even_when_they_wrap(monkeypatch, tmp_path):
    monkeypatch.setattr(energy, "POWERCAP", tmp_path)
    monkeypatch.setattr(energy, "_nvml", list)
    for zone, name in (("intel-rapl:0", "package-0"), ("intel-rapl:0:0", "core")):
        Path(zone).mkdir()
        for file, content in (("name", name), ("energy_uj", "900"), ("max_energy_range_uj", "999")):
            Path(zone, file).write_text(content)
    since = energy.Meter().start()
    for counter in tmp_path.glob("intel*/energy_uj"):
        counter.write_text("150")
    assert since() == 250


def test_a_recheck_that_hits_this_machines_limits_withdraws_nothing(library, registry):
    library.add([OTHER | {"program": "import time\ndef solve(n):\n    time.sleep(0.6)\n    return 2 * n"}])
    assert statuses(Library(registry, sandbox=Sandbox(seconds=0.3)).recheck()) == ["unchecked"]
    assert len(library.entries()) == 1


def test_programs_with_dataclasses_and_long_results_run(library):
    program = (
        "from __future__ import annotations\nimport dataclasses\n@dataclasses.dataclass\nclass A:\n n: int\n"
    )
    entry = {"question": "Big?", "program": program + "def solve(): return 10 ** A(5000).n", "answer": "x"}
    assert "the program gives 100000" in library.add([entry])[0].reason


def test_a_fenced_file_loads_and_receipts_never_overwrite_it(library):
    Path("e.json").write_text(f"```json\n// mine\n{json.dumps(ENTRY)}\n```\n")
    assert [(o.status, o.line) for o in library.add("e.json")] == [("added", 3)]
    with pytest.raises(kvgraft.InvalidInput, match="overwrite"):
        library.evaluate("e.json", "./e.json")
