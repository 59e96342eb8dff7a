"""The variables that a replica reads itself. Those of `kvgraft serve` come with its flags."""

import os


def aws_region() -> str | None:
    """EKS and the other AWS tools use this name, and boto3 reads only AWS_DEFAULT_REGION."""
    return os.environ.get("AWS_REGION") or None
