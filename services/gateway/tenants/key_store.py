"""The API keys in SQL. A key's secret is shown once, and only its digest is kept."""

import re
import secrets
import time
import unicodedata

import msgspec
import sqlalchemy as sql
from msgspec import Struct
from msgspec.structs import asdict, replace

from sluice.services.gateway.db.engine import durable_transaction, read_transaction
from sluice.services.gateway.db.schema import ACCESS, API_KEYS
from sluice.services.gateway.tenants.callers import BUILT_IN, digest_of
from sluice.shared.errors import SluiceError

SECRET_PREFIX = "sk-sluice-"
ID_PREFIX = "key_"
# No name can be taken for a flag, a spreadsheet's formula or a terminal's command.
NAME = re.compile(r"\w(?:[\w .@+/:-]{0,62}\w)?")
NEEDS_KEY = sql.select(ACCESS.c.needs_key)


class Key(Struct, frozen=True):
    """A row of `api_keys`."""

    id: str
    name: str
    digest: str
    requests_per_minute: int | None
    tokens_per_minute: int | None
    created_at: int
    revoked_at: int | None = None


class KeyStore:
    """Creates, lists, revokes and forgets API keys, in one transaction each."""

    def __init__(self, engine: sql.Engine) -> None:
        self._engine = engine

    def create(
        self,
        name: str,
        requests_per_minute: int | None = None,
        tokens_per_minute: int | None = None,
    ) -> tuple[Key, str]:
        """Store a new key, and return it with its secret."""
        if not _is_name(name):
            raise SluiceError(
                f"A key cannot be named {name!r}. Use up to 64 letters and digits, with spaces or "
                "any of _ . @ + / : - between them."
            )
        if name in BUILT_IN or name.startswith((ID_PREFIX, SECRET_PREFIX)):
            raise SluiceError(f"The name {name!r} is reserved. Choose another.")
        id, secret = ID_PREFIX + secrets.token_hex(8), SECRET_PREFIX + secrets.token_hex(32)
        digest = digest_of(secret.encode())
        key = Key(id, name, digest, requests_per_minute, tokens_per_minute, int(time.time()))
        try:
            with durable_transaction(self._engine) as connection:
                connection.execute(sql.insert(API_KEYS), asdict(key))
        except sql.exc.IntegrityError as error:
            raise SluiceError(f"There is a key named {name!r} already.") from error
        return key, secret

    def all(self) -> list[Key]:
        query = sql.select(API_KEYS).order_by(API_KEYS.c.created_at, API_KEYS.c.name)
        with read_transaction(self._engine) as connection:
            return [_key(row) for row in connection.execute(query)]

    def version(self) -> tuple[object, ...]:
        """A value that changes when the keys do, and is cheaper to read than they are."""
        count, total = sql.func.count, sql.func.sum
        query = sql.select(count(), count(API_KEYS.c.revoked_at), total(API_KEYS.c.created_at))
        with read_transaction(self._engine) as connection:
            return *connection.execute(query).one(), connection.scalar(NEEDS_KEY)

    def needs_key(self) -> bool:
        """Whether callers need a key: from the first that is made, until `open` is called."""
        query = sql.select(sql.exists().select_from(API_KEYS), NEEDS_KEY.scalar_subquery())
        with read_transaction(self._engine) as connection:
            return any(connection.execute(query).one())

    def revoke(self, which: str) -> Key:
        with durable_transaction(self._engine) as connection:
            key = _find(connection, which)
            key = replace(key, revoked_at=key.revoked_at or int(time.time()))
            change = sql.update(API_KEYS).where(API_KEYS.c.id == key.id)
            connection.execute(change.values(revoked_at=key.revoked_at))
            return key

    def forget(self, which: str) -> Key:
        with durable_transaction(self._engine) as connection:
            key = _find(connection, which)
            if key.revoked_at is None:
                raise SluiceError(f"The key {key.name!r} is in use. Revoke it first.")
            connection.execute(sql.delete(API_KEYS).where(API_KEYS.c.id == key.id))
            connection.execute(sql.update(ACCESS).values(needs_key=True))
            return key

    def open(self) -> None:
        """Let callers in with no key again."""
        with durable_transaction(self._engine) as connection:
            if name := connection.scalar(sql.select(API_KEYS.c.name).limit(1)):
                raise SluiceError(f"There is a key named {name!r}. Revoke and forget each first.")
            connection.execute(sql.update(ACCESS).values(needs_key=False))


def _is_name(name: str) -> bool:
    """True if a key may be named so. Combining marks, as in Hindi or Thai, count as letters."""
    rest = ("a" if unicodedata.category(c) in ("Mn", "Mc") else c for c in name[1:])
    return bool(NAME.fullmatch(name[:1] + "".join(rest)))


def _find(connection: sql.Connection, which: str) -> Key:
    """Find a key by its name, its id or its secret."""
    if is_secret := which.startswith(SECRET_PREFIX):
        match = API_KEYS.c.digest == digest_of(which.encode(errors="replace"))
    else:
        match = (API_KEYS.c.name == which) | (API_KEYS.c.id == which)
    if which.isprintable() and (
        row := connection.execute(sql.select(API_KEYS).where(match)).first()
    ):
        return _key(row)
    what = "with that secret" if is_secret else repr(which)
    raise SluiceError(f"There is no key {what}. `sluice keys list` shows them.")


def _key(row: sql.Row) -> Key:
    return msgspec.convert(row, Key, from_attributes=True)
