"""Sampling fields that a request leaves unset come from the model's generation_config.json."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
import transformers

import kvgraft
from kvgraft_worker import Worker
from kvgraft_worker.core.decoding import Sampling
from tests.support.models import ids

PROMPT = ids(40)
NEUTRAL = {
    "temperature": 1,
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
}


@pytest.fixture
def served_with(model_folder, tmp_path_factory, registry, serving):
    """Serves a model from a folder whose generation_config.json has these settings."""

    def start(**settings):
        folder = shutil.copytree(model_folder, tmp_path_factory.mktemp("model"), dirs_exist_ok=True)
        (folder / "generation_config.json").write_text(json.dumps(settings))
        return serving(Worker.from_pretrained(str(folder), registry=registry))

    return start


def tokens(client, **fields):
    reply = client.completions.create(model="tiny", prompt=PROMPT, seed=1, logprobs=0, extra_body=fields)
    return reply.choices[0].logprobs.tokens


def test_a_request_gets_the_models_settings_unless_it_has_its_own(serving, worker, model, monkeypatch):
    plain = serving(worker)
    usual = tokens(plain, max_tokens=20)
    for settings, fields in [
        ({"top_k": 2}, None),
        ({"top_p": 0.2}, None),
        ({"temperature": 0.05}, None),
        ({"min_p": 0.9}, None),
        ({"repetition_penalty": 50.0}, None),
        ({"presence_penalty": 2.0}, None),
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0}),
    ]:
        config = transformers.GenerationConfig(**{"do_sample": True, "max_new_tokens": 20} | settings)
        monkeypatch.setattr(model, "generation_config", config)
        client = serving(worker)
        assert tokens(client) == tokens(plain, max_tokens=20, **fields or settings) != usual, settings
        assert tokens(client, **NEUTRAL) == usual, settings
    assert len(tokens(client, max_tokens=3)) == 3


def test_a_chat_gets_the_settings_of_the_models_folder(served_with):
    request = {"model": "tiny", "messages": [{"role": "user", "content": "Why?"}], "max_tokens": 20}
    create = served_with(do_sample=True, top_k=1).chat.completions.create
    greedy = create(**request, temperature=0).choices[0].message.content
    assert create(**request).choices[0].message.content == greedy


def test_a_bad_setting_is_named_when_the_server_starts(served_with):
    with pytest.raises(kvgraft.InvalidInput, match="generation_config.json.*top_p"):
        served_with(do_sample=True, top_p=7)


def test_the_repetition_penalty_gives_the_reply_of_transformers(client, model, worker):
    def stock(**options):
        made = model.generate(torch.tensor([PROMPT]), do_sample=False, max_new_tokens=16, **options)
        return worker.core.tokenizer.decode(made[0, len(PROMPT) :].tolist())

    penalty = {"repetition_penalty": 3.0}
    reply = client.completions.create(model="tiny", prompt=PROMPT, temperature=0, extra_body=penalty)
    assert reply.choices[0].text == stock(**penalty) != stock()


def test_the_tokens_that_can_be_chosen_are_those_of_transformers():
    class Logits:
        def floats(self):
            return np.linspace(0, -3, 12, dtype=np.float32)

    scores = torch.from_numpy(Logits().floats())[None]
    for warper in (
        transformers.TemperatureLogitsWarper(0.8),
        transformers.TopKLogitsWarper(9),
        transformers.TopPLogitsWarper(0.95),
        transformers.MinPLogitsWarper(0.3),
    ):
        scores = warper(None, scores)
    sampling = Sampling(1, temperature=0.8, top_k=9, top_p=0.95, seed=0, min_p=0.3)
    random = np.random.PCG64(0)
    counts = Counter(sampling.choose(Logits(), random, {}) for _ in range(2000))
    assert [counts[token] / 2000 for token in range(12)] == pytest.approx(
        scores.softmax(1)[0].tolist(), abs=0.04
    )
    assert set(counts) == set(scores[0].isfinite().nonzero().flatten().tolist())
