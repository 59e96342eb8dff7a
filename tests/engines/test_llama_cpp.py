"""GGUF models through the command and the SDK, in an environment that has no torch."""

import json
import subprocess
from pathlib import Path

import openai
import pytest

from tests.support import engines, servers
from tests.support.embedders import tiny_embedder
from tests.support.llama_releases import NEWEST, on_newest

pytestmark = pytest.mark.usefixtures("llama_release")
TEXT = "Café rules <|end|> <call>\n\n  1. Be naïve, but on time.\n  2. Nobody is unable to sell copies.\n" * 5


@pytest.fixture
def llama(process):
    Path("doc.txt").write_text(TEXT)
    return lambda *arguments: process(*arguments, program=(engines.python("llama.cpp"), "-m", "kvgraft_cli"))


def script(code):
    done = subprocess.run([engines.python("llama.cpp"), "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout.strip()


def test_the_environment_has_no_torch():
    assert (
        script("from importlib.util import find_spec as f; print(f('torch'), f('transformers'))")
        == "None None"
    )


def test_another_release_of_the_bindings_is_refused_by_its_version():
    Path("model.gguf").write_bytes(b"GGUF")
    versions = ["0.3.15", "0.3.37", "0.3.39", "0.4.16", "0.3.38rc1"]
    code = f"""
import kvgraft, kvgraft_worker, llama_cpp
for llama_cpp.__version__ in {versions}:
    try:
        kvgraft_worker.Worker.from_llama_cpp("model.gguf")
    except kvgraft.UnsupportedModel as error:
        print(error)
"""
    for version, refusal in zip(versions, script(code).splitlines(), strict=True):
        assert f"0.3.16 to 0.3.36 and 0.3.38, and this is {version}:" in refusal


def test_a_setting_that_the_bindings_lack_is_refused(gguf_file):
    code = f"""
import ctypes, kvgraft, kvgraft_worker, llama_cpp

class Renamed(ctypes.Structure):
    _fields_ = [field for field in llama_cpp.llama_context_params._fields_ if "flash_attn" not in field[0]]

llama_cpp.llama_context_default_params = Renamed
try:
    kvgraft_worker.Worker.from_llama_cpp({gguf_file()!r}).prefill([[5, 6]])
except kvgraft.UnsupportedModel as error:
    print(error)
"""
    assert "has no field flash_attn" in script(code)


def test_a_llamas_kind_of_attention_is_both_used_and_declared(gguf_file):
    code = f"""
import llama_cpp
from kvgraft_worker import Worker
for flash in (False, True):
    llama = llama_cpp.Llama({gguf_file("F16")!r}, n_threads=1, flash_attn=flash, verbose=False)
    worker = Worker.from_llama_cpp(llama)
    print(worker.fingerprint["attention"], worker.prefill([list(range(4, 90))]).logits_sha256)
"""
    standard, standard_logits, flash, flash_logits = script(code).split()
    assert (standard, flash) == ("standard", "flash")
    assert standard_logits != flash_logits


def test_a_variable_is_in_the_fingerprint_only_if_the_release_reads_it(gguf_file, llama_release, monkeypatch):
    monkeypatch.setenv("GGML_CPU_DISABLE_FUSION", "1")
    monkeypatch.setenv("LLAMA_KV_ROWS_DISABLE", "")
    code = f"""
import json
from kvgraft_worker import Worker
print(json.dumps(dict(Worker.from_llama_cpp({gguf_file()!r}).fingerprint)))
"""
    variables = {name: value for name, value in json.loads(script(code)).items() if name.startswith("env.")}
    read = {"env.GGML_CPU_DISABLE_FUSION": "1", "env.LLAMA_KV_ROWS_DISABLE": ""}
    assert variables == (read if llama_release == NEWEST else {})


@pytest.mark.parametrize("llama_release", [on_newest()], indirect=True)
def test_random_routing_is_refused(llama, gguf_file, monkeypatch):
    monkeypatch.setenv("LLAMA_MOE_RANDOM_ROUTING", "1")
    llama("deposit", "doc.txt", "--model", gguf_file()).refused(2, "LLAMA_MOE_RANDOM_ROUTING", "unset it")


CONVERSING = """
import kvgraft
from kvgraft_worker import Worker
kvgraft.connect().namespaces.set_conversations(True)
segments = [list(range(4, 90))]
for turn in range(3):
    segments = [*segments, list(range(turn + 10, 40))]
    with kvgraft.connect() as registry:
        worker = Worker.from_llama_cpp({file!r}, registry=registry, step=64, threads=1)
        worker.store_conversations()
        result = worker.prefill(segments, caller="ada")
        assert result.logits_sha256 == worker.prefill(segments, fresh=True).logits_sha256
        print(result.grafted, end=" ")
"""


def test_a_conversation_goes_on_in_another_worker(gguf_file):
    assert script(CONVERSING.format(file=str(gguf_file("Q8_0")))) == "0 116 145"


def test_a_gguf_file_is_deposited_asked_and_replayed(llama, gguf_file):
    model = ["--model", gguf_file("Q8_0"), "--step", 64, "--threads", 2]
    stored = llama("deposit", "doc.txt", *model, "-t", "doc", "--json").json
    for context in ("doc", "doc.txt"):
        reply = llama("ask", "Why?", *model, "-c", context, "--check", "--json").json
        assert reply["tokens_grafted"] == stored["tokens"] and reply["check"]["equal"]
    assert llama("replay", "doc", *model, "--json").json["matches"]
    for flags, remedy in (
        (["--attention", "flash"], "--attention standard"),
        (["--threads", 1], "--threads 2"),
    ):
        refused = llama("ask", "Why?", *model, *flags, "-c", "doc")
        assert refused.code == 4 and remedy in refused.err
    refused = llama("ask", "Why?", *model, "--model", gguf_file("Q8_0", seed=1), "-c", "doc")
    assert refused.code == 4 and "weights" in refused.err


def test_one_tag_holds_the_same_tokens_for_two_engines(cli, llama, registry, gguf_file, model_folder):
    cli("deposit", "doc.txt", "--model", model_folder, "-t", "doc")
    model = ["--model", gguf_file()]
    refused = llama("ask", "Why?", *model, "-c", "doc")
    assert refused.code == 4 and "transformers   llama.cpp" in refused.err and "weights" not in refused.err
    # Its own tokenizer and template give the tokens that transformers gave, control tokens left as text.
    rebuilt = llama("deposit", "--from", "doc", *model, "--json").json
    assert llama("deposit", "doc.txt", *model, "--json").json["digest"] == rebuilt["digest"]
    assert {found.fingerprint["engine"] for found in registry.verify("doc")} == {"transformers", "llama.cpp"}


def test_a_library_works_on_a_gguf_file(llama, gguf_file, tmp_path):
    model = ["--model", gguf_file(), "--embedder", tiny_embedder(tmp_path / "embedder")]
    entry = {
        "question": "What is twice 4?",
        "program": "def solve(n): return 2 * n",
        "arguments": [4],
        "answer": 8,
    }
    Path("entries.jsonl").write_text(json.dumps(entry))
    assert llama("library", "add", "entries.jsonl", *model, "--json").json["counts"] == {"added": 1}
    assert llama("library", "index", "doc.txt", *model, "--json").json["pages_computed"] == 1
    question = ["library", "ask", "Nobody is unable to sell copies?", *model, "--json"]
    grafted, text = llama(*question).json, llama(*question, "--fresh").json
    assert (grafted["mode"], text["tokens_grafted"]) == ("page", 0) and grafted["tokens_grafted"] > 400
    assert (grafted["logits_sha256"], grafted["answer"]) == (text["logits_sha256"], text["answer"])


def test_files_that_are_no_model_and_flags_that_do_not_apply_get_one_line(llama, gguf_file):
    whole = Path(gguf_file())
    Path("cut.gguf").write_bytes(whole.read_bytes()[:-5000])
    Path("pointer.gguf").write_text("version https://git-lfs.github.com/spec/v1\n")
    llama("deposit", "doc.txt", "--model", "cut.gguf").refused(
        2, "cannot load cut.gguf", "corrupted or incomplete"
    )
    llama("deposit", "doc.txt", "--model", "pointer.gguf").refused(2, "not a GGUF file")
    llama("deposit", "doc.txt", "--model", "absent.gguf").refused(3, "absent.gguf")
    llama("deposit", "doc.txt", "--model", whole, "--dtype", "float16").refused(2, "--dtype")
    llama("deposit", "doc.txt", "--model", whole, "--device", "gpu").refused(2, "no GPU")


def test_the_sdk_shares_prefixes_outgrows_its_cache_and_notices_a_rewritten_file(gguf_file):
    code = f"""
import kvgraft, llama_cpp, os
from kvgraft_worker import Worker
path = {gguf_file("F16")!r}
worker = Worker.from_llama_cpp(llama_cpp.Llama(path, n_threads=1, verbose=False), step=32)
assert worker.fingerprint["threads"] == 1
short, long = (worker.deposit([list(range(4, end))]) for end in (100, 200))
assert short.state.steps[:3] == long.state.steps[:3]
result = worker.prefill([list(range(4, 200)), [5]])
assert llama_cpp.llama_memory_seq_pos_max(llama_cpp.llama_get_memory(result.cache.ctx), 0) == 196

small, large = (worker.core.runner.open(capacity) for capacity in (32, 1024))
for token in range(4, 304):
    assert small.run([token]).digest() == large.run([token]).digest()

os.utime(path)
assert worker.prefill([[5, 6]]).computed
times = os.stat(path)
with open(path, "r+b") as file:
    file.seek(-8, 2)
    file.write(bytes(8))
os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
try:
    worker.prefill([[5, 6]])
except kvgraft.InvalidInput as error:
    print(error)
"""
    assert "was rewritten" in script(code)


def test_a_served_file_gives_its_sampling_defaults_and_the_bytes_of_its_tokens(gguf_file, tmp_path):
    flags = ["--model", gguf_file(top_k=1)]
    with servers.ModelServer(tmp_path / "server", *flags, python=engines.python("llama.cpp")) as server:
        client = openai.OpenAI(base_url=server.url, api_key="none", max_retries=0)
        messages = [{"role": "user", "content": "Why?"}]
        request = {"model": server.model, "messages": messages, "max_tokens": 20, "seed": 1, "logprobs": True}
        unset, greedy, sampled = (
            client.chat.completions.create(**request, extra_body=fields).choices[0]
            for fields in ({}, {"temperature": 0}, {"top_k": 0})
        )
    assert unset.logprobs == greedy.logprobs != sampled.logprobs
    data = b"".join(bytes(token.bytes) for token in sampled.logprobs.content)
    assert data.decode(errors="replace") == sampled.message.content and not data.isascii()


def test_chats_go_on_from_memory_and_are_served_to_openai_clients(gguf_file, tmp_path):
    flags, chats = (
        ["--model", gguf_file("F16"), "--step", 32],
        [[{"role": "system", "content": TEXT[:200]}]] * 2,
    )
    with servers.ModelServer(tmp_path / "server", *flags, python=engines.python("llama.cpp")) as server:
        client, earlier = openai.OpenAI(base_url=server.url, api_key="none", max_retries=0), [0, 0]
        for turn in range(6):
            messages = [*chats[turn % 2], {"role": "user", "content": f"Why {turn}?"}]
            request = {
                "model": server.model,
                "messages": messages,
                "max_tokens": 9,
                "seed": turn,
                "logprobs": True,
            }
            reply = client.chat.completions.create(**request)
            *chunks, last = client.chat.completions.create(
                **request, stream=True, extra_body={"kvgraft": {"fresh": True}}
            )
            text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
            assert (reply.choices[0].message.content, reply.kvgraft["logits_sha256"]) == (
                text,
                last.kvgraft["logits_sha256"],
            )
            cached = reply.usage.prompt_tokens_details.cached_tokens
            assert cached == earlier[turn % 2] if turn != 1 else cached > 200
            earlier[turn % 2] = reply.usage.prompt_tokens
            chats[turn % 2] = [*messages, {"role": "assistant", "content": text}]


@pytest.mark.parametrize(("kind", "flash"), [("F32", False), ("F16", False), ("Q8_0", True)])
def test_the_bits_do_not_depend_on_how_full_the_cache_was(gguf_file, kind, flash):
    code = f"""
from kvgraft_worker import Worker
worker = Worker.from_llama_cpp({gguf_file(kind)!r}, threads=1, flash_attention={flash})
for length in (225, 255, 256, 257, 481, 500, 512, 760):
    document = [4 + (7 * n + length) % 200 for n in range(length)]
    worker.deposit([document])
    prompt = [document, document[:45]]
    runs = [worker.generate(prompt, max_new_tokens=1), *(worker.prefill(prompt, fresh=f) for f in (0, 1))]
    print([r.grafted for r in runs] == [length, length, 0] and len({{r.logits_sha256 for r in runs}}) == 1)
"""
    assert script(code).split() == ["True"] * 8
