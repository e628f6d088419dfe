"""The targets of the CPU's kernels that any machine can run."""

import functools

TARGETS = ["cpu", "generic", "wide"]


@functools.cache
def target_named(name):
    """Return the CPU target of this name.

    `wide` has AVX-512's vectors and tiles, in whatever instructions this processor has.
    """
    from sluice.kernels.cpu_ops.jit.target import Target, host_target

    host = host_target()
    return {"cpu": host, "generic": Target(), "wide": Target(host.cpu, host.features, 16, 8)}[name]
