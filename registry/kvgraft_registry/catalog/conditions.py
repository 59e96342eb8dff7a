"""The conditions that the queries of several files share."""

import sqlalchemy as sa

from kvgraft.formats import log_format
from kvgraft_registry.catalog.schema import (
    State,
    artifact_chunks,
    immutable_tags,
    log_entries,
    objects,
    tags,
    turn_packs,
)

# A literal: a planner cannot match a parameter to the partial index.
IS_LIVE = objects.c.state == sa.literal_column(f"'{State.LIVE}'")
"""An object is its chunk's good copy."""

REFERS = (artifact_chunks.c.namespace == objects.c.namespace) & (artifact_chunks.c.digest == objects.c.digest)
"""Joins an object to the artifacts that list its chunk."""

IS_PACK_OF = (turn_packs.c.namespace == objects.c.namespace) & (turn_packs.c.digest == objects.c.digest)
"""Joins an object to the turn that has it as a pack."""

IS_NEEDED = sa.exists().where(REFERS) | sa.exists().where(IS_PACK_OF)
"""Some artifact or turn lists an object's chunk."""

FREEZES = sa.and_(
    immutable_tags.c.namespace == tags.c.namespace,
    immutable_tags.c.name == tags.c.name,
    immutable_tags.c.tag == tags.c.tag,
)
"""Joins a tag to the row that makes it immutable."""

IS_IMMUTABLE = sa.exists().where(FREEZES)
"""A tag may be neither moved nor removed."""

IS_NO_TURN = log_entries.c.event != log_format.TURNS
"""An entry of the log is not for a batch of turns."""
