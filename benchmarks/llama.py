"""llama-server's own slot files, on the same model and document. They are neither hashed nor signed."""

import os
import subprocess
from contextlib import contextmanager
from statistics import median

import transformers
import urllib3

from benchmarks import workload
from benchmarks.report import ratio, row
from kvgraft_worker.bench import interleave, timed
from tests.support.gguf_files import write_gguf
from tests.support.servers import ROOT, free_port, wait_until


@contextmanager
def llama_server(folder, model, *more, kind="F32"):
    """Yields a function that posts to it. `kind` is the type of its matrices."""
    write_gguf(model, transformers.AutoTokenizer.from_pretrained(workload.MODEL), folder / "model.gguf", kind)
    port, http = free_port(), urllib3.PoolManager(timeout=600, retries=False)
    flags = [*f"--host 127.0.0.1 --port {port} -c 8192 -np 1".split(), *map(str, more)]
    flags += ["--threads", str(os.cpu_count())]  # As many as torch uses.
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(
            [ROOT / ".peers/llama/bin/llama-server", "-m", folder / "model.gguf", *flags],
            stdout=log,
            stderr=log,
        )

    def post(path, **body):
        reply = http.request("POST", f"http://127.0.0.1:{port}{path}", json=body)
        if reply.status != 200:
            raise RuntimeError(reply.data)
        return reply.json()

    try:
        wait_until(lambda: http.request("GET", f"http://127.0.0.1:{port}/health").status == 200)
        yield post
    finally:
        server.kill()
        server.wait()


def slot_trials(post, document, question):
    """Seconds to the first token: fresh, and then from the slot's file and from the slot in memory."""

    def answer(asked, computed):
        if post("/completion", prompt=document + asked, n_predict=1)["timings"]["prompt_n"] != computed:
            raise AssertionError("llama-server did not compute what was planned")

    def fresh():
        post("/slots/0?action=erase")
        seconds = timed(lambda: answer(question[::-1], len(document + question)))
        post("/slots/0?action=save", filename="slot")
        return seconds

    def restore():
        # The slot ends in another question, so this one is computed whole.
        post("/slots/0?action=erase")
        return timed(
            lambda: (post("/slots/0?action=restore", filename="slot"), answer(question, len(question)))
        )

    def held():
        post("/completion", prompt=document + question[::-1], n_predict=1)
        return timed(lambda: answer(question, len(question)))

    return {
        "fresh": fresh,
        "restore": lambda: median(restore() for _ in range(3)),
        "held": lambda: median(held() for _ in range(3)),
    }


def run(folder, rounds):
    model, document, question = workload.load()
    with llama_server(folder, model, "--cache-ram", 0, "--slot-save-path", folder) as post:
        seconds = interleave(slot_trials(post, document, question), rounds)
    return [
        ratio(
            "llama-server, first token: its fresh ÷ its slot restore", seconds["fresh"], seconds["restore"]
        ),
        row(
            "llama-server's slot file, with its default float16 cache",
            [(folder / "slot").stat().st_size / 1e6],
            "MB",
        ),
    ]
