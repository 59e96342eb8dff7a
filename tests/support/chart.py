"""Rendering the Helm chart, and its example values."""

import subprocess

import yaml

from tests.support import servers
from tests.support.cluster import CHART

EXAMPLES = {path.name.removesuffix("-values.yaml"): path for path in sorted(CHART.glob("ci/*-values.yaml"))}
WITH_SERVERS = "servers.enabled=true,workers.model=m"


def helm(*arguments):
    return subprocess.run([servers.program("helm"), *map(str, arguments)], capture_output=True, text=True)


def render(*flags):
    """Return the chart's objects, by kind and name."""
    done = helm("template", "kvgraft", CHART, *flags)
    assert done.returncode == 0, done.stderr
    objects = filter(None, yaml.safe_load_all(done.stdout))
    return {(found["kind"], found["metadata"]["name"]): found for found in objects}
