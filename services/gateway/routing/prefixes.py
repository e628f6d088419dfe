"""The routed experts of a cached prefix, which cross Redis once for all requests that hit it."""

from sluice.shared.protocol.messages import Output


class SharedPrefix(bytes):
    """A prefix's routed experts, with what its requests' replies have made of them so far."""

    users: int
    encoded: dict[tuple[str, int], bytes]


def attach_prefixes(output: Output) -> None:
    """Replace each index into an Output's prefixes with that prefix."""
    prefixes = list(map(SharedPrefix, output.prefixes))
    for prefix in prefixes:
        prefix.users, prefix.encoded = 0, {}
    for delta in output.deltas:
        for extras in delta.extras or ():
            if isinstance(extras.prefix, int):
                extras.prefix = prefix = prefixes[extras.prefix]
                prefix.users += 1
