"""A kubelet's and a Service's work, done with local processes.

A container gets its own command, variables and mounts, in bubblewrap, as its user and with a read-only root.
This checkout stands in for its image, and free ports on loopback for its own.
"""

import base64
import json
import os
import re
import shutil
import signal
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import grpc
import urllib3
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support import servers

_IMAGE = ("/usr", "/etc", "/bin", "/lib", "/lib64", "/sys", sys.base_prefix, sys.prefix, str(servers.ROOT))


class Pod:
    def __init__(self, namespace, pod, folder, claims=(), addresses=()):
        """`claims` has a folder for each claim, and `addresses` a stand-in for each name in the cluster."""
        self._namespace, self._pod, self._spec = namespace, pod, pod["spec"]
        self._folder = Path(tempfile.mkdtemp(dir=folder))
        self.log = self._folder / "log"
        self.is_terminating = False
        self.ports = {
            p["containerPort"]: servers.free_port() for p in self._spec["containers"][0].get("ports", ())
        }
        self._addresses = dict(addresses) | {
            f"0.0.0.0:{p}": f"127.0.0.1:{to}" for p, to in self.ports.items()
        }
        self._volumes = {
            volume["name"]: self._volume(volume, dict(claims)) for volume in self._spec["volumes"]
        }

    def _data(self, kind, name):
        data = self._namespace.get(kind, name)["data"]
        return {
            key: base64.b64decode(value).decode() if kind == "secret" else value
            for key, value in data.items()
        }

    def _volume(self, volume, claims):
        if "persistentVolumeClaim" in volume:
            return Path(claims[volume["persistentVolumeClaim"]["claimName"]])
        (folder := self._folder / volume["name"]).mkdir()
        for source in volume.get("projected", {}).get("sources", [volume]):
            if token := source.get("serviceAccountToken"):
                made = self._namespace.token(self._spec["serviceAccountName"], token.get("audience"))
                (folder / token["path"]).write_text(made)
            for kind in source.keys() & {"secret", "configMap"}:
                data = self._data(kind.lower(), source[kind].get("name") or source[kind]["secretName"])
                for item in source[kind].get("items") or [{"key": key, "path": key} for key in data]:
                    (folder / item["path"]).write_text(data[item["key"]])
                    (folder / item["path"]).chmod(0o440)
        return folder

    def _value(self, variable):
        source = variable.get("valueFrom", {})
        if secret := source.get("secretKeyRef"):
            return self._data("secret", secret["name"])[secret["key"]]
        if field := source.get("fieldRef"):
            table, key = re.fullmatch(r"metadata\.(\w+)\['(.*)'\]", field["fieldPath"]).groups()
            return self._pod["metadata"][table][key]
        return variable["value"]

    def _with_local_addresses(self, text):
        for name, local in self._addresses.items():
            text = text.replace(name, local)
        return text

    def _start(self, container):
        variables = {}
        for source in container.get("envFrom", ()):
            variables |= self._data("secret", source["secretRef"]["name"])
        variables |= {variable["name"]: self._value(variable) for variable in container["env"]}
        variables = {key: self._with_local_addresses(value) for key, value in variables.items()}
        user = self._spec["securityContext"]
        if not shutil.which("bwrap"):
            servers.unavailable("bubblewrap is not installed")
        box = [
            "bwrap",
            "--unshare-user",
            "--uid",
            user["runAsUser"],
            "--gid",
            user["runAsGroup"],
            "--dev",
            "/dev",
        ]
        box += ["--bind", "/proc", "/proc", "--chdir", "/"]
        for mount in container["volumeMounts"]:
            source = self._volumes[mount["name"]] / mount.get("subPath", "")
            box += ["--ro-bind" if mount.get("readOnly") else "--bind", source, mount["mountPath"]]
        box += [word for path in _IMAGE for word in ("--ro-bind-try", path, path)]
        box += ["--remount-ro", "/"] * container["securityContext"]["readOnlyRootFilesystem"]
        words = [
            re.sub(r"\$\((\w+)\)", lambda m: variables[m[1]], self._with_local_addresses(w))
            for w in container["command"] + container["args"]
        ]
        image = {
            "PATH": f"{Path(sys.executable).parent}:{os.defpath}",
            "USER": "kvgraft",
            "HF_HUB_OFFLINE": "1",
        }
        for line in re.findall("(?m)^ENV (.*)", (servers.ROOT / "Dockerfile").read_text()):
            image.update(pair.split("=") for pair in line.split())
        image |= {"AWS_EC2_METADATA_DISABLED": "true", "OMP_WAIT_POLICY": "PASSIVE"}
        with self.log.open("a") as log, (self._folder / "status").open("w") as status:
            box += ["--json-status-fd", status.fileno()]
            self.process = subprocess.Popen(
                [*map(str, box), *words],
                env=image | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[status.fileno()],
            )

    def start(self):
        for container in self._spec.get("initContainers", ()):
            self._start(container)
            assert self.process.wait(300) == 0, self.log.read_text()
        self._start(self._spec["containers"][0])
        return self

    def run(self):
        """To its end, which is reported to the cluster. Returns its output."""
        assert self.start().process.wait(300) == 0, self.log.read_text()
        self._namespace.finish(self._pod)
        return self.log.read_text()

    def signal(self, number):
        """To the container's own process, which bubblewrap has started."""
        if self.process.poll() is None:
            os.kill(json.loads((self._folder / "status").read_text().splitlines()[0])["child-pid"], number)

    def stop(self):
        """Leave the Service, run the preStop hook, send SIGTERM, and return the exit code."""
        self.is_terminating = True
        subprocess.run(self._spec["containers"][0]["lifecycle"]["preStop"]["exec"]["command"], check=True)
        self.signal(signal.SIGTERM)
        return self.process.wait(self._spec["terminationGracePeriodSeconds"])

    def passes(self, probe):
        check = self._spec["containers"][0][probe]
        if "httpGet" in check:
            return self._answers_http(check["httpGet"])
        return self._answers_grpc(check["grpc"])

    def _answers_http(self, asked):
        url = f"http://127.0.0.1:{self.ports[asked['port']]}{asked['path']}"
        with suppress(urllib3.exceptions.HTTPError):
            return urllib3.request("GET", url, timeout=4, retries=False).status == 200
        return False

    def _answers_grpc(self, asked):
        with (
            suppress(grpc.RpcError),
            grpc.insecure_channel(f"127.0.0.1:{self.ports[asked['port']]}") as channel,
        ):
            request = health_pb2.HealthCheckRequest(service=asked["service"])
            return health_pb2_grpc.HealthStub(channel).Check(request, timeout=4).status == 1
        return False


def _pump(source, target):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


class _Forward(socketserver.BaseRequestHandler):
    def handle(self):
        self.server.turn += 1
        ready = self.server.ready
        port = ready[self.server.turn % len(ready)].ports[self.server.target_port]
        with socket.create_connection(("127.0.0.1", port)) as upstream:
            for end in (upstream, self.request):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=_pump, args=(upstream, self.request), daemon=True).start()
            _pump(self.request, upstream)


class Service(socketserver.ThreadingTCPServer):
    """One address for the pods that are ready. Like a real one, it learns of a change late."""

    daemon_threads = True

    def __init__(self, target_port=7443):
        super().__init__(("127.0.0.1", 0), _Forward)
        self.target_port = target_port
        self.address = f"localhost:{self.server_address[1]}"
        self.pods, self.ready, self.turn, self._closed = [], [], 0, threading.Event()
        for work in (self.serve_forever, self._probe):
            threading.Thread(target=work, daemon=True).start()

    def _probe(self):
        while not self._closed.wait(1):
            running = [pod for pod in self.pods if pod.process.poll() is None and not pod.is_terminating]
            self.ready = [pod for pod in running if pod.passes("readinessProbe")]

    def add(self, *pods):
        """Start pods, and wait until all are ready."""
        for pod in pods:
            self.pods.append(pod.start())
        for pod in pods:
            servers.wait_until(lambda pod=pod: pod in self.ready or pod.process.poll() is not None)
            assert pod.passes("startupProbe") and pod.passes("livenessProbe"), pod.log.read_text()

    def handle_error(self, *_):
        pass  # No pod is ready.

    def __exit__(self, *failure):
        self._closed.set()
        self.shutdown()
        self.server_close()
        for pod in self.pods:
            pod.signal(9)
            pod.process.wait()
