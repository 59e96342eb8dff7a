"""PostgreSQL's lookup function against the search in Python, on random catalogs from fixed seeds."""

import random
from contextlib import closing

import pytest

from kvgraft.base.digest import Digest
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog import lookup, schema
from kvgraft_registry.catalog.database import Database

ARTIFACTS = 24
LONGEST_PROMPT = 7
SIGNERS = [f"{number:064x}" for number in range(4)]


def digest(value):
    return Digest.of(str(value).encode())


def random_step_keys(chance, shortest):
    """Each step is one of two, and one is likelier, so prompts share starts of every length."""
    steps = chance.choices("ab", [3, 1], k=chance.randint(shortest, LONGEST_PROMPT))
    return [digest(steps[: end + 1]) for end in range(len(steps))]


def add_random_artifact(db, chance, namespace):
    fingerprint = digest(chance.randrange(12))
    row = schema.artifacts.insert().values(
        namespace=namespace,
        digest=(own_digest := Digest.of(chance.randbytes(8))),
        kind="state",
        fingerprint=fingerprint,
        fingerprint_fields=fingerprint.raw,
        opening=digest(chance.choice([0, 0, 0, 1])),
        model="",
        **dict.fromkeys(("tokens", "size", "created_at", "used_at"), 0),
    )
    number = db.execute(row).inserted_primary_key.id
    db.execute(schema.manifests.insert().values(artifact=number, data=own_digest.raw))
    keys = random_step_keys(chance, shortest=1)
    for signer in chance.sample(SIGNERS, chance.randint(1, 3)):
        [kind] = chance.choices(["deposit", "replay", "dispute"], [5, 4, 1])
        signed = {"artifact": number, "signer": signer}
        db.execute(schema.attestations.insert().values(kind=kind, envelope=chance.randbytes(8), **signed))
        if kind != "dispute":
            vouched = schema.steps.insert().values(namespace=namespace, deposited=kind == "deposit", **signed)
            db.execute(vouched, [{"key": key} for key in keys])
    return own_digest


def random_requests(chance, namespace, count):
    return [
        pb.LookupPrefixRequest(
            namespace=namespace,
            step_keys=random_step_keys(chance, shortest=0),
            depositors=chance.sample(SIGNERS, chance.randint(0, 4)),
            replayers=chance.sample(SIGNERS, chance.randint(0, 4)),
            replays=chance.choice([0, 0, 0, 1, 2]),
            accept_replayed=chance.random() < 0.3,
            opening=chance.choice(["", digest(0), digest(1), digest(2)]),
        )
        for _ in range(count)
    ]


@pytest.fixture(scope="module")
def database(postgres):
    with closing(Database(postgres.new_database(), 2)) as database:
        database.migrate()
        yield database


@pytest.mark.parametrize("seed", range(3))
def test_the_function_answers_as_the_search_does(database, seed):
    chance = random.Random(seed)
    namespace = f"seed-{seed}"
    with database.write() as db:
        stored = [add_random_artifact(db, chance, namespace) for _ in range(ARTIFACTS)]
        add_random_artifact(db, chance, "another")
    requests = random_requests(chance, namespace, 120)
    for request in requests[::2]:
        request.held.extend(chance.sample(stored, 8))

    with database.read() as db:
        answers = lookup.best(db, [lookup.CheckedLookup(request) for request in requests])
        assert answers == [lookup.search(db, request) for request in requests]

    hits = [answer for answer in answers if isinstance(answer, lookup.FoundPrefix)]
    misses = [answer for answer in answers if not isinstance(answer, lookup.FoundPrefix)]
    assert {hit.depth for hit in hits} >= {1, 2, 3, 4}
    assert {hit.manifest is None for hit in hits} == {True, False}
    assert {len(miss.other_signers) for miss in misses} == {0, 1, 2}
    assert any(miss.other_fingerprints for miss in misses)


def test_the_function_stops_once_it_has_four_megabytes_to_send(database):
    chance = random.Random(100)
    with database.write() as db:
        stored = [add_random_artifact(db, chance, "large") for _ in range(ARTIFACTS)]
        theirs = schema.manifests.c.data.in_([each.raw for each in stored])
        db.execute(schema.manifests.update().where(theirs).values(data=bytes(1_500_000)))
        questions = [lookup.CheckedLookup(request) for request in random_requests(chance, "large", 60)]
        answers = lookup.best(db, questions)
    assert len([answer for answer in answers if isinstance(answer, lookup.FoundPrefix)]) == 3


def test_a_migration_installs_the_function_if_only_that_is_missing(database):
    with database.write() as db:
        name = db.exec_driver_sql(
            "SELECT proname FROM pg_proc WHERE proname ~ '^kvgraft_lookup'"
        ).scalar_one()
        db.exec_driver_sql(f"DROP FUNCTION {name}")
    database.migrate()
    with database.quick() as db:
        question = lookup.CheckedLookup(pb.LookupPrefixRequest(namespace="empty"))
        assert lookup.best(db, [question]) == [pb.LookupPrefixResponse()]
