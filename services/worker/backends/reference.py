"""The reference back end: plain Paddle ops on the CPU, for --cpu-ops paddle."""

from sluice.services.worker.backends.base import Backend
from sluice.shared.errors import SluiceError


class ReferenceBackend(Backend):
    """Runs kernels/reference/ eagerly."""

    op_set = "paddle"
    is_deterministic = False

    def require_determinism(self) -> None:
        raise SluiceError(
            "--deterministic needs Sluice's own CPU kernels, as Paddle's matmul adds in an order "
            "that follows the batch. Leave out --cpu-ops paddle."
        )
