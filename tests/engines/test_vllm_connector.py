"""The connector's decisions that need no running engine."""

import subprocess

from tests.support import engines

_BYPASSES = """
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.v1.request import Request
import torch
from kvgraft_worker.engines.vllm.grafting.connector import _bypass

def request(tokens=(1, 2), sampling={}, **more):
    return Request("id", tokens and list(tokens), SamplingParams(**sampling), None, **more)

print(
    _bypass(request()),
    _bypass(request(lora_request=LoRARequest("a", 1, "folder"))),
    _bypass(request(cache_salt="salt")),
    _bypass(request(mm_features=[object()])),
    _bypass(request(None, prompt_embeds=torch.zeros(2, 4))),
    _bypass(request(sampling={"prompt_logprobs": 1})),
)
"""


def test_requests_whose_state_is_not_that_of_their_tokens_pass_by(monkeypatch):
    for name, value in engines.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    done = subprocess.run([engines.python("vllm"), "-c", _BYPASSES], capture_output=True, text=True)
    assert done.stdout.endswith("None lora cache_salt multimodal prompt_embeds skip_prefix_cache\n"), (
        done.stderr
    )
