"""Served state between real `vllm serve` processes that batch."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

import kvgraft
from tests.support import engines, vllm_chats, vllm_models, vllm_releases
from tests.support.artifacts import flip_bit
from tests.support.link import Link
from tests.support.models import ids, tiny
from tests.support.servers import wait_until
from tests.support.vllm_chats import STEP, Chats, wait_for_stored


@pytest.fixture
def admin(replica):
    with kvgraft.connect() as registry:
        registry.namespaces.set_conversations(True)
        yield registry


@contextmanager
def started(*servers):
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        yield list(threads.map(stack.enter_context, servers))


def pass_the_check(server, prompt, caller, **options):
    assert server.cached(prompt, caller, **options) == 0
    server.wait_for("checks:passed")


def test_a_conversation_goes_on_from_server_to_server_for_its_caller_alone(
    tmp_path, admin, replica, model_folder, cli
):
    config = vllm_chats.config(model_folder)
    with_ngrams = config | {"speculative-config": {"method": "ngram", "num_speculative_tokens": 3}}
    chat = ids(7 * STEP)
    servers = (
        Chats(tmp_path / "first", config),
        Chats(tmp_path / "second", with_ngrams, **engines.ANOTHER_MACHINE),
    )
    with started(*servers) as (first, second):
        first.reply(chat[: 3 * STEP + 9], "ada")
        wait_for_stored(admin, "ada", 3 * STEP)
        pass_the_check(second, chat[: 3 * STEP + 20], "ada")
        assert second.cached(chat[: 5 * STEP + 1], "ada") == 3 * STEP
        [ngram_reply, cold] = (
            second.reply(chat[: 5 * STEP + 1], "ada"),
            first.cold_reply(chat[: 5 * STEP + 1]),
        )
        assert ngram_reply[0] == cold[0]
        wait_for_stored(admin, "ada", 5 * STEP)
        assert second.counts()["served_tokens"] == 3 * STEP

        # The conversation now has steps from two kinds of machine, and each is checked by itself.
        for passed in (1, 2):
            assert first.cached(chat[: 5 * STEP + 2], "ada") == 0
            first.wait_for("checks:passed", passed)
        assert first.cached(chat[: 6 * STEP + 2], "ada") == 5 * STEP
        assert [first.cached(chat[: 6 * STEP], who) for who in ("bob", None)] == [0, 0]
        assert first.cached(chat[: 4 * STEP + 1], cache_salt="pepper") == 0
        wait_for_stored(admin, "pepper", 4 * STEP)
        assert second.cached(chat, cache_salt="pepper") == 4 * STEP
        assert first.log.read_text().count("names no caller") == 1

        [stored] = admin.conversations.list("ada")
        assert (stored.state, stored.turns, stored.tokens) == ("served", 3, 6 * STEP)
        assert list(admin.artifacts()) == []
        for command in (["ls", "--conversations"], ["inspect", stored.digest], ["verify", stored.digest]):
            said = cli(*command).out
            assert (
                "served" in said
                and "exact" not in said
                and "replayed" not in said.replace("never replayed", "")
            )
        cli("replay", stored.digest, "--model", model_folder).refused(2, "cannot be replayed")

        assert second.cached(chat[: 6 * STEP + 3], "ada") == 0
        second.wait_for("checks:passed", 2)
        # A damaged pack costs a recompute, and the conversation is then stored anew.
        for path in (replica.folder / "home/registry").rglob("*"):
            if path.is_file() and path.stat().st_size > 10_000 and "chunks" in path.parts:
                flip_bit(path)
        second.cached(chat[: 6 * STEP + 3], "ada")
        assert second.counts()["misses:damaged"] == 1
        assert second.cached(chat[: 6 * STEP + 4], "ada") == 0
        wait_for_stored(admin, "ada", 6 * STEP, count=2)
        assert first.cached(chat[: 6 * STEP + 5], "ada") == 6 * STEP

        admin.conversations.erase("ada")
        time.sleep(5)  # No pass runs meanwhile, and yet the first request must find vLLM's own cache empty.
        assert first.reply(chat[: 2 * STEP + 1])[2] == 0
        assert second.cached(chat[: 2 * STEP + 1], "ada") == 0
        assert not any("checks:failed" in server.counts() for server in servers)


def goes_on(admin, writer, reader, *, ranks=1, within=1e-3, step=STEP, lag=0, **options):
    """Store a chat on one server, and go on with it twice on another, or on the same."""
    chat = ids(7 * step)
    writer.reply(chat[: 3 * step + 70], "ada", **options)
    wait_for_stored(admin, "ada", 3 * step, ranks)
    pass_the_check(reader, chat[: 3 * step + 90], "ada", within=within, **options)
    # One token follows, since a tiny recurrent layer would soon forget wrong state.
    assert reader.cached(chat[: 3 * step + 1], "ada", within=within, **options) == (3 - lag) * step
    assert reader.cached(chat[: 5 * step + 30], "ada", within=within, **options) == (3 - lag) * step
    wait_for_stored(admin, "ada", 5 * step, ranks)
    assert reader.cached(chat[: 5 * step + 1], "ada", within=within, **options) == (5 - lag) * step
    assert not {"checks:failed", "dropped_turns", "misses:damaged"} & reader.counts().keys()
    return chat


def case(family, name="", *, ranks=1, step=STEP, **options):
    return pytest.param(family, ranks, step, options, id=family + name)


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "ranks", "step", "options"),
    [
        case("gemma4", step=256),
        case("llama4"),
        case("mistral", "-short-passes", max_num_batched_tokens=100, max_num_seqs=4),
        case("qwen3-next", step=256, dtype="bfloat16", enable_prefix_caching=True),
        case("qwen3-next", "-no-prefix-cache", dtype="bfloat16", no_enable_prefix_caching=True),
        case("llama", "-2-ranks", ranks=2, tensor_parallel_size=2),
        case("llama", "-2-stages", ranks=2, pipeline_parallel_size=2),
        case("llama-one-head", "-2-ranks", tensor_parallel_size=2),
    ],
)
def test_each_kind_of_cache_and_of_parallelism(tmp_path, admin, family, ranks, step, options):
    model = vllm_models.save(family, tmp_path / "model")
    config = vllm_chats.config(model, max_model_len=2048, connector={"step": step}, **options)
    with started(Chats(tmp_path / "first", config), Chats(tmp_path / "second", config)) as (first, second):
        goes_on(admin, first, second, ranks=ranks, step=step, within=0.05 if "dtype" in options else 1e-3)
        stored = sum(admin.conversations.describe(each.digest).size for each in admin.conversations.list())
        assert second.counts()["fetched_bytes"] < 2 * stored


@pytest.mark.long
def test_draft_layers_are_grafted_as_they_were_computed_beside_a_partner(tmp_path, admin):
    model = vllm_models.save("llama", tmp_path / "model")
    eagle = {
        "method": "eagle",
        "model": vllm_models.save_eagle(tmp_path / "draft"),
        "num_speculative_tokens": 2,
    }
    config = vllm_chats.config(model, speculative_config=eagle)
    document = ids(4 * STEP, 1)
    engines.drive(
        "vllm",
        {
            "do": "deposit",
            "model": None,
            "options": config,
            "step": STEP,
            "prompts": {"document": [document]},
        },
    )
    without = {flag: value for flag, value in config.items() if flag != "kv-transfer-config"}
    config["kv-transfer-config"] = engines.beside_a_partner(config["kv-transfer-config"])
    with started(
        Chats(tmp_path / "with", config, **engines.PARTNER), Chats(tmp_path / "without", without)
    ) as (server, plain):
        chat = goes_on(admin, server, server, lag=1)
        assert server.cached([*document, 5]) == 0
        server.wait_for("checks:passed", 2)
        # The step after the graft starts with another token than the deposited one, and is not used.
        fork = [*document[: 3 * STEP], *ids(STEP + 9, 2)]
        for prompt, caller, cached in (
            (chat[: 5 * STEP + 40], "ada", 4),
            ([*document, 5], None, 3),
            (fork, None, 2),
        ):
            assert server.cached(prompt, caller) == cached * STEP
            assert server.reply(prompt, caller, max_tokens=40)[0] == plain.reply(prompt, max_tokens=40)[0]
        assert "KV Transfer metrics" in wait_until(
            lambda: (said := server.log.read_text()).count("KV Transfer metrics") and said
        )


@pytest.mark.long
def test_an_adapter_is_known_by_its_files_and_not_its_name(tmp_path, admin):
    model = vllm_models.save("llama", tmp_path / "model")
    one, other = (save_adapter(tmp_path / name, seed) for seed, name in enumerate(("one", "other")))
    config = vllm_chats.config(model, dtype="bfloat16", enable_lora=True, max_loras=2)
    servers = (
        Chats(tmp_path / "first", config, "--lora-modules", f"tuned={one}"),
        Chats(
            tmp_path / "second",
            config,
            "--lora-modules",
            f"tuned={other}",
            f"renamed={one}",
            VLLM_ALLOW_RUNTIME_LORA_UPDATING="1",
        ),
    )
    chat = ids(3 * STEP + 1)
    with started(*servers) as (first, second):
        first.reply(chat, "ada", model="tuned")
        wait_for_stored(admin, "ada", 3 * STEP)
        pass_the_check(second, chat, "ada", model="renamed", within=0.05)
        assert second.cached(chat, "ada", model="renamed", within=0.05) == 3 * STEP
        assert [second.cached(chat, "ada", model=name, within=0.05) for name in ("tuned", model)] == [0, 0]
        assert second.reply(chat, model="tuned")[1] != pytest.approx(
            first.reply(chat, model="tuned")[1], abs=0.05
        )
        wait_for_stored(admin, "ada", 3 * STEP, count=3)

        second.post("/v1/load_lora_adapter", lora_name="renamed", lora_path=other, load_inplace=True)
        assert second.cached(chat, "ada", model="renamed", within=0.05) == 0


def save_adapter(folder, seed):
    import peft

    model = peft.get_peft_model(
        tiny(seed=seed), peft.LoraConfig(r=8, target_modules=["k_proj", "v_proj"], init_lora_weights=False)
    )
    model.save_pretrained(folder)
    return str(folder)


@pytest.mark.long
def test_served_state_lasts_no_longer_than_the_trust_in_what_it_followed(tmp_path, admin, model_folder):
    config = vllm_chats.config(model_folder, connector={"self_check": False})
    rules = ids(2 * STEP, 1)
    chat = rules + ids(3 * STEP + 1)
    job = {"do": "deposit", "model": None, "options": config, "step": STEP, "prompts": {"rules": [rules]}}
    digests = engines.drive("vllm", job)
    exact = config | engines.pinned(STEP) | {"no-enable-prefix-caching": True}
    exact |= {"kv-transfer-config": engines.transfer_config(exact=True, step=STEP)}
    with started(Chats(tmp_path / "batching", config), Chats(tmp_path / "exact", exact)) as (server, reader):
        # A salt names a caller, who still shares artifacts. Ada's blocks then come from vLLM's own cache.
        assert server.cached([*rules, 5], cache_salt="pepper") == 2 * STEP
        assert [
            server.reply(chat[:end], who)[2] for end, who in ((2 * STEP + 1, None), (len(chat), "ada"))
        ] == [2 * STEP] * 2
        wait_for_stored(admin, "ada", 5 * STEP)
        [stored] = admin.conversations.list("ada")
        assert server.cached(chat, "ada") == 5 * STEP
        assert reader.cached(chat, "ada") == 2 * STEP

        assert admin.conversations.describe(stored.digest, verify=True).refusal is None
        admin.remove(digests["rules"])
        assert digests["rules"][:19] in admin.conversations.describe(stored.digest).refusal
        assert server.cached(chat, "ada") == 0
        wait_for_stored(admin, "ada", 5 * STEP, count=2)
        assert server.cached(chat, "ada") == 5 * STEP


@pytest.mark.long
def test_a_slow_link_is_waited_for_once_and_then_declined(tmp_path, admin, replica, model_folder):
    with Link(int(replica.address.rpartition(":")[2])) as link:
        config = vllm_chats.config(model_folder, connector={"decline_slow_loads": True, "self_check": False})
        slow = {"KVGRAFT_REGISTRY": f"grpc://127.0.0.1:{link.port}"}
        with started(Chats(tmp_path / "first", config), Chats(tmp_path / "second", config, **slow)) as (
            first,
            second,
        ):
            chats = {f"user {number}": ids(7 * STEP + 1, number) for number in range(3)}
            for caller, chat in chats.items():
                first.reply(chat, caller)
                wait_for_stored(admin, caller, 7 * STEP)
                for _ in range(3):
                    second.cold_reply(chat)
            with link.trickling(200_000):
                for caller, chat in chats.items():
                    second.cached(chat, caller)
            counts = second.counts()
            assert (counts["misses:deadline"], counts["bypasses:slow_link"]) == (1, 2)


@pytest.mark.long
def test_a_partners_state_is_never_signed_and_a_pause_does_not_wait_for_a_prompt(
    tmp_path, admin, model_folder
):
    config = vllm_chats.config(model_folder, max_num_batched_tokens=8, max_num_seqs=4)
    config["kv-transfer-config"] = engines.beside_a_partner(config["kv-transfer-config"])
    chat = ids(3 * STEP + 1)
    with Chats(tmp_path / "vllm", config, **engines.PARTNER) as server, ThreadPoolExecutor() as threads:
        assert server.reply(chat, vllm_xargs={"user": "ada", "partner_claims": 2 * STEP})[2] == 2 * STEP
        assert server.reply(chat, "ada")[2] == 3 * STEP  # From vLLM's own cache.

        replies = [threads.submit(server.reply, ids(7 * STEP, seed), "bo") for seed in range(1, 7)]
        replies[0].result()
        threads.submit(server.post, "/pause?mode=keep&clear_cache=false").result(30)
        assert not all(reply.done() for reply in replies)
        server.post("/resume")
        wait_for_stored(admin, "bo", 7 * STEP, count=6)
        assert list(admin.conversations.list("ada")) == []


@pytest.mark.long
@pytest.mark.parametrize("release", vllm_releases.RELEASES)
def test_each_later_release_stores_checks_and_grafts_in_short_passes(tmp_path, admin, monkeypatch, release):
    vllm_releases.use(release, monkeypatch)
    model = vllm_models.save("gemma3", tmp_path / "model")
    config = vllm_chats.config(model, max_num_batched_tokens=100, max_num_seqs=4)
    config["kv-transfer-config"] = engines.beside_a_partner(config["kv-transfer-config"])
    with Chats(tmp_path / "vllm", config, **engines.PARTNER) as server:
        assert server._get("/version").json()["version"] == release
        goes_on(admin, server, server)
