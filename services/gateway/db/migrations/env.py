"""Alembic runs this file, within the transaction that engine.py has opened."""

from alembic import context

context.configure(context.config.attributes["connection"], version_table="sluice_revision")
context.run_migrations()
