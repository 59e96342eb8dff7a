"""The document and model that the benchmarks share."""

import os
from contextlib import contextmanager
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def document() -> str:
    """The GPL-3 text, from where Debian keeps it or from the file that GPL3 names."""
    path = Path(os.environ.get("GPL3", "/usr/share/common-licenses/GPL-3"))
    if not path.is_file():
        raise SystemExit(f"there is no {path}: set GPL3 to a copy of the GPL-3 text")
    return path.read_text()


QUESTION = "\n\nQuestion: may I sell copies of this program? Answer:"


def load(dtype="float32", name=MODEL):
    """The model, and the token ids of the document and of a 14-token question."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    question = tokenizer(QUESTION).input_ids
    if len(question) != 14:
        raise SystemExit(f"the question has {len(question)} tokens, not 14")
    return model, tokenizer(document()).input_ids, question


def worker(model, registry, tokenizer=None, step=256):
    """One that checks `model` as if kvgraft had loaded it. A benchmark only runs it, for its baseline."""
    from kvgraft_worker import Worker
    from kvgraft_worker.engines.torch.tokenizer import TransformersTokenizer
    from kvgraft_worker.engines.transformers.engine import TransformersEngine

    engine = TransformersEngine(model, tokenizer, loaded_from=())
    return Worker.from_engine(
        engine, tokenizer and TransformersTokenizer(tokenizer), registry=registry, step=step
    )


@contextmanager
def shared_registry(folder, *flags, **minio_environment):
    """A replica with PostgreSQL and MinIO behind it."""
    from tests.support import servers

    with (
        servers.Postgres(folder / "postgres") as postgres,
        servers.Minio(folder / "minio", **minio_environment) as minio,
        servers.Replica(
            folder / "replica", "--no-auth", "--database", postgres.url(), *servers.on_s3(minio), *flags
        ) as replica,
    ):
        yield replica, minio
