"""Both ways into a registry pass through the same dispatcher."""

import pytest

import kvgraft
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.base.events import Events
from kvgraft_registry.handlers.remote import RemoteCaller
from kvgraft_registry.handlers.routes import HANDLERS


def test_every_call_of_the_wire_contract_has_a_handler():
    methods = pb.DESCRIPTOR.services_by_name["RegistryService"].methods_by_name
    assert set(HANDLERS) == set(methods) - {"Watch", "ListIssuers"}


def test_a_fault_in_a_handler_is_counted_and_only_a_local_caller_sees_its_cause(
    registry, monkeypatch, caplog
):
    def broken(call, request):
        raise KeyError("a secret")

    counted = []
    monkeypatch.setitem(HANDLERS, "WhoAmI", broken)
    monkeypatch.setattr(Events, "called", lambda _, method, status, seconds: counted.append((method, status)))
    with pytest.raises(kvgraft.KvgraftError, match="failed in WhoAmI.*a secret"):
        registry.tokens.current()
    remote = RemoteCaller(
        lambda: "host", registry.tokens.create("x", read="a").secret, "abc", lambda: True, lambda then: False
    )
    with pytest.raises(kvgraft.KvgraftError, match="its log has the cause, at abc$"):
        registry.connection.catalog.service._dispatcher.dispatch("WhoAmI", iter([pb.WhoAmIRequest()]), remote)
    assert counted.count(("WhoAmI", "INTERNAL")) == 2 and "a secret" in caplog.text
