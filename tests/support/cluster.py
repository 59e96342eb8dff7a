"""Kubernetes's real control plane on loopback. It has no nodes: tests/support/pods.py runs its pods."""

import json
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support import servers
from tests.support.servers import ROOT, free_port, program

CHART = ROOT / "helm/kvgraft"
ISSUER = "https://kubernetes.invalid"
_CONTROLLERS = "deployment,replicaset,job,serviceaccount,garbagecollector,root-ca-cert-publisher"


class Program(servers._Process):
    def __init__(self, folder, name, *arguments, **environment):
        super().__init__(folder)
        self._command, self._environment = [program(name), *arguments], environment

    def start(self):
        self._spawn(self._command, **self._environment)


class Cluster:
    def __init__(self, folder):
        names = ("KUBECACHEDIR", "HELM_CACHE_HOME", "HELM_CONFIG_HOME", "HELM_DATA_HOME")
        self.environment = {name: str(folder / name) for name in names} | {
            "KUBECONFIG": str(folder / "config")
        }

    def run(self, name, *arguments, given=None):
        command = [program(name), *map(str, arguments)]
        done = subprocess.run(command, env=self.environment, input=given, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert "would violate PodSecurity" not in done.stderr, done.stderr
        return done.stdout

    def wait_until_ready(self):
        servers.wait_until(lambda: self.run("kubectl", "get", "--raw", "/readyz"), 180)

    @contextmanager
    def down_for_a_new_key(self):
        """It comes back signing service accounts' tokens with another key, and still lists the old ones."""
        with self.server.killed():
            yield
            _new_key(self.server.folder.parent)
        self.wait_until_ready()

    def namespace(self, name):
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
        return Namespace(self, name)

    def create(self, body):
        self.run("kubectl", "create", "-f", "-", given=json.dumps(body))


class Namespace:
    def __init__(self, cluster, name):
        self.cluster, self.name = cluster, name

    def kubectl(self, *arguments):
        return self.cluster.run("kubectl", "-n", self.name, *arguments)

    def helm(self, *arguments):
        return self.cluster.run("helm", "-n", self.name, *arguments)

    def get(self, *what):
        found = json.loads(self.kubectl("get", *what, "-o", "json"))
        return found.get("items", found)

    def secret(self, name, **values):
        self.kubectl(
            "create", "secret", "generic", name, *(f"--from-literal={k}={v}" for k, v in values.items())
        )

    def token(self, account, audience=None):
        return self.kubectl("create", "token", account, *[f"--audience={audience}"] * bool(audience)).strip()

    def pods(self, component):
        found = self.get("pods", "-l", f"app.kubernetes.io/component={component}")
        return [pod for pod in found if pod["status"]["phase"] == "Pending"]

    def finish(self, pod, phase="Succeeded"):
        status = json.dumps({"status": {"phase": phase}})
        self.kubectl("patch", "pod", pod["metadata"]["name"], "--subresource=status", "-p", status)


def _new_key(folder):
    formats = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    (folder / "signing.key").write_bytes(key := rsa.generate_private_key(65537, 2048).private_bytes(*formats))
    with (folder / "accounts.keys").open("ab") as known:
        known.write(key)


def _custom_kind(kind):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.lower()}s.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


@contextmanager
def started(folder: Path):
    etcd, peers, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    tls = servers.certificate(folder)
    _new_key(folder)
    (folder / "tokens.csv").write_text("test-token,tester,1,system:masters\n")
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(tls[1])}
    config = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": "test-token"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    }
    (folder / "config").touch(0o600)
    (folder / "config").write_text(json.dumps(config | {"current-context": "test"}))

    def run(name, flags):
        return stack.enter_context(Program(folder / name, name, *(f"--{k}={v}" for k, v in flags.items())))

    with ExitStack() as stack:
        urls = {"listen-client-urls": etcd, "advertise-client-urls": etcd, "listen-peer-urls": peers}
        run("etcd", urls | {"initial-advertise-peer-urls": peers, "initial-cluster": f"default={peers}"})
        flags = {
            "etcd-servers": etcd,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "secure-port": port,
            "tls-cert-file": tls[1],
            "tls-private-key-file": tls[3],
            "token-auth-file": folder / "tokens.csv",
            "authorization-mode": "RBAC",
            "service-cluster-ip-range": "192.0.2.0/24",
            "service-account-issuer": ISSUER,
            "service-account-key-file": folder / "accounts.keys",
            "service-account-signing-key-file": folder / "signing.key",
        }
        cluster = Cluster(folder)
        cluster.server, cluster.url = run("kube-apiserver", flags), server["server"]
        cluster.wait_until_ready()
        flags = {"kubeconfig": folder / "config", "controllers": _CONTROLLERS, "root-ca-file": tls[1]}
        run("kube-controller-manager", flags | {"secure-port": 0, "leader-elect": "false"})
        # The Prometheus operator's kinds, without their schemas.
        for kind in ("ServiceMonitor", "PrometheusRule"):
            cluster.create(_custom_kind(kind))
        yield cluster
