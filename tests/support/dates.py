"""A chat template that states the date, and the clock that it reads."""

from datetime import datetime

from kvgraft_worker.chat import clock
from tests.support.models import TEMPLATE

DATED = "<|start|>Today is {{ date_string | default(strftime_now('%B %-d, %Y')) }}.<|end|>" + TEMPLATE


def stop_clock(monkeypatch, moment):
    class Stopped(datetime):
        @classmethod
        def now(cls, zone=None):
            return datetime.fromisoformat(moment).replace(tzinfo=zone)

    monkeypatch.setattr(clock, "datetime", Stopped)
