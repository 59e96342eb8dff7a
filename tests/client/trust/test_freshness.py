"""When the log must be read before a graft, as a table."""

import math
from dataclasses import replace

import pytest

from kvgraft.trust.freshness import Announcement, Freshness, Reason, blocks_grafts_until_read, reason_to_read

JUST_READ = Freshness(
    is_embedded=False,
    may_lack_notices=False,
    reading_age=1,
    attempt_age=1,
    max_age=None,
    is_watching=False,
    log_has_grown=False,
    announcement=Announcement.NONE,
)
NEW = Announcement.NEW
FAILED = Announcement.READING_FAILED


def read_ago(seconds):
    return dict(reading_age=seconds, attempt_age=seconds)


def watching(**more):
    return dict(is_watching=True, **more)


CASES = {
    "just read": ({}, None),
    "never read": (read_ago(math.inf), Reason.POLL),
    "embedded": (dict(is_embedded=True), Reason.EMBEDDED),
    "in doubt": (dict(may_lack_notices=True), Reason.MAY_LACK_NOTICES),
    "in doubt, and watching": (watching(may_lack_notices=True), Reason.MAY_LACK_NOTICES),
    "before the poll": (read_ago(29.9), None),
    "at the poll": (read_ago(30), Reason.POLL),
    "offline, between two polls": (dict(reading_age=3600), None),
    "within the policy's age": (dict(reading_age=9.9, max_age=10), None),
    "at the policy's age": (dict(reading_age=10, max_age=10), Reason.TOO_OLD),
    "the policy allows no age": (dict(reading_age=0, max_age=0), Reason.TOO_OLD),
    "past the policy's age, and watching": (watching(reading_age=11, max_age=10), Reason.TOO_OLD),
    "watching a log that stands still": (watching(**read_ago(86400)), None),
    "watching a log that grows": (watching(**read_ago(599), log_has_grown=True), None),
    "watching a log that grows, later": (watching(**read_ago(600), log_has_grown=True), Reason.POLL),
    "watching, with an age in the policy": (watching(**read_ago(30), max_age=3600), Reason.POLL),
    "announced": (watching(announcement=NEW), Reason.ANNOUNCED),
    "announced, and the watch has ended": (dict(announcement=NEW), Reason.ANNOUNCED),
    "announced, and the reading failed": (watching(announcement=FAILED), Reason.ANNOUNCED),
    "announced, and the registry is down": (dict(announcement=FAILED), None),
    "announced, and it is still down at the poll": (dict(announcement=FAILED, attempt_age=30), Reason.POLL),
}


@pytest.mark.parametrize(("changes", "reason"), CASES.values(), ids=CASES)
def test_the_log_is_read_for_the_first_rule_that_applies(changes, reason):
    assert reason_to_read(replace(JUST_READ, **changes)) is reason


@pytest.mark.parametrize(
    ("is_watching", "announcement", "expected"),
    [
        (True, NEW, True),
        (True, FAILED, True),
        (True, Announcement.NONE, False),
        (False, NEW, False),
        (False, FAILED, False),
    ],
)
def test_a_failed_reading_stops_grafts_only_if_a_live_watch_has_announced_a_notice(
    is_watching, announcement, expected
):
    freshness = replace(JUST_READ, is_watching=is_watching, announcement=announcement)
    assert blocks_grafts_until_read(freshness) is expected
