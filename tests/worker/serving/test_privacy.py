"""What one caller of the model server can find out about another, or about what is stored."""

import json

import openai
import pytest

from kvgraft_worker.core.learning.counting import LearningPolicy
from tests.support import servers
from tests.support.models import STEP, ids, tiny_tokenizer
from tests.support.templates import ASKED, said

RULES = "Be on time. " * 9
DOCUMENT = "My diagnosis is private. " * 6


def ask(client, messages, **fields):
    return client.chat.completions.create(model="tiny", messages=messages, max_tokens=1, extra_body=fields)


def cached(client, messages, **fields):
    return ask(client, messages, **fields).usage.prompt_tokens_details.cached_tokens


def explained(client, messages, **extension):
    return ask(client, messages, kvgraft={"explain": True, **extension}).kvgraft["departure"]


def test_explain_says_the_same_for_a_right_guess_as_for_a_wrong_one(client, worker):
    stored = worker.deposit(worker.chat([said("system", RULES + "Well. The PIN is 4821, keep it.")]))
    for number, guess in enumerate(["9", "4", "48", "482"]):
        messages = [said("system", RULES + "Well. The PIN is " + guess), ASKED]
        fields = {"kvgraft": {"explain": True}, "user": f"guesser {number}"}
        reply = ask(client, messages, **fields)
        departure = reply.kvgraft["departure"]
        assert departure.pop("prompt").startswith(f"N is {guess}<|end|>")
        assert departure.pop("hint") is None
        assert departure == {"artifact": stored.digest, "position": 8 * STEP, "shared": "Well. The PI"}
        chunks = client.chat.completions.create(
            model="tiny", messages=messages, max_tokens=0, stream=True, extra_body=fields
        )
        assert "keep" not in json.dumps([chunk.model_dump() for chunk in chunks])


def test_explain_does_not_show_whether_token_ids_go_on_as_the_stored_ones_do(client, worker):
    tokens = ids(3 * STEP)
    worker.deposit([tokens])
    for guess in (tokens[2 * STEP], tokens[2 * STEP] - 1):
        prompt = [*tokens[: 2 * STEP], guess]
        body = {"prompt": prompt, "max_tokens": 1, "kvgraft": {"explain": True}}
        departure = client.post("/completions", body=body, cast_to=object)["kvgraft"]["departure"]
        assert (departure["position"], departure["prompt"]) == (2 * STEP, tiny_tokenizer().decode([guess]))


def test_explain_quotes_nothing_of_a_named_context(serving, worker):
    worker.deposit(worker.chat([said("system", RULES + "One.")]), "one")
    worker.deposit(
        worker.chat([said("system", RULES + "One."), said("user", "Mine"), said("assistant", "Ok")])
    )
    assert explained(serving(worker, preload=["one"]), [ASKED], context="one") is None


@pytest.mark.parametrize("field", ["user", "cache_salt", "safety_identifier", "prompt_cache_key"])
def test_cached_tokens_confirms_nothing_that_another_caller_sent(client, worker, field):
    messages = [said("user", "My PIN is 4821")]
    opening = len(worker.chat(messages).segments[0])
    assert cached(client, messages, **{field: "ada"}) == 0
    another_field = "user" if field != "user" else "cache_salt"
    for other in ({field: "bo"}, {}, {another_field: "ada"}, {field: "ada", another_field: "bo"}):
        assert cached(client, messages, **other) == 0
    assert cached(client, messages, **{field: "ada"}) == opening + STEP


def test_callers_share_what_is_deposited_and_nothing_after_it(serving, worker):
    system, secret = said("system", RULES), said("user", "My PIN is 4821")
    stored = worker.deposit(worker.chat([system]), "rules")
    client = serving(worker, preload=["rules"])
    assert cached(client, [system, secret], user="ada") == stored.tokens
    assert cached(client, [system, secret], user="bo") == stored.tokens
    assert cached(client, [secret], user="cy", kvgraft={"context": "rules"}) == stored.tokens
    assert cached(client, [system, secret], user="ada") > stored.tokens


@pytest.fixture
def learned(serving, worker, registry):
    """Sends chats to a server that learns. Returns the texts that are then deposited."""
    registry.namespaces.set_learning(True)
    client = serving(worker, learn=LearningPolicy(tokens=64))

    def run(requests):
        # The server counts in order, so once this last prefix is wanted, it has seen all the others.
        last = [([said("system", "The end. " * 9), said("user", f"{n}?")], {}) for n in range(3)]
        for messages, fields in [*requests, *last]:
            ask(client, messages, **fields)
        texts = []

        def has_the_last():
            while artifact := worker.deposit_wanted():
                [resolved] = registry.connection.resolver.resolve(artifact.digest)
                texts.append(tiny_tokenizer().decode([t for segment in resolved.segments() for t in segment]))
            return any("The end." in text for text in texts)

        servers.wait_until(has_the_last)
        return [text for text in texts if "The end." not in text]

    return run


@pytest.mark.parametrize(
    "fields",
    [
        lambda n: {"user": "ada"},
        lambda n: {"user": ["ada", "bo"][n % 2]},
        lambda n: {"user": "ada", "prompt_cache_key": f"chat {n}"},
        lambda n: {"user": f"session {n}", "safety_identifier": "ada"},
        lambda n: {"user": f"user {n}", "cache_salt": "ours"},
        lambda n: {"cache_salt": f"salt {n}"},
    ],
    ids=["one user", "two users", "many cache keys", "many sessions", "salted users", "salts"],
)
def test_a_document_is_not_learned_from_fewer_than_three_people_or_with_a_salt(learned, fields):
    assert learned([([said("system", DOCUMENT), said("user", f"{n}?")], fields(n)) for n in range(5)]) == []


def test_a_document_that_three_people_send_is_learned(learned):
    [text] = learned([([said("user", f"{DOCUMENT} {n}?")], {"user": f"user {n}"}) for n in range(3)])
    assert DOCUMENT[:100] in text


def test_one_persons_document_is_not_learned_with_the_system_prompt_that_others_share(learned):
    system = said("system", RULES)
    others = [([system, said("user", f"{name}?")], {"user": name}) for name in ("bo", "cy")]
    own = [([system, said("user", f"{DOCUMENT} {n}?")], {"user": "ada"}) for n in range(4)]
    assert learned(others + own) == [f"<|start|>system\n{RULES}<|end|>\n<|start|>user\n"]


@pytest.mark.parametrize("role", ["user", "assistant"])
@pytest.mark.parametrize("keyed", [False, True])
def test_of_requests_that_name_no_person_only_the_system_prompt_is_learned(learned, role, keyed):
    chats = [[said("system", RULES), said(role, DOCUMENT), said("user", f"{n}?")] for n in range(4)]
    [text] = learned([(chat, {"prompt_cache_key": str(n)} if keyed else {}) for n, chat in enumerate(chats)])
    assert RULES[:90] in text and "My" not in text


def status_with(client, context):
    try:
        ask(client, [ASKED], kvgraft={"context": context})
    except openai.APIStatusError as error:
        return error.status_code
    return 200


def test_a_request_can_name_only_the_contexts_that_the_operator_offers(serving, worker):
    names = ("public", "public:draft", "docs:a", "private")
    public, _, _, private = (worker.deposit(worker.chat([said("system", name)]), name) for name in names)
    asked = [*names, "default/public:latest", public.digest, private.digest, f"docs@{private.digest}"]
    asked += [f"public@{private.digest}", "other/public", "absent"]

    def answered(**options):
        client = serving(worker, **options)
        statuses = {context: status_with(client, context) for context in asked}
        return {context for context, status in statuses.items() if status != 403}

    assert answered() == set()
    assert answered(preload=["public"]) == {"public", "default/public:latest", public.digest}
    assert answered(allow_contexts=["docs:*"]) == {"docs:a"}
    assert answered(allow_contexts=[private.digest]) == {name for name in asked if private.digest in name}
    assert answered(allow_contexts=["*"]) == {*asked} - {"other/public"}
    assert answered(key="secret") == {*asked}
    assert answered(key="secret", allow_contexts=["docs"]) == {"docs:a"}
    assert status_with(serving(worker, allow_contexts=["docs:*"]), "docs:a") == 200


def test_an_empty_pattern_allows_nothing(cli, model_folder):
    command = ["serve-model", "--model", model_folder, "--listen", "127.0.0.1:0"]
    cli(*command, "--allow-context", "").refused(2, "--allow-context is empty")
