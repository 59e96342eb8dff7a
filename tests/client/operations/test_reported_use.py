"""A graft that needed no lookup still keeps its artifact from `gc --unused-for`, whatever outage follows."""

import threading
import time
from dataclasses import dataclass, field
from datetime import timedelta

import pytest

import kvgraft
from kvgraft.connection import usage
from kvgraft.connection.misses import MissReason
from kvgraft.v1 import registry_pb2 as pb
from tests.support.artifacts import put, removed_by, sql
from tests.support.servers import wait_until


@dataclass
class Link:
    """The way to the registry, as reports of lookups find it."""

    is_down: bool = False
    arrived: list = field(default_factory=list)


@pytest.fixture
def link(registry, monkeypatch):
    link = Link()
    service = registry.connection.catalog.service
    send = service.call

    def call(request, *more, **options):
        if not isinstance(request, pb.ReportLookupsRequest):
            return send(request, *more, **options)
        if link.is_down:
            raise kvgraft.Unreachable("the registry is down")
        reply = send(request, *more, **options)
        link.arrived.append(request)
        return reply

    monkeypatch.setattr(service, "call", call)
    return link


def long_unused(registry, count):
    digests = [put(registry, range(10 * number, 10 * number + 4)).digest for number in range(count)]
    sql(registry, "UPDATE artifacts SET used_at = 0")
    return digests


def collect(registry):
    return removed_by(registry.collect(unused_for=timedelta(days=1)))


def open_breaker(registry, is_back=lambda: False):
    registry.connection.resolver.registry_breaker.trip(MissReason("no registry", "it is down"), is_back)


def test_a_use_whose_report_fails_is_reported_later(registry, link):
    used, unused = long_unused(registry, 2)
    reporter = registry.connection.usage
    reporter.record_use("default", used)
    link.is_down = True
    reporter.send()
    link.is_down = False
    reporter.send()
    assert collect(registry) == [unused]
    reporter.send()
    assert len(link.arrived) == 1


def test_what_waits_behind_an_open_breaker_is_sent_by_itself_afterwards(registry, link, monkeypatch):
    monkeypatch.setattr(usage, "_REPORT_SECONDS", 0.01)
    used, unused = long_unused(registry, 2)
    is_back = threading.Event()
    open_breaker(registry, is_back.is_set)
    reporter = registry.connection.usage
    for _ in range(2):
        reporter.unsent_lookup("default", "hit", tokens=4, size=64)
        reporter.record_use("default", used)
        reporter.send()
    assert not link.arrived

    is_back.set()
    wait_until(lambda: link.arrived)
    [report] = link.arrived
    assert (dict(report.results), report.tokens, report.bytes) == ({"hit": 2}, 8, 128)
    assert collect(registry) == [unused]


def test_counts_that_may_have_arrived_are_not_sent_twice(registry, link):
    [used] = long_unused(registry, 1)
    reporter = registry.connection.usage
    reporter.unsent_lookup("default", "hit", tokens=4)
    reporter.record_use("default", used)
    link.is_down = True
    reporter.send()
    link.is_down = False
    reporter.send()
    assert [(dict(report.results), list(report.artifacts)) for report in link.arrived] == [({}, [used])]


def test_a_long_outage_keeps_the_latest_uses(registry, link, monkeypatch):
    monkeypatch.setattr(usage, "_MOST_UNSENT_ARTIFACTS", 2)
    first, second, third = long_unused(registry, 3)
    reporter = registry.connection.usage
    link.is_down = True
    for digest in (first, second, first, third):
        reporter.record_use("default", digest)
        reporter.send()
    link.is_down = False
    reporter.send()
    assert collect(registry) == [second]


def test_closing_tries_once_more_though_the_breaker_is_open(registry):
    used, unused = long_unused(registry, 2)
    with kvgraft.connect() as closing:
        open_breaker(closing)
        closing.connection.usage.record_use("default", used)
    assert collect(registry) == [unused]


def test_closing_does_not_wait_for_a_registry_that_hangs(registry, monkeypatch):
    monkeypatch.setattr(usage, "_LAST_TRY_SECONDS", 0.05)
    [used] = long_unused(registry, 1)
    was_called = threading.Event()
    may_answer = threading.Event()

    def hang(*arguments):
        was_called.set()
        may_answer.wait(30)

    monkeypatch.setattr(registry.connection.catalog.usage, "report_lookups", hang)
    open_breaker(registry)
    registry.connection.usage.record_use("default", used)
    began = time.monotonic()
    registry.close()
    waited = time.monotonic() - began
    may_answer.set()
    assert was_called.wait(5) and waited < 10
