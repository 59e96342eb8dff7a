"""The record of each call agrees with the proto."""

import pytest

from kvgraft.rpc.calls import CALLS, Queue, Right, spec_of
from kvgraft.v1 import registry_pb2 as pb

METHODS = pb.DESCRIPTOR.services_by_name["RegistryService"].methods_by_name


def test_every_call_of_the_proto_has_a_record_that_its_request_finds():
    assert set(CALLS) == set(METHODS)
    for name, method in METHODS.items():
        request = getattr(pb, method.input_type.name)()
        assert spec_of(request).name == name


def test_a_request_has_the_fields_that_its_record_relies_on():
    for name, spec in CALLS.items():
        fields = METHODS[name].input_type.fields_by_name
        assert spec.right is None or "namespace" in fields, name
        assert not spec.gets_random_id or "id" in fields, name


def test_a_reader_cannot_make_a_call_that_changes_or_removes_something():
    for name, spec in CALLS.items():
        if spec.changes_artifacts or spec.frees_room or spec.withdraws_trust:
            assert not spec.only_reads and spec.right is not Right.LEARN, name


@pytest.mark.parametrize(
    ("asked", "queue"),
    [
        (pb.LocateChunksRequest(), Queue.READS),
        (pb.LocateChunksRequest(check=True), Queue.LISTINGS),
        (pb.ReadLogRequest(notices_only=True), Queue.READS),
        (pb.ReadLogRequest(), Queue.LISTINGS),
    ],
)
def test_the_long_reads_of_an_audit_queue_apart_from_those_of_a_graft(asked, queue):
    assert spec_of(asked).queue_for(asked) is queue
