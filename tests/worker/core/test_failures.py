"""Damage and distrust cost a computation, or an error by name, and never a wrong logit."""

import msgspec
import pytest

import kvgraft
from kvgraft.transfer.download import Download
from tests.support.artifacts import chunk_file, flip_bit, key_of, signed
from tests.support.models import assert_exact, count_tokens, ids, tiny

DOCUMENT, QUESTION = ids(160), ids(7, seed=1)
PROMPT = [DOCUMENT, QUESTION]


def _damage(registry, artifact, step, part=0, how=flip_bit):
    how(chunk_file(registry, artifact.state.steps[step].parts[part][0]))


@pytest.mark.parametrize(
    "how",
    [
        flip_bit,
        lambda p: flip_bit(p, 100),
        lambda p: p.unlink(),
        lambda p: p.write_bytes(p.read_bytes()[:-9]),
    ],
    ids=["exponents", "mantissa", "gone", "cut"],
)
def test_when_the_fifth_of_ten_chunks_fails_only_four_count(model, worker, registry, how):
    _damage(registry, worker.deposit([DOCUMENT], "doc:v1"), 4, how=how)
    with pytest.warns(kvgraft.KvgraftWarning, match="damaged"):
        result = worker.prefill(PROMPT)
    assert_exact(result, model, PROMPT, grafted=64)
    assert result.miss_reason.kind == "damaged"
    with pytest.raises(kvgraft.IntegrityError, match="deposit it again"):
        worker.prefill([QUESTION], context="doc:v1")


def test_damage_is_not_retried_and_a_deposit_repairs_it(model, worker, registry, monkeypatch):
    artifact = worker.deposit([DOCUMENT], "doc:v1")
    path = chunk_file(registry, artifact.state.steps[0].parts[0][0])
    flip_bit(path)
    reads, honest = [], Download._read_file
    monkeypatch.setattr(Download, "_read_file", lambda s, p, *a: (reads.append(p), honest(s, p, *a))[1])
    for _ in range(3):
        with pytest.warns(kvgraft.KvgraftWarning):
            assert_exact(worker.prefill(PROMPT), model, PROMPT, grafted=0)
    assert reads.count(path) == 1
    assert next(registry.artifacts()).damaged_chunks == 1
    assert worker.deposit([DOCUMENT]).digest == artifact.digest
    assert_exact(worker.prefill(PROMPT), model, PROMPT, grafted=160)
    assert next(registry.artifacts()).damaged_chunks == 0


@pytest.mark.parametrize("architecture", ["llama", "mistral", "lfm2"])
def test_a_deposit_repairs_damage_that_nobody_met(architecture, make_worker, registry):
    worker = make_worker(tiny(architecture))
    artifact = worker.deposit([DOCUMENT], "doc:v1")
    for chunk in artifact.chunks[::3]:
        flip_bit(chunk_file(registry, chunk))
    worker.deposit([DOCUMENT])
    assert registry.verify("doc:v1")[0].digest == artifact.digest


@pytest.mark.parametrize(("architecture", "grafted"), [("gemma3", 144), ("lfm2", 144), ("mistral", 144)])
def test_a_damaged_window_or_snapshot_falls_back_to_an_earlier_step(
    architecture, grafted, make_worker, registry
):
    model = tiny(architecture)
    worker = make_worker(model)
    _damage(registry, worker.deposit([DOCUMENT]), 9)
    with pytest.warns(kvgraft.KvgraftWarning):
        assert_exact(worker.prefill(PROMPT), model, PROMPT, grafted=grafted)


def test_a_registry_that_fails_half_way_costs_only_the_rest(model, worker, monkeypatch):
    late = {step.parts[0][0] for step in worker.deposit([DOCUMENT]).state.steps[6:]}
    honest = Download._read

    def failing(source, chunk):
        if chunk in late:
            raise kvgraft.Unreachable("gone")
        return honest(source, chunk)

    monkeypatch.setattr(Download, "_read", failing)
    with pytest.warns(kvgraft.KvgraftWarning, match="no registry"):
        assert_exact(worker.prefill(PROMPT), model, PROMPT, grafted=96)


def test_a_strangers_state_is_not_grafted_until_its_key_is_trusted(
    model, worker, make_worker, registry, tmp_path
):
    stranger = kvgraft.connect(registry.address, home=tmp_path / "stranger")
    digest = make_worker(model, registry=stranger).deposit([DOCUMENT], "doc:v1").digest
    with pytest.warns(kvgraft.KvgraftWarning, match="key trust"):
        result = worker.prefill(PROMPT)
    assert_exact(result, model, PROMPT, grafted=0)
    assert result.miss_reason.kind == "untrusted"
    for name in ("doc:v1", digest):
        with pytest.raises(kvgraft.TrustError):
            worker.prefill([QUESTION], context=name)
    registry.keys.trust(stranger.keys.own().pem)
    assert_exact(worker.prefill([QUESTION], context="doc:v1"), model, PROMPT, grafted=160)


def test_a_signed_artifact_with_another_layout_is_refused(worker, registry):

    state = worker.deposit([DOCUMENT]).state
    swapped = msgspec.structs.replace(state.parts[0], tensors=state.parts[0].tensors[::-1])
    forged = signed(msgspec.structs.replace(state, parts=(swapped,)), key_of(registry))
    with registry.connection.publisher.upload("default") as upload:
        upload.commit(forged)
    with pytest.raises(kvgraft.IntegrityError, match="layout"):
        worker.prefill([QUESTION], context=forged.digest)


def test_an_interrupted_deposit_leaves_nothing_visible(model, worker, registry):
    def interrupt(done, total):
        if done > 64:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        worker.deposit([DOCUMENT], "doc:v1", progress=interrupt)
    assert list(registry.artifacts()) == []
    assert worker.prefill(PROMPT).miss_reason.kind == "nothing stored"


def test_only_deposit_writes(worker, registry):
    worker.generate(PROMPT, max_new_tokens=20)
    assert list(registry.artifacts()) == []


@pytest.mark.parametrize(
    ("segments", "words"),
    [
        ("text", "list of segments"), ([], "empty"), ([[], ""], "empty"), ([1, 2], "flat list"),
        ([[1.5]], "flat list"), ([b"ab"], "flat list"), ([[320]], "vocabulary"), ([[-1]], "vocabulary"),
        (["\ud800"], "Unicode"), ([ids(1025)], "1,025 tokens"), (["a" * 10_000_000], "characters"),
        (["a b " * 20_000], "characters"), (["a b " * 200] * 9_000, "characters"),
    ],
    ids=lambda value: str(value)[:12] if isinstance(value, str) else "",
)  # fmt: skip
def test_a_bad_prompt_is_refused_before_the_model_runs(model, worker, segments, words):
    lengths = count_tokens(model, probes=True)
    for call in (worker.deposit, worker.prefill):
        with pytest.raises(kvgraft.InvalidInput, match=words):
            call(segments)
    assert lengths == []
