"""The Helm chart, on a real API server under the restricted Pod Security level."""

import base64
import itertools
import json
import os
import re
import signal
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import urllib3
from cryptography import x509

import kvgraft
from kvgraft.formats.keys import SigningKey
from tests.support import cluster as control_plane
from tests.support import servers
from tests.support.artifacts import matches, put, want
from tests.support.chart import EXAMPLES, helm
from tests.support.cluster import CHART
from tests.support.models import ids
from tests.support.pods import Pod, Service

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with control_plane.started(tmp_path_factory.mktemp("cluster")) as started:
        yield started


def install(namespace, *flags, migrate=None):
    """Helm waits for its hook, so its pod is seen to meanwhile. Returns the notes."""
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(
            namespace.helm, "upgrade", "--install", "kvgraft", CHART, "--timeout=3m", *flags
        )
        while not running.done():
            for pod in namespace.pods("migrate"):
                (migrate or namespace.finish)(pod)
            threading.Event().wait(0.3)
    return running.result()


def secrets(namespace):
    made = namespace.get("secrets", "-l", "app.kubernetes.io/name=kvgraft")
    return {key: base64.b64decode(value) for secret in made for key, value in secret["data"].items()}


@pytest.mark.parametrize("example", EXAMPLES)
def test_each_example_installs_and_upgrades_and_keeps_its_secrets(cluster, example):
    linted = helm("lint", "--strict", CHART, "-f", EXAMPLES[example])
    assert linted.returncode == 0, linted.stdout
    namespace = cluster.namespace(f"example-{example}")
    install(namespace, "-f", EXAMPLES[example])
    before = secrets(namespace)
    assert len({*before.values()}) == len(before) == (0 if example == "gitops" else 13)
    # The level is enforced on pods, so each kind of pod must really come to be.
    jobs = [job["metadata"]["name"] for job in namespace.get("cronjobs")]
    for job in jobs:
        namespace.kubectl("create", "job", f"{job}-now", f"--from=cronjob/{job}")
    kinds = {"registry", "gc", "audit"}
    if example == "fleet":
        kinds |= {"deposit", "replay", "work", "servers"}
    servers.wait_until(lambda: all(map(namespace.pods, kinds)))

    install(namespace, "-f", EXAMPLES[example])
    assert secrets(namespace) == before
    install(
        namespace,
        "-f",
        EXAMPLES[example],
        "--set=image.tag=next,workers.image.tag=next,tls.extraNames={a.test}",
    )
    after = secrets(namespace)
    assert {key for key in before if before[key] != after[key]} == before.keys() & {"tls.crt", "tls.key"}
    if before:
        leaf, authority = (x509.load_pem_x509_certificate(after[key]) for key in ("tls.crt", "ca.crt"))
        leaf.verify_directly_issued_by(authority)
        names = leaf.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        assert {"a.test", f"kvgraft.{namespace.name}.svc"} <= {*names.get_values_for_type(x509.DNSName)}
    if example == "default":
        namespace.helm("uninstall", "kvgraft")
        install(namespace)
        assert secrets(namespace)["admin-token"] == before["admin-token"] and len(namespace.get("pvc")) == 1


def test_the_cluster_does_refuse_a_pod_that_may_be_root(cluster):
    with pytest.raises(AssertionError, match="PodSecurity"):
        install(cluster.namespace("root"), "--set=podSecurityContext.runAsNonRoot=false")


def follow_the_notes(notes, namespace, address):
    """Run the printed commands, but for those that need a kubelet. Returns the last one's output."""
    commands = [
        line for line in re.findall(r"(?m)^    (.*)$", notes) if not re.search("rollout|forward", line)
    ]
    path = os.pathsep.join(
        [str(Path(sys.executable).parent), str(servers.ROOT / ".servers/bin"), os.environ["PATH"]]
    )
    done = subprocess.run(
        ["bash", "-eo", "pipefail", "-c", "\n".join(commands).replace("localhost:7443", address)],
        env=os.environ | namespace.cluster.environment | {"PATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and not re.search("(?m)^warning", done.stdout), done
    return done.stdout.splitlines()[-1]


def test_the_default_values_give_a_registry_that_keeps_its_data_and_can_have_a_console(cluster, tmp_path):
    namespace = cluster.namespace("single")
    notes, claims = install(namespace, "--set=web.enabled=true"), {"kvgraft": tmp_path}
    [pod] = servers.wait_until(lambda: namespace.pods("registry"))
    with Service() as service:
        service.add(Pod(namespace, pod, tmp_path, claims))
        with kvgraft.connect(token=follow_the_notes(notes, namespace, service.address)) as registry:
            made = put(registry, range(8), "doc")
            browser = urllib3.PoolManager(
                ssl_context=ssl.create_default_context(cadata=secrets(namespace)["ca.crt"].decode()),
                server_hostname="localhost",
                headers={"Authorization": f"Bearer {secrets(namespace)['admin-token'].decode()}"},
            )
            assert b"<svg" in browser.request("GET", f"https://127.0.0.1:{service.pods[0].ports[7480]}/").data
            service.pods[0].signal(signal.SIGKILL)
            service.add(Pod(namespace, pod, tmp_path, claims))
            assert registry.verify("doc")[0].digest == made.digest


def test_one_server_goes_on_from_anothers_turn_and_nobody_else_trusts_their_key(
    cluster, tmp_path, model_folder, cli
):
    namespace = cluster.namespace("serving")
    model = ["--model", model_folder, "--device", "cpu", "--threads", "1"]
    values = {
        "replicas": 1,
        "database": {"existingSecret": ""},
        "s3": {"url": "", "endpoint": "", "existingSecret": ""},
        "drainSeconds": 3,
        "workers": {"model": f"/models/{Path(model_folder).name}", "args": model[2:]},
    }
    Path("values.json").write_text(json.dumps(values))
    notes = install(namespace, "-f", EXAMPLES["fleet"], "-f", Path("values.json").absolute())
    credentials = secrets(namespace)
    servers.wait_until(lambda: namespace.pods("registry") and len(namespace.pods("servers")) == 2)
    claims = {"kvgraft": tmp_path, "models": Path(model_folder).parent}
    rules = " ".join(["Be on time."] * 30)

    def chat(address, messages, user="ada", key=credentials["server-api-key"]):
        return urllib3.request(
            "POST",
            f"http://{address}/v1/chat/completions",
            json={"messages": messages, "user": user, "max_tokens": 4, "temperature": 0},
            headers={"Authorization": f"Bearer {key.decode()}", "Connection": "close"},
            timeout=60,
            retries=False,
        )

    def cached(reply):
        assert reply.status == 200, reply.data
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    with Service() as registry_service, Service(8000) as service:
        registry_service.add(Pod(namespace, namespace.pods("registry")[0], tmp_path, claims))
        follow_the_notes(notes, namespace, registry_service.address)
        inside = {"kvgraft.serving.svc:7443": registry_service.address}
        service.add(*(Pod(namespace, found, tmp_path, claims, inside) for found in namespace.pods("servers")))
        first, second = (f"127.0.0.1:{pod.ports[8000]}" for pod in service.pods)

        Path("rules.txt").write_text(rules)
        Path("depositor.pem").write_bytes(credentials["depositor.pem"])
        deposited = cli("deposit", "rules.txt", *model, "--json", KVGRAFT_SIGNING_KEY="depositor.pem").json
        messages = [{"role": "system", "content": rules}, {"role": "user", "content": "Why? " * 20}]
        assert chat(first, messages, key=b"wrong").status == 401
        opening = chat(first, messages)
        assert cached(opening) == deposited["tokens"]

        stored = b'kvgraft_model_turns_total{outcome="stored"} 1'
        servers.wait_until(lambda: stored in urllib3.request("GET", f"http://{first}/metrics").data)
        messages += [{"role": "assistant", "content": "It is polite."}, {"role": "user", "content": "When?"}]
        assert cached(chat(second, messages)) >= opening.json()["usage"]["prompt_tokens"] > cached(opening)
        assert cached(chat(second, messages, user="bob")) == deposited["tokens"]

        with ThreadPoolExecutor(1) as thread:
            stopping = thread.submit(service.pods[0].stop)
            while not stopping.done():
                assert cached(chat(service.address, messages)) > deposited["tokens"]
        assert stopping.result() == 0

        # A reader who trusts every signer still does not trust the servers.
        assert cli("key", "sync", "--yes").code == 0
        trusted = {each.key for each in kvgraft.Keys().list()}
        depositor, server = (
            SigningKey.from_pem(credentials[f"{n}.pem"], n).id for n in ("depositor", "server")
        )
        assert depositor in trusted and server not in trusted
        assert "Nothing is wrong" in cli("audit").out


def test_pods_sign_in_as_service_accounts_through_an_outage_and_a_new_key(cluster, tmp_path):
    namespace = cluster.namespace("accounts")
    namespace.secret("master", first=os.urandom(32).hex())
    namespace.kubectl("create", "serviceaccount", "chat")
    accounts = {"enabled": True, "issuer": control_plane.ISSUER, "keysUrl": f"{cluster.url}/openid/v1/jwks"}
    grants = {"docs": "admin", "chats": "converse"}
    values = {
        "oidc": {"serviceAccounts": accounts | {"grants": {"accounts:chat": grants}}},
        "workers": {"model": "m"},
        "servers": {"enabled": True, "conversations": True},
        "encryption": {"existingSecret": "master", "masterKeys": ["first"]},
    }
    Path("values.json").write_text(json.dumps(values))
    install(namespace, "-f", Path("values.json").absolute())
    Path("ca.crt").write_bytes(secrets(namespace)["ca.crt"])
    [replica] = servers.wait_until(lambda: namespace.pods("registry"))
    with Service() as service:
        service.add(Pod(namespace, replica, tmp_path, {"kvgraft": tmp_path}))

        def connect(token):
            return kvgraft.connect(
                f"grpcs://{service.address}", token=token, namespace="docs", ca_cert="ca.crt"
            )

        with connect(namespace.token("chat", "kvgraft")) as registry:
            registry.namespaces.encrypt()
            put(registry, range(8), "doc")
            assert "kubernetes:system:serviceaccount:accounts:chat" in list(registry.log.entries())[-1].actor
        for job, words in (("gc", "Removed 0 artifacts"), ("audit", "1 artifact")):
            namespace.kubectl("create", "job", job, f"--from=cronjob/kvgraft-{job}")
            [found] = servers.wait_until(lambda job=job: namespace.pods(job))
            assert "secretKeyRef" not in json.dumps(found)
            inside = {"kvgraft.accounts.svc:7443": service.address}
            assert words in Pod(namespace, found, tmp_path, (), inside).run()
        server = servers.wait_until(lambda: namespace.pods("servers"))[0]
        assert "server-token" not in json.dumps([server, replica])
        with connect(namespace.token(server["spec"]["serviceAccountName"], "kvgraft")) as registry:
            assert registry.tokens.current().grants == {"default": "converse"}
        for token, error in (
            (namespace.token("chat"), kvgraft.Unauthenticated),
            (namespace.token("default", "kvgraft"), kvgraft.Denied),
            (secrets(namespace)["gc-token"].decode(), kvgraft.Unauthenticated),
        ):
            with pytest.raises(error), connect(token) as registry:
                registry.verify("doc")
        old = namespace.token("kvgraft-audit", "kvgraft")
        with cluster.down_for_a_new_key(), connect(old) as registry:
            assert registry.verify("doc")
        new = namespace.token("kvgraft-audit", "kvgraft")
        assert new.split(".")[0] != old.split(".")[0]
        for token in (new, old):
            with connect(token) as registry:
                assert registry.verify("doc")


def under_load(work):
    """Four clients publish, look up, pull and remove while `work` runs. Returns how many rounds each made."""
    over = threading.Event()

    def client(number):
        with kvgraft.connect() as registry:
            for count in itertools.count():
                if over.is_set():
                    return count
                tokens = range(number * 10**6 + count, number * 10**6 + count + 12)
                made = put(registry, tokens, f"load:{number}")
                assert matches(registry, tokens) == [(made.digest, 3)]
                registry.pull(made.digest)
                registry.remove(made.digest)

    with ThreadPoolExecutor(4) as threads:
        clients = threads.map(client, range(4))
        try:
            work()
        finally:
            over.set()
        return list(clients)


@pytest.mark.long
def test_the_fleets_containers_work_together(cluster, tmp_path, postgres, minio, model_folder, cli):
    namespace, corpus = cluster.namespace("running"), tmp_path / "corpus"
    (corpus / "hr").mkdir(parents=True)
    (tmp_path / "audit").mkdir()
    for name in ("rules.txt", "safety.txt", "hr/leave.md", "hr/pay.md", "hr/café hours.txt"):
        (corpus / name).write_text(f"About {name}. " + "Be on time. " * 30)
    namespace.secret("kvgraft-database", url=postgres.new_database())
    namespace.secret("kvgraft-s3", **servers.CREDENTIALS)
    model = ["--model", model_folder, "--device", "cpu", "--threads", "1"]
    values = {
        "s3": {"url": minio.new_store(), "endpoint": minio.endpoint},
        "workers": {"model": f"/models/{Path(model_folder).name}", "args": model[2:]},
    }
    Path("values.json").write_text(json.dumps(values))
    with Service() as service:

        def pod(found):
            claims = {"corpus": corpus, "audit": tmp_path / "audit", "models": Path(model_folder).parent}
            return Pod(namespace, found, tmp_path, claims, {"kvgraft.running.svc:7443": service.address})

        def cron(name):
            namespace.kubectl("create", "job", name, f"--from=cronjob/kvgraft-{name}")
            return pod(servers.wait_until(lambda: namespace.pods(name))[0]).run()

        said = []
        flags = ["-f", EXAMPLES["fleet"], "-f", Path("values.json").absolute()]
        notes = install(namespace, *flags, migrate=lambda found: said.append(pod(found).run()))
        assert len(said) == 1 and "went from empty" in said[0]
        servers.wait_until(lambda: len(namespace.pods("registry")) == len(namespace.pods("deposit")) == 2)
        replicas = namespace.pods("registry")
        for replica in replicas:
            service.add(pod(replica))
        follow_the_notes(notes, namespace, service.address)

        with ThreadPoolExecutor(2) as threads:
            shards = list(threads.map(lambda found: pod(found).run(), namespace.pods("deposit")))
        assert all(0 < shard.count(": deposited") < 5 for shard in shards)
        servers.wait_until(lambda: namespace.get("jobs")[0]["status"].get("completedIndexes") == "0,1")
        alone = cli(
            "deposit", corpus, "-t", "handbook", "--shard", "0/1", *model, "--json", KVGRAFT_HOME="alone"
        )
        assert {(row["tags"][0], row["digest"]) for row in cli("ls", "--json").json} == {
            (row["tag"].partition("/")[2], row["digest"]) for row in alone.json["files"]
        }
        assert cron("replay").count("every chunk is equal") == 5
        reply = cli("ask", "Why?", "-c", "handbook:hr--leave.md", "--check", *model, "--json").json
        assert reply["tokens_grafted"] > 300 and reply["check"]["equal"]

        cli("namespace", "learn", "docs")
        with kvgraft.connect() as registry:
            want(registry, [ids(40)], registry.inspect("handbook:rules.txt")[0].fingerprint)
            working = pod(servers.wait_until(lambda: namespace.pods("work"))[0])
            working.start()
            try:
                servers.wait_until(lambda: not registry.wanted.list(), 120)
            finally:
                working.signal(signal.SIGTERM)
            assert working.process.wait(60) == 0
            [learned] = [row for row in registry.artifacts() if not row.tags]
            registry.remove(learned.digest)

        def roll():
            for old, replica in zip(list(service.pods), replicas, strict=True):
                service.add(pod(replica))
                old.signal(signal.SIGTERM)
                assert old.process.wait(60) == 0
                lines = [json.loads(line) for line in old.log.read_text().splitlines()]
                assert lines[-1]["message"] == "stopping"

        assert min(under_load(roll)) > 5
        assert not re.search("Removed 0 artifacts, 0 chunks", cron("gc"))
        assert re.search(
            r"5 artifacts and (\d+) chunks, of which \1 were hashed. Nothing is wrong", cron("audit")
        )
