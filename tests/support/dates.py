"""A chat template that states the date, and the clock that it reads."""

from datetime import datetime, timedelta
from itertools import count

from kvgraft_worker.chat import clock
from tests.support.models import TEMPLATE

DATED = "<|start|>Today is {{ date_string | default(strftime_now('%B %-d, %Y')) }}.<|end|>" + TEMPLATE


def stop_clock(monkeypatch, moment):
    class Stopped(datetime):
        @classmethod
        def now(cls, zone=None):
            return datetime.fromisoformat(moment).replace(tzinfo=zone)

    monkeypatch.setattr(clock, "datetime", Stopped)


def run_clock(monkeypatch, start):
    """From `start` on, each reading is 61 seconds after the last."""
    readings = count()

    class Running(datetime):
        @classmethod
        def now(cls, zone=None):
            return datetime.fromisoformat(start).replace(tzinfo=zone) + timedelta(seconds=61 * next(readings))

    monkeypatch.setattr(clock, "datetime", Running)
