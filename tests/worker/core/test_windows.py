"""A sliding window's rows are stored only before restore points, and a graft is exact at every length."""

import copy

import msgspec
import pytest

import kvgraft
from kvgraft.base import canonical
from kvgraft.formats import manifest
from kvgraft.transfer.download import Download
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_worker.core import restore_points
from tests.support.artifacts import key_of
from tests.support.models import STEP, as_bytes, assert_exact, count_tokens, forget, ids, reference, tiny

QUESTION = ids(7, seed=1)


def window_steps(artifact):
    part = next(index for index, part in enumerate(artifact.state.parts) if part.window)
    return [number for number, step in enumerate(artifact.state.steps) if step.parts[part]]


@pytest.fixture
def in_format_1(monkeypatch):
    """Deposits every row of each window, as manifest format 1 has them."""
    sparse = restore_points.to_store

    def dense(layout, steps):
        return sparse([msgspec.structs.replace(part, window=None) for part in layout], steps)

    def deposit(worker, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr(restore_points, "to_store", dense)
            return worker.deposit(*arguments)

    return deposit


@pytest.mark.long
def test_a_gemma_shaped_artifact_is_at_most_two_fifths_and_exact_at_every_length(
    make_worker, in_format_1, tmp_path
):
    # As in Gemma 4 31B: a window of four steps, and five windows that hold ten times what a full layer does.
    layers = dict(num_hidden_layers=6, layer_types=["sliding_attention"] * 5 + ["full_attention"])
    heads = dict(num_key_value_heads=4, num_global_key_value_heads=1, attention_k_eq_v=True)
    model = tiny("gemma4", sliding_window=8, num_kv_shared_layers=0, **layers, **heads)
    worker, document = make_worker(model, step=2), ids(256)
    sparse = worker.deposit([document])
    whole = in_format_1(make_worker(model, step=2, registry=kvgraft.connect(tmp_path / "old")), [document])
    assert (whole.state.format, sparse.state.format, len(sparse.state.steps)) == (1, 2, 128)
    assert whole.state.parts[0].size(1) == 10 * whole.state.parts[1].size(1)
    assert sparse.size <= 0.4 * whole.size and sparse.fingerprint == whole.fingerprint

    cache = None
    for length in range(1, 257):  # Stock goes on a step at a time, and a copy of it takes each ending.
        if length % 2 == 0:
            cache = reference(model, [document[length - 2 : length]], 2, cache)[1]
        ending = [document[length - length % 2 : length], [9]]
        forget(worker)
        result = worker.prefill([document[:length], [9]])
        assert as_bytes(result.logits) == as_bytes(reference(model, ending, 2, copy.deepcopy(cache))[0]), (
            length
        )
        assert result.grafted == (length // 2 * 2 if length >= 254 else length // 32 * 32)


@pytest.mark.parametrize("architecture", ["mistral", "gemma3", "gemma4"])
def test_only_the_rows_before_a_restore_point_are_stored_and_read(architecture, make_worker, monkeypatch):
    model = tiny(architecture)
    worker, document = make_worker(model), ids(20 * STEP + 5)
    artifact = worker.deposit([document])
    assert window_steps(artifact) == [14, 15, 18, 19, 20]
    read, honest = set(), Download._read
    monkeypatch.setattr(Download, "_read", lambda s, chunk: (read.add(chunk), honest(s, chunk))[1])
    prompt = [document[:290], QUESTION]
    assert_exact(worker.prefill(prompt), model, prompt, grafted=256)
    window = next(index for index, part in enumerate(artifact.state.parts) if part.window)
    assert [n for n, step in enumerate(artifact.state.steps) if read & {*step.parts[window]}] == [14, 15]
    assert worker.replay(artifact.digest).matches


@pytest.mark.parametrize(("architecture", "length"), [("llama", 300), ("lfm2", 300), ("gemma3", 3 * STEP)])
def test_an_artifact_that_leaves_no_rows_out_has_format_1(architecture, length, make_worker):
    assert make_worker(tiny(architecture)).deposit([ids(length)]).state.format == 1


def test_format_1_grafts_at_every_step_and_extends_and_replays(make_worker, in_format_1, registry, tmp_path):
    model, document = tiny("gemma3"), ids(200)
    worker = make_worker(model)
    old = in_format_1(worker, [document], "doc")
    registry.set_immutable("doc")
    assert old.state.format == 1 and worker.replay("doc").matches
    assert_exact(worker.prefill([document[:80], QUESTION]), model, [document[:80], QUESTION], grafted=80)
    anew = worker.deposit([document])
    assert (anew.state.format, registry.verify("doc")[0].digest) == (2, old.digest)
    registry.remove(anew.digest)

    lengths = count_tokens(model)
    extended = worker.deposit([document, QUESTION])
    assert (sum(lengths), extended.state.format) == (len(QUESTION), 2)
    elsewhere = make_worker(model, registry=kvgraft.connect(tmp_path / "other"))
    assert elsewhere.deposit([document, QUESTION]).digest == extended.digest
    assert not registry.audit(read_data=1).findings, "the two formats of one step are no divergence"
    # The longer match has no restore point here, so the older artifact serves.
    registry.remove(extended.digest)
    worker.deposit([[*document[:96], *ids(300, 5)]])
    prompt = [[*document[:96], *ids(40, 5)], QUESTION]
    assert_exact(worker.prefill(prompt), model, prompt, grafted=96)


def test_a_sparse_artifact_is_found_by_its_prefix(make_worker, registry):
    artifact = make_worker(tiny("gemma3")).deposit([ids(200)])
    keys = [step.key for step in artifact.state.steps]
    request = pb.LookupPrefixRequest(namespace="default", step_keys=keys, depositors=[key_of(registry).id])
    reply = registry.connection.catalog.service.call(request, pb.LookupPrefixResponse)
    assert (reply.matched_steps, list(reply.other_signers)) == (len(keys), [])


def test_a_manifest_has_one_right_format(make_worker):
    sparse, whole = (make_worker(tiny("gemma3")).deposit([ids(n)]).state for n in (200, 20))
    no_full_rows = msgspec.structs.replace(sparse.steps[0], parts=((), ()))
    for state, changes, words in (
        (sparse, {"format": 1}, "sizes"),
        (sparse, {"steps": (no_full_rows, *sparse.steps[1:])}, "sizes"),
        (whole, {"format": 2}, "leaves no rows out"),
        (sparse, {"format": 3}, "upgrade kvgraft"),
    ):
        with pytest.raises(kvgraft.InvalidInput, match=words):
            manifest.parse(canonical.encode(msgspec.structs.replace(state, **changes)))
