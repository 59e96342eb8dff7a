"""The releases of vLLM that kvgraft accepts, and a real run of each that has no CPU build."""

import json
import os
import re
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from packaging.requirements import Requirement

from kvgraft.errors import UnsupportedModel
from kvgraft_worker.engines.vllm import config_file, version
from tests.support import engines, vllm_releases
from tests.support.servers import ROOT

STEP = 128
# Each of these settings changes the first step's tokens, so a depositor that ignored one would get no hit.
TEMPLATE = (
    "{{ greeting }} Think {{ reasoning_effort }}. "
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"
)
RENDERING = {
    "chat-template": TEMPLATE,
    "default-chat-template-kwargs": {"greeting": "Good morning."},
    "reasoning-effort-map": {"high": "low"},
}


def pretend_installed(monkeypatch, release):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=release))


@pytest.mark.parametrize(
    ("release", "series"),
    [("0.32.0", (0, 32)), ("0.32.1rc1.dev4+cu130", (0, 32)), ("0.34.2+cpu", (0, 34)), ("0.36.11", (0, 36))],
)
def test_any_build_of_a_supported_release_is_accepted(monkeypatch, release, series):
    pretend_installed(monkeypatch, release)
    assert version.series() == series


@pytest.mark.parametrize("release", ["0.31.9", "0.37.0rc1", "0.320.0", "0.4.0", "1.33.0", "dev"])
def test_another_release_is_refused_by_its_version_before_any_of_its_modules_is_needed(monkeypatch, release):
    pretend_installed(monkeypatch, release)
    words = re.escape(f"vLLM 0.32 to 0.36, and this is {release}:")
    with pytest.raises(UnsupportedModel, match=words):
        version.require_supported()
    # Parsing quietens vLLM, which would last into the servers of other tests.
    with mock.patch.dict(os.environ), pytest.raises(UnsupportedModel, match=words):
        config_file.parse(None, "model")


def test_the_extra_installs_just_the_releases_that_are_accepted_and_run():
    extra = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["vllm"]
    [allowed] = (wanted.specifier for wanted in map(Requirement, extra) if wanted.name == "vllm")
    installable = [(0, minor) for minor in range(100) if f"0.{minor}.0" in allowed]
    assert (installable[0], installable[-1]) == (version.OLDEST, version.NEWEST)
    assert [f"0.{minor}.0" for _, minor in installable[1:]] == list(vllm_releases.RELEASES)


def chat(question):
    system = {"role": "system", "content": "Rules of the mill. " + "Be naïve, but on time. " * 20}
    return {"messages": [system, {"role": "user", "content": question}], "reasoning_effort": "high"}


def scores_of_a_reply(server, request):
    """Return the likeliest tokens at each place of the server's reply, with their log-probabilities."""
    options = {"max_tokens": 8, "temperature": 0, "logprobs": True, "top_logprobs": 20}
    reply = server._http.request("POST", f"{server.url}/v1/chat/completions", json=request | options)
    assert reply.status == 200, reply.data
    return reply.json()["choices"][0]["logprobs"]["content"]


@pytest.mark.long
@pytest.mark.parametrize("release", vllm_releases.RELEASES)
def test_a_release_deposits_a_chat_replays_it_and_grafts_it_exactly(
    release, monkeypatch, tmp_path, serve, process, model_folder
):
    vllm_releases.use(release, monkeypatch)
    monkeypatch.setenv("KVGRAFT_REGISTRY", serve("--no-auth").address)
    config = {"model": model_folder, "dtype": "float32", "kv-cache-memory-bytes": 1 << 27}
    config |= {"max-model-len": 1024, "no-enable-prefix-caching": True} | engines.pinned(STEP) | RENDERING
    config["kv-transfer-config"] = engines.transfer_config(exact=True, step=STEP, deadline=60)
    Path("chat.json").write_text(json.dumps(chat("May I sell copies?")))
    asked = chat("Another question than the deposited one?")

    def kvgraft(*arguments, **environment):
        program = (engines.python("vllm"), "-m", "kvgraft_cli")
        engine = ["--engine", "vllm", "--engine-config", tmp_path / "vllm/vllm.yaml", "--json"]
        return process(*arguments, *engine, program=program, **engines.ENVIRONMENT | environment).json

    with engines.VllmServer(tmp_path / "vllm", config) as server:
        assert server._get("/version").json()["version"] == release
        cold = scores_of_a_reply(server, asked)
        assert server.counts() == {"misses:nothing stored": 1}
        stored = kvgraft("deposit", "--request", "chat.json", "-t", "agent")
        assert scores_of_a_reply(server, asked) == cold
        counts = server.counts()
        assert counts["hits"] == 1
        assert counts["grafted_tokens"] == stored["tokens"] // STEP * STEP >= 3 * STEP
        server.complete(list(range(5, 5 + 2 * STEP)), prompt_logprobs=1)
        assert server.counts()["bypasses:skip_prefix_cache"] == 1
    verdict = kvgraft("replay", "agent", KVGRAFT_HOME=tmp_path / "other")
    assert verdict["matches"] and not verdict["own_deposit"]
