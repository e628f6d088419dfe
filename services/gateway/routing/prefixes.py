"""The routed experts of a cached prefix, which cross Redis once a step for all that hit it."""

import hashlib
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from sluice.shared.protocol.messages import Output


@dataclass
class PrefixEncodings:
    """What the replies of a prefix's requests have made of its routed experts so far."""

    users: int = 0
    parts: dict[tuple[str, int], bytes] = field(default_factory=dict)  # by type and first item


class SharedPrefix(bytes):
    """A prefix's routed experts."""

    encodings: PrefixEncodings


class SharedPrefixes:
    """Has equal prefixes share their encodings, as a group's requests begin in several steps."""

    def __init__(self) -> None:
        self._by_digest = WeakValueDictionary[bytes, PrefixEncodings]()

    def attach(self, output: Output) -> None:
        """Replace each index into an Output's prefixes with that prefix."""
        prefixes = list(map(SharedPrefix, output.prefixes))
        for prefix in prefixes:
            digest = hashlib.sha256(prefix).digest()
            prefix.encodings = self._by_digest.setdefault(digest, PrefixEncodings())
        for delta in output.deltas:
            for extras in delta.extras or ():
                if isinstance(extras.prefix, int):
                    extras.prefix = prefix = prefixes[extras.prefix]
                    prefix.encodings.users += 1
