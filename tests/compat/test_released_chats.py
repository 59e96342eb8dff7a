"""A chat that the released version rendered rightly keeps its segments, and so its artifacts."""

import json
from pathlib import Path

import pytest

from kvgraft_worker import Worker
from kvgraft_worker.engines.torch.tokenizer import TransformersTokenizer
from tests.support import released
from tests.support.models import tiny
from tests.support.templates import ASKED, RESULT, SYSTEM, TOOLS, TURNS, calling

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::kvgraft.KvgraftWarning")]

CHATS = [([ASKED], None), (TURNS, None), ([SYSTEM, ASKED, calling('{"shelf": 2}'), RESULT], TOOLS)]
RENDER = """
import json, transformers, kvgraft
from kvgraft_worker import Worker
from tests.support.models import tiny
templates, chats = json.load(open("given.json"))
tokenizer, model, found = transformers.AutoTokenizer.from_pretrained("tokenizer"), tiny(), {}
worker = Worker.from_transformers(model, tokenizer)
for name, tokenizer.chat_template in templates.items():
    worker._tokenizer = type(worker._tokenizer)(tokenizer)
    for number, chat in enumerate(chats):
        try:
            found[f"{name} {number}"] = worker.chat(*chat).segments
        except kvgraft.InvalidInput:
            pass
tokenizer.chat_template = templates["deepseekv3"].replace("<｜User｜>", "User: ")
worker = Worker.from_transformers(tiny(vocab_size=len(tokenizer)), tokenizer)
worker.deposit(worker.chat(chats[1][0][:1]), "doc")
print(json.dumps([found, worker.ask("Why?", "doc", max_new_tokens=0).logits_sha256]))
"""


def test_segments_stay_and_a_context_that_ends_in_a_space_can_still_be_asked(release, published, registry):
    published.byte_level.save_pretrained("tokenizer")
    Path("given.json").write_text(json.dumps([published.templates, CHATS]))
    before, logits = released.run(release, RENDER)
    runner, same = Worker.from_transformers(tiny(), registry=registry)._runner, 0
    for name in published.templates:
        worker = Worker(runner, TransformersTokenizer(published.tokenizer(name)), registry)
        for number, chat in enumerate(CHATS):
            if old := before.get(f"{name} {number}"):
                prompt = worker.chat(*chat)
                if prompt.token_ids == [token for segment in old for token in segment]:
                    assert prompt.segments == old, (name, number)
                    same += 1
    assert same > 250
    tokenizer = published.tokenizer("deepseekv3")
    tokenizer.chat_template = tokenizer.chat_template.replace("<｜User｜>", "User: ")
    worker = Worker.from_transformers(tiny(vocab_size=len(tokenizer)), tokenizer, registry=registry)
    reply = worker.ask("Why?", "doc", max_new_tokens=0)
    assert reply.grafted and reply.logits_sha256 == logits
