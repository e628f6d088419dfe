"""Alembic's migrations. A gateway applies them as it starts."""
