"""Comparing a database with a schema."""

from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from sluice.services.gateway.db.migrate import REQUIRED, REVISION


def differences(connection, metadata):
    """What would turn the database into `metadata`."""
    options = {"include_name": lambda name, *_: name not in (REVISION.name, REQUIRED.name)}
    return compare_metadata(MigrationContext.configure(connection, opts=options), metadata)
