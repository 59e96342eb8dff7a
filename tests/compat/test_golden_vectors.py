"""Files keep their text and chats keep their segments, so that both keep their artifacts' digests.

The vectors were recorded from released code. A change that alters one must be worth every user's cache.
"""

import hashlib
import json
from pathlib import Path

import pytest

import kvgraft
from kvgraft.base import text
from kvgraft_worker import Worker
from tests.support.models import tiny
from tests.support.servers import ROOT
from tests.support.templates import ASKED, RESULT, SYSTEM, TOOLS, TURNS, calling

VECTORS = Path(__file__).with_name("vectors")

TEXTS = [
    "Hello",
    "“Café” rules\r\n1. Be naïve.\n",
    "日本語のテキストです。\n",
    "Привет, мир! Как дела?",
    "1,2,3\n4,5,6\n",
    "<?xml version='1.0' encoding='utf-16'?><a>é</a>",
    "# -*- coding: latin-1 -*-\né",
    "GIF89a is a format",
    "~{abc~} +AGE- x",
    "😀 and some words",
    "一丁一七一万" * 20,
    "x" * 250_000 + "é",
    (ROOT / "LICENSE").read_text(),
]
ENCODINGS = ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be", "cp1252", "shift_jis")

CHATS = [([ASKED], None), (TURNS, None), ([SYSTEM, ASKED, calling('{"shelf": 2}'), RESULT], TOOLS)]
PINNED_DATE = "2025-01-01"


def short_digest(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def text_digests(decode):
    """For each text, saved in each way, and read with each `--encoding` that accepts it."""
    found = {}
    for number, content in enumerate(TEXTS):
        for encoding in ENCODINGS:
            for mark in ("", "\ufeff"):
                saved = (mark + content).encode(encoding, "ignore")
                for flag in (None, "cp1252", encoding):
                    case = f"text {number} in {encoding}{' with a mark' if mark else ''}, read as {flag}"
                    try:
                        found[case] = short_digest(decode(saved, "a file", flag))
                    except kvgraft.InvalidInput:
                        continue
    return found


def chat_digests(published, registry):
    """For each template, and each chat that it accepts."""
    runner = Worker.from_transformers(tiny(), registry=registry).core.runner
    found = {}
    for name in published.templates:
        worker = Worker(runner, published.wrapped(name), registry)
        for number, chat in enumerate(CHATS):
            try:
                found[f"{name}, chat {number}"] = short_digest(worker.chat(*chat).segments)
            except (kvgraft.InvalidInput, kvgraft.KvgraftWarning):
                continue
    return found


def assert_golden(found, file):
    golden = json.loads((VECTORS / file).read_text())
    assert len(golden) > 250
    assert {case: found.get(case) for case in golden} == golden


def test_a_file_gives_the_same_text_in_every_encoding():
    assert_golden(text_digests(text.decode), "text.json")


@pytest.mark.slow
@pytest.mark.filterwarnings("error::kvgraft.KvgraftWarning")
def test_a_chat_has_the_same_segments_on_every_real_template(published, registry, monkeypatch):
    monkeypatch.setenv("KVGRAFT_CHAT_DATE", PINNED_DATE)
    assert_golden(chat_digests(published, registry), "chats.json")


@pytest.mark.slow
def test_a_context_that_ends_in_a_space_is_asked_with_the_same_tokens(published, registry):
    tokenizer = published.tokenizer("deepseekv3")
    tokenizer.chat_template = tokenizer.chat_template.replace("<｜User｜>", "User: ")
    worker = Worker.from_transformers(tiny(vocab_size=len(tokenizer)), tokenizer, registry=registry)
    context = worker.chat([SYSTEM])
    worker.deposit(context, "doc")
    question = json.loads((VECTORS / "question.json").read_text())
    assert context.segments == question["context"]
    reply = worker.ask("Why?", "doc", max_new_tokens=0)
    fresh = worker.prefill([*question["context"], *question["question"]], fresh=True)
    assert (reply.grafted, reply.logits_sha256) == (context.token_count, fresh.logits_sha256)
