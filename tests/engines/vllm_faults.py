"""Plants faults in a real vLLM's loading of blocks, one at a time, and reports what each did to a reply."""

import time
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import torch
from vllm import LLM, SamplingParams

from kvgraft_worker.engines.vllm.grafting import planning
from kvgraft_worker.engines.vllm.grafting.self_check import SelfCheck
from kvgraft_worker.engines.vllm.pages import Pages


def after_each_write(change):
    """`change` takes the blocks that were just written, as [layer, block, kernel block, head, row, item]."""
    write = Pages.write

    def wrong(self, blocks, skip, content):
        write(self, blocks, skip, content)
        written = list(blocks[skip:])
        changed = change(torch.stack([layer[written] for layer in self._layers]))
        for layer, new in zip(self._layers, changed, strict=True):
            layer[written] = new

    return mock.patch.object(Pages, "write", wrong)


def one_step_early():
    plan = planning.plan
    return mock.patch.object(planning, "plan", lambda steps, *more: plan([steps[0], *steps], *more))


def within_a_head(shift):
    """On a CPU a head's block is all its keys, and then all its values."""
    return lambda state: state.flatten(4).roll(shift(state), 4).view(state.shape)


FAULTS = {
    "swapped heads": lambda: after_each_write(lambda state: state.flip(3)),
    "swapped layers": lambda: after_each_write(lambda state: state.flip(0)),
    "keys for values": lambda: after_each_write(within_a_head(lambda state: state[0, 0, 0, 0].numel() // 2)),
    "a wrong step": one_step_early,
    "a wrong offset": lambda: after_each_write(within_a_head(lambda state: state.shape[-1] // 2)),
    "none": lambda: after_each_write(lambda state: state),
}


class Server:
    def __init__(self, job):
        options = {name.replace("-", "_"): value for name, value in job["options"].items()}
        self.llm = LLM(job["model"], kv_transfer_config=job["connector"], **options)
        self.core = self.llm.llm_engine.engine_core.engine_core
        self.half = self.core.scheduler.connector._scheduler
        self.drifts = []
        standing = self.half._checker.standing
        end = standing.end
        standing.end = lambda check, drift: (self.drifts.append(drift and drift.amount), end(check, drift))[1]

    def ask(self, prompt, caller=None, **more):
        """With vLLM's own cache empty. The engine is in this process, and so runs only when it is stepped."""
        assert self.llm.reset_prefix_cache()
        named = {"user": caller} if caller else None
        sampling = SamplingParams(max_tokens=4, temperature=0, logprobs=5, extra_args=named, **more)
        [result] = self.llm.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)
        while self.core.scheduler.has_requests():
            self.core.step_fn()
        scores = sorted(score.logprob for score in result.outputs[0].logprobs[0].values())
        return {"scores": scores, "grafted": result.num_cached_tokens}

    def restart_checks(self):
        standing = self.half._checker.standing
        standing._passed.clear()
        standing._failed.clear()
        self.drifts.clear()

    @contextmanager
    def unchecked(self):
        with mock.patch.object(self.half, "_chooser", replace(self.half._chooser, standing=None)):
            yield


def plant_each(server, prompt, caller):
    found = {"cold": server.ask(prompt, prompt_logprobs=0)}
    for name, planted in FAULTS.items():
        server.restart_checks()
        with planted():
            replies = [server.ask(prompt, caller) for _ in range(3)]
            with server.unchecked():
                found[name] = {
                    "replies": replies,
                    "drifts": server.drifts[:],
                    "unchecked": server.ask(prompt, caller),
                }
    return found


def plant_after_a_pass(server, prompt):
    """A sample finds a fault that began later. Returns the grafted tokens of each request."""
    server.restart_checks()
    with mock.patch("kvgraft_worker.engines.vllm.grafting.self_check._SAMPLE_EVERY", 2):
        grafted = [server.ask(prompt)["grafted"] for _ in range(5)]
        with FAULTS["swapped heads"]():
            return grafted + [server.ask(prompt)["grafted"] for _ in range(3)]


def store(server, job):
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    server.ask(job["served"], "ada")
    while not get_kv_transfer_group()._rank._store.stored:
        time.sleep(0.05)


def plant(server, job):
    store(server, job)
    return {
        "served": plant_each(server, job["served"], "ada"),
        "exact": plant_each(server, job["deposited"], None),
        "later": plant_after_a_pass(server, job["deposited"]),
    }


def measure(server, job):
    """Return the drift of each stored step but the first, and that of the second under each fault."""
    step = server.half._step
    found = {}
    for name, planted in FAULTS.items():
        found[name] = []
        for number in range(1, len(job["served"]) // step if name == "none" else 2):
            server.restart_checks()
            with planted(), mock.patch.object(SelfCheck, "_soonest", lambda self, steps: steps[-1]):
                server.ask(job["served"][: (number + 1) * step + 1], "ada")
            found[name] += server.drifts
    return found


JOBS = {"store served": store, "plant faults": plant, "measure drift": measure}


def run(job):
    server = Server(job)
    found = JOBS[job["do"]](server, job)
    server.llm.llm_engine.engine_core.shutdown()
    return found
