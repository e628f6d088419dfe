"""Tells in SQL whether a stored row still has an owner. A forgotten key's rows are erased."""

import sqlalchemy as sql

from sluice.services.gateway.db.schema import API_KEYS
from sluice.services.gateway.tenants.callers import BUILT_IN


def has_owner(table: sql.Table) -> sql.ColumnElement[bool]:
    return table.c.owner.in_(BUILT_IN) | table.c.owner.in_(sql.select(API_KEYS.c.id))
