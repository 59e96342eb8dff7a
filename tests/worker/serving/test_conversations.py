"""Replicas of the model server that share conversations, and what a server does after an upgrade."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import openai
import pytest
import urllib3

import kvgraft
from kvgraft_worker import Worker
from tests.support import servers
from tests.support.conversations import Fleet
from tests.support.models import STEP, TEMPLATE, ids, tiny, tiny_tokenizer
from tests.support.templates import ASKED, said

RULES = said("system", "Be on time. " * 9)


def ask(client, messages, **fields):
    create = client.chat.completions.create
    return create(model="tiny", messages=messages, max_tokens=2, temperature=0, extra_body=fields)


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


def test_a_chat_goes_on_at_another_replica_for_just_the_same_identifying_fields(serving, tmp_path, model):
    with Fleet(tmp_path) as fleet:
        workers = [fleet.replica(model, tiny_tokenizer()) for _ in range(2)]
        first, second = (serving(worker, conversations=True) for worker in workers)
        caller = {"user": "ada", "cache_salt": "pepper"}
        opening = ask(first, [RULES, ASKED], **caller)
        metrics = str(first.base_url.join("/metrics"))
        stored = b'kvgraft_model_turns_total{outcome="stored"} 2'  # The system prompt has its own.
        servers.wait_until(lambda: stored in urllib3.request("GET", metrics).data)
        later = [RULES, ASKED, said("assistant", "Soon."), said("user", "Why?")]
        for other in ({"user": "ada"}, {"user": "bo", "cache_salt": "pepper"}, {}):
            reply = ask(second, later, **other, kvgraft={"explain": True})
            assert (cached(reply), reply.kvgraft["departure"], reply.kvgraft["artifact"]) == (0, None, None)
        reply = ask(second, later, **caller)
        assert cached(reply) == opening.usage.prompt_tokens and reply.kvgraft["miss_reason"] is None
        fresh = ask(second, later, kvgraft={"fresh": True})
        assert reply.kvgraft["logits_sha256"] == fresh.kvgraft["logits_sha256"]
        for client in (first, second):
            client.stop_server()
            client.server_thread.join()


@pytest.mark.long
def test_replicas_that_are_killed_at_any_moment_leave_a_conversation_exact(serve, tmp_path, model_folder):
    replica = serve("--no-auth")
    with kvgraft.connect(replica.address) as admin:
        admin.namespaces.set_conversations(True)
        reference = Worker.from_pretrained(model_folder, registry=admin, step=STEP)
        flags = ["--model", model_folder, "--served-name", "tiny", "--step", STEP, "--conversations"]
        chance = random.Random(0)
        messages = [RULES]
        hits = []

        def converse(client):
            with suppress(openai.APIConnectionError):
                while len(messages) < 36:
                    asked = [*messages, said("user", f"{len(messages)}?")]
                    reply = ask(client, asked, user="ada")
                    fresh = reference.prefill(reference.chat(asked), fresh=True)
                    assert reply.kvgraft["logits_sha256"] == fresh.logits_sha256
                    hits.append(cached(reply))
                    messages[:] = [*asked, said("assistant", "So.")]
                    time.sleep(0.1)

        first_hits = []
        for number in range(5):
            with (
                servers.ModelServer(
                    tmp_path / str(number), *flags, KVGRAFT_REGISTRY=replica.address
                ) as server,
                ThreadPoolExecutor(1) as thread,
            ):
                before = len(hits)
                conversing = thread.submit(
                    converse, openai.OpenAI(base_url=server.url, api_key="-", max_retries=0)
                )
                servers.wait_until(lambda: len(hits) > before + 1 or conversing.done())  # noqa: B023
                time.sleep(chance.random() / 10)
                server.stop()
                conversing.result()
                first_hits.append(hits[before])
        assert first_hits[0] == 0 < min(first_hits[2:])
        assert all(reference.replay(each.digest).matches for each in admin.conversations.list())


@pytest.mark.parametrize("by", ["tag", "digest"])
def test_after_an_upgrade_a_named_context_is_computed_and_reported_as_a_miss(
    serving, worker, make_worker, model, caplog, by
):
    old = make_worker(model, tiny_tokenizer(), step=2 * STEP)
    stored = old.deposit(old.chat([RULES]), "rules:v1")
    client = serving(worker, preload=["rules:v1"])
    assert "kvgraft rebuild" in caplog.text
    context = {"context": "rules:v1" if by == "tag" else stored.digest}
    whole = worker.prefill(worker.chat([RULES, ASKED]), fresh=True)
    for expected in (0, whole.computed - len(worker.chat([RULES, ASKED]).segments[-1]) % STEP):
        reply = ask(client, [ASKED], kvgraft=context, user="ada")
        assert reply.kvgraft["logits_sha256"] == whole.logits_sha256 and reply.kvgraft["artifact"] is None
        assert reply.kvgraft["miss_reason"].startswith("another fingerprint") and cached(reply) == expected
    worker.rebuild("rules:v1")
    reply = ask(client, [ASKED], kvgraft={"context": "rules:v1"}, user="bo")
    assert (cached(reply), reply.kvgraft["miss_reason"]) == (stored.tokens, None)


@pytest.mark.parametrize("why", ["untrusted", "another template", "ids for other weights"])
def test_a_context_whose_tokens_cannot_be_relied_on_is_still_refused(
    serving, worker, make_worker, model, why
):
    if why == "ids for other weights":
        make_worker(tiny(seed=1)).deposit([ids(40)], "rules")
    else:
        template = TEMPLATE.replace("\n", " ") if why == "another template" else TEMPLATE
        old = make_worker(model, tiny_tokenizer(template), step=2 * STEP)
        old.deposit(old.chat([RULES]), "rules")
    if why == "untrusted":
        worker.registry.keys.distrust("me")
    words = {
        "untrusted": "not trusted",
        "another template": "another tokenizer",
        "ids for other weights": "weights",
    }
    with pytest.raises(openai.APIStatusError, match=words[why]):
        ask(serving(worker, allow_contexts=["*"]), [ASKED], kvgraft={"context": "rules"})
