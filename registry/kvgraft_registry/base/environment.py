"""The variables that a replica reads itself. Those of `kvgraft serve` come with its flags."""

import os


def master_keys() -> tuple[str, ...]:
    """Return the master keys of the embedded registry, which has no flags."""
    return tuple(filter(None, os.environ.get("KVGRAFT_MASTER_KEY", "").split(",")))


def aws_region() -> str | None:
    """Return the region as EKS and the other AWS tools name it. boto3 reads only AWS_DEFAULT_REGION."""
    return os.environ.get("AWS_REGION") or None
