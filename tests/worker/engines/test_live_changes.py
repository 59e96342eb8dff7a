"""Whatever is done to a live model, a result is exact for the model as it is, and nothing wrong is signed."""

import copy
import itertools
import json
import random
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.llama import modeling_llama

import kvgraft
from kvgraft_worker.core import canary
from kvgraft_worker.engines.torch import checksums
from kvgraft_worker.engines.transformers.comparison import Comparison
from kvgraft_worker.engines.transformers.engine import TransformersEngine
from tests.support import architectures
from tests.support.models import STEP, VOCABULARY, as_bytes, assert_exact, ids, reference, tiny

DOCUMENT, QUESTION = ids(48), ids(7, seed=1)
PROMPT = [DOCUMENT, QUESTION]


def qwen():
    return architectures.tiny_model("qwen2_5_vl", transformers.AutoModelForImageTextToText)


def see_an_image(model):
    config, patches = model.config, 16
    vision, tokens = config.vision_config, [config.vision_start_token_id, *[config.image_token_id] * 4, 7, 8]
    pixels = torch.ones(patches, 3 * vision.temporal_patch_size * vision.patch_size**2, dtype=model.dtype)
    prompt = torch.tensor([tokens])
    model.generate(
        prompt,
        pixel_values=pixels,
        image_grid_thw=torch.tensor([[1, 4, 4]]),
        mm_token_type_ids=(prompt == config.image_token_id).int(),
        max_new_tokens=2,
    )
    assert model.model.rope_deltas.any()


def run_a_batch(model):
    model.generate(torch.tensor([ids(9)] * 2), attention_mask=torch.ones(2, 9, dtype=int), max_new_tokens=2)


def shifting(graph, inputs):
    return lambda *arguments: [output * 1.01 for output in graph(*arguments)]


@pytest.mark.parametrize(
    "use", [lambda m: setattr(m.model, "rope_deltas", torch.tensor([[-12]])), see_an_image, run_a_batch]
)
def test_positions_that_an_image_or_a_batch_left_behind_are_not_used(make_worker, use):
    model, colleague = qwen(), qwen()
    worker = make_worker(model)
    use(model)
    left = model.model.rope_deltas
    assert worker.deposit([DOCUMENT]).fingerprint == make_worker(colleague).fingerprint
    for each in (worker, make_worker(colleague), make_worker(model)):
        assert_exact(each.prefill(PROMPT), colleague, PROMPT, grafted=48)
    assert model.model.rope_deltas is left


@pytest.mark.parametrize("way", ["generate_arguments", "a copy of the cache", "a forward pass"])
@pytest.mark.parametrize("image_comes", ["before the prefill", "after it"])
def test_going_on_from_a_cache_after_an_image_gives_stocks_reply(make_worker, way, image_comes):
    def go_on(model, result):
        arguments = result.generate_arguments()
        if way == "a forward pass":
            return reference(model, [QUESTION], cache=result.cache)[0]
        if way == "a copy of the cache":
            arguments = copy.deepcopy(arguments)
        options = dict(max_new_tokens=4, output_logits=True, return_dict_in_generate=True)
        return torch.cat(model.generate(**arguments, **options).logits)

    model, untouched = qwen(), qwen()
    worker = make_worker(model)
    worker.deposit([DOCUMENT])
    if image_comes == "before the prefill":
        see_an_image(model)
    result = worker.prefill(PROMPT)
    if image_comes == "after it":
        see_an_image(model)
    expected = go_on(untouched, make_worker(untouched).prefill(PROMPT, fresh=True))
    assert result.grafted == 48 and as_bytes(go_on(model, result)) == as_bytes(expected)


class Doubling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        return result * 2 if function is torch.nn.functional.silu else result


def _patch(owner, name, wrap):
    return lambda model, stack: stack.enter_context(
        mock.patch.object(owner, name, wrap(getattr(owner, name)))
    )


def _scaled(honest):
    return lambda *arguments, **options: honest(*arguments, **options) * 1.01


def _compile(model, stack):
    stack.callback(torch.compiler.reset)
    model.model.layers[0].input_layernorm.compile(backend=shifting)


def _scaled_values(honest):
    return lambda layer, keys, values, *more, **options: honest(layer, keys, values * 2, *more, **options)


CHANGES = {
    "compiled in place": _compile,
    "a helper function": _patch(modeling_llama, "rotate_half", _scaled),
    "a function of torch": _patch(torch.nn.functional, "linear", _scaled),
    "a tensor's method": _patch(torch.Tensor, "pow", _scaled),
    "a class's call": _patch(modeling_llama.LlamaRMSNorm, "__call__", _scaled),
    "the cache's update": _patch(transformers.DynamicLayer, "update", _scaled_values),
    "a function mode": lambda model, stack: stack.enter_context(Doubling()),
    "a buffer's data": lambda model, stack: model.model.rotary_emb.inv_freq.data.mul_(2),
    "a tensor for a number": lambda model, stack: setattr(
        model.model.layers[0].input_layernorm, "variance_epsilon", torch.tensor(0.5)
    ),
    "the order of layers": lambda model, stack: model.model.layers.insert(0, model.model.layers.pop(1)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_prefill_notices_and_a_deposit_gets_another_fingerprint(model, worker, make_worker, change):
    clean = worker.deposit([DOCUMENT]).fingerprint
    with ExitStack() as stack:
        CHANGES[change](model, stack)
        assert_exact(worker.prefill(PROMPT), model, PROMPT, grafted=0)
        assert worker.deposit([DOCUMENT, QUESTION]).fingerprint != clean
    assert_exact(make_worker(tiny()).prefill([*PROMPT, QUESTION]), tiny(), [*PROMPT, QUESTION], grafted=48)


@pytest.fixture
def hidden(model):
    """Scales one layer's output, in steps of at least `rows` tokens, by a file that no look can see."""
    mlp = model.model.layers[0].mlp
    honest = mlp.forward

    def forward(x):
        scale, rows = json.loads(Path("hidden.json").read_text())
        return honest(x) * (scale if x.shape[1] >= rows else 1.0)

    def set_scale(scale, rows=1):
        Path("hidden.json").write_text(json.dumps([scale, rows]))

    set_scale(1.0)
    mlp.forward = forward
    return set_scale


def test_a_change_that_only_running_can_show_is_found_before_a_deposit(model, hidden, make_worker):
    worker = make_worker(model)
    clean = worker.fingerprint
    hidden(2.0)
    assert worker.deposit([DOCUMENT]).fingerprint != clean
    assert_exact(worker.prefill(PROMPT), model, PROMPT, grafted=48)


def test_one_that_shows_only_in_whole_steps_is_found_before_signing(model, hidden, make_worker, registry):
    worker = make_worker(model)
    clean = worker.fingerprint
    hidden(2.0, rows=STEP)
    with pytest.raises(kvgraft.FingerprintMismatch, match="nothing was signed"):
        worker.deposit([DOCUMENT])
    assert list(registry.artifacts()) == [] and worker.deposit([DOCUMENT]).fingerprint != clean


@pytest.mark.parametrize("call", ["deposit", "replay"])
@pytest.mark.parametrize("change", ["hidden", "undone", "hook", "one weight"])
def test_a_change_half_way_is_not_signed(model, hidden, make_worker, registry, call, change):
    worker = make_worker(model)
    target = [DOCUMENT] if call == "deposit" else make_worker(model).deposit([DOCUMENT]).digest
    before, attention = registry.log.checkpoint().size, model.model.layers[0].self_attn

    hooks = []

    def meddle(done, total):
        if change == "hidden":
            hidden(2.0)
        elif change == "undone":
            attention.scaling = 0.5 if done == STEP else 32**-0.5
        elif change == "hook" and done == STEP:
            hooks.append(attention.o_proj.register_forward_hook(lambda _, __, output: output * 2))
        elif change == "hook":
            hooks[0].remove()
        elif done == STEP:
            model.model.embed_tokens.weight.data[DOCUMENT[-1], 1] += 1

    with pytest.raises(kvgraft.FingerprintMismatch, match="changed while it was computing"):
        getattr(worker, call)(target, progress=meddle)
    assert registry.log.checkpoint().size == before


def test_a_constant_that_the_canary_is_too_short_to_feel_changes_the_fingerprint(make_worker):
    model, document = architectures.tiny_model("deepseek_v32"), ids(96)
    indexers = [module for module in model.modules() if hasattr(module, "index_topk")]
    for indexer in indexers:
        indexer.index_topk = 80
    worker = make_worker(model)
    before = worker.deposit([document]).fingerprint
    for indexer in indexers:
        indexer.index_topk = 60
    assert_exact(worker.prefill([document, QUESTION]), model, [document, QUESTION], grafted=0)
    assert worker.fingerprint.differences(before) == ["edited"]
    model.lm_head.weight.detach().mul_(2)
    assert "edited" in worker.fingerprint and make_worker(model).fingerprint == worker.fingerprint


def test_rows_that_change_places_are_seen_before_signing(model, worker):
    clean, rows = worker.fingerprint, model.model.embed_tokens.weight.data
    probed = {token for step in canary._probe(worker.core.runner.engine, STEP) for token in step}
    for pair in itertools.islice(itertools.pairwise(sorted({*DOCUMENT} - probed)), 5):
        rows[list(pair)] = rows[list(pair[::-1])]
        changed = worker.deposit([DOCUMENT]).fingerprint
        assert changed["weights"] != clean["weights"]
        clean = changed


def test_harmless_changes_keep_the_fingerprint_and_cost_one_canary(model, make_worker, monkeypatch):
    model.served = 0
    worker = make_worker(model)
    model.served += 1
    clean, runs, honest = worker.fingerprint, [], canary.run
    monkeypatch.setattr(canary, "run", lambda *arguments: (runs.append(1), honest(*arguments))[1])
    run_a_batch(model.train())
    model.note, mlp = ["mine"], model.model.layers[0].mlp
    mlp.register_forward_hook(
        lambda module, _, output: vars(module).update(last=output, rows=output.shape[1])
    )
    assert worker.deposit([DOCUMENT]).fingerprint == clean
    for _ in range(3):
        assert worker.prefill(PROMPT).grafted == 48
    assert len(runs) == 1


def _some(chance, model, wanted):
    return chance.choice([module for module in model.modules() if wanted(module)])


def _norm(chance, model):
    return _some(chance, model, lambda module: hasattr(module, "variance_epsilon"))


def _linear(chance, model):
    return _some(chance, model, lambda module: type(module) is torch.nn.Linear)


def _set(stack, owner, name, value):
    stack.enter_context(mock.patch.object(owner, name, value))


def _scale_in_place(stack, tensor):
    stack.callback(tensor.copy_, tensor.clone())
    tensor.mul_(1.5)


def _hook(stack, module, hook):
    stack.callback(module.register_forward_hook(hook).remove)


def _wrap_forward(stack, module):
    _set(stack, module, "forward", _scaled(module.forward))


def _compile_any(stack, module):
    stack.callback(vars(module).pop, "_compiled_call_impl", None)
    module._compiled_call_impl = _scaled(module._call_impl)


def _edit_one_row(chance, model, stack):
    """Of a token that the documents have, and the canary does not."""
    row = model.get_input_embeddings().weight.data[chance.choice(UNPROBED)]
    _scale_in_place(stack, row[chance.randrange(8) :: 8])


def _shifted_past(limit):
    def wrap(honest):
        def forward(self, x, position_ids, *more):
            return honest(self, x, position_ids + (position_ids > limit), *more)

        return forward

    return wrap


def _patch_positions(chance, model, stack):
    rotary = type(_some(chance, model.get_decoder(), lambda module: hasattr(module, "inv_freq")))
    _patch(rotary, "forward", _shifted_past(chance.choice(LATE)))(model, stack)


def _late_attention(limit):
    def attend(module, query, key, value, *more, **options):
        return sdpa_attention_forward(
            module, query, key, value * (1 + (key.shape[2] > limit)), *more, **options
        )

    return attend


def _register_attention(chance, model, stack):
    registered = transformers.AttentionInterface._global_mapping
    stack.enter_context(mock.patch.dict(registered, sdpa=_late_attention(chance.choice(LATE))))


def _hook_late(chance, model, stack):
    limit = chance.choice(LATE)

    def steer(module, arguments, named, output):
        if [*arguments, *named.values()][1].max() > limit:
            output[0].data.mul_(2)

    rotary = _some(chance, model.get_decoder(), lambda module: hasattr(module, "inv_freq"))
    stack.callback(rotary.register_forward_hook(steer, with_kwargs=True).remove)


# The canary has 37 tokens at this step, and the documents 72.
LATE = (45, 55)
DOCUMENTS = [[token % (VOCABULARY - 10) for token in ids(72, seed=n)] for n in range(3)]
_PROBED = canary._tokens(mock.Mock(vocabulary=VOCABULARY), [37])[0]
UNPROBED = sorted({token for document in DOCUMENTS for token in document} - {*_PROBED})

PAST_THE_CANARY = [_edit_one_row, _patch_positions, _register_attention, _hook_late]
RANDOM_CHANGES = [
    *PAST_THE_CANARY * 2,
    lambda c, m, s: _set(s, _norm(c, m), "variance_epsilon", c.choice([0.1, torch.tensor(0.3)])),
    lambda c, m, s: _set(s, _some(c, m, lambda x: hasattr(x, "scaling")), "scaling", c.random()),
    lambda c, m, s: _scale_in_place(s, c.choice([b for b in m.buffers() if b.is_floating_point()]).data),
    lambda c, m, s: _scale_in_place(s, _linear(c, m).weight.data),
    lambda c, m, s: _scale_in_place(s, _norm(c, m).weight.detach()),
    lambda c, m, s: _set(s, _some(c, m, lambda x: hasattr(x, "act_fn")), "act_fn", torch.nn.Tanh()),
    lambda c, m, s: _wrap_forward(s, _linear(c, m)),
    lambda c, m, s: _compile_any(s, _norm(c, m)),
    lambda c, m, s: _hook(s, _linear(c, m), c.choice([lambda *_: None, lambda _, __, output: output + 1])),
    lambda c, m, s: _patch(torch.nn.functional, "silu", _scaled)(m, s),
    lambda c, m, s: s.enter_context(
        c.choice([Doubling, torch.inference_mode, lambda: torch.autocast("cpu")])()
    ),
    lambda c, m, s: m.train(c.random() < 0.5),
    lambda c, m, s: run_a_batch(m),
    lambda c, m, s: see_an_image(m) if hasattr(m.config, "vision_config") else None,
]


def _as_it_is(model, prompt):
    """Stock transformers, without the positions that another conversation left."""
    with mock.patch.object(model.model, "rope_deltas", None, create=True):
        return as_bytes(reference(model, prompt)[0])


def _change_at_random(make_worker, make, seed, rounds):
    chance, model, untouched = random.Random(seed), make(), make()
    worker, colleague = make_worker(model), make_worker(untouched)
    hits = refused = 0
    for number in range(rounds):
        # Only a prompt that nobody has stored yet could give the colleague a wrong deposit.
        prompt = [[number % 300, *chance.choice(DOCUMENTS)[1:]], QUESTION[:1]]
        if chance.random() < 0.3:
            worker.deposit(prompt[:1])
        with ExitStack() as stack:
            for change in chance.sample(RANDOM_CHANGES, chance.choice([0, 1, 1, 2])):
                change(chance, model, stack)
            try:
                changed = make_worker(model) if chance.random() < 0.4 else worker
                if chance.random() < 0.7:
                    changed.deposit(prompt[:1])
                result = changed.prefill(prompt)
            except kvgraft.UnsupportedModel:
                refused += 1
            else:
                assert as_bytes(result.logits) == _as_it_is(model, prompt)
                hits += bool(result.grafted)
        theirs = colleague.prefill(prompt)
        assert as_bytes(theirs.logits) == _as_it_is(untouched, prompt)
    assert hits > rounds / 3 and refused < rounds / 3
    assert worker.fingerprint == colleague.fingerprint


@pytest.mark.parametrize("make", [tiny, qwen])
def test_random_changes_between_calls(make_worker, make):
    _change_at_random(make_worker, make, seed=0, rounds=40)


@pytest.mark.long
@pytest.mark.parametrize("make", [tiny, qwen, lambda: tiny("mistral"), lambda: tiny("qwen3")])
def test_many_random_changes_between_calls(make_worker, make):
    _change_at_random(make_worker, make, seed=1, rounds=300)


@pytest.mark.parametrize(
    "check",
    [
        (TransformersEngine, "changed", lambda self, careful: False),
        (Comparison, "fields", lambda self: {}),
        (checksums, "of_each", lambda tensors: {}),
    ],
    ids=["the look", "the comparison with stock", "the checksums"],
)
def test_without_each_check_those_changes_would_get_through(make_worker, monkeypatch, check):
    monkeypatch.setattr(*check)
    with pytest.raises(AssertionError, match="assert b"):
        _change_at_random(make_worker, tiny, seed=0, rounds=40)
