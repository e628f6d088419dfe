"""/server_info, a route that vLLM and SGLang both have, with different keys."""

import importlib.metadata
from collections.abc import Collection
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from sluice.services.gateway.admin.routes import AdminRoutes
from sluice.services.gateway.control.operations import Operator
from sluice.services.gateway.http.routes import HttpRoute, json_reply
from sluice.services.gateway.text.served_model import ServedModel
from sluice.shared.protocol.control import Control
from sluice.shared.protocol.status import ReplicaStatus
from sluice.shared.settings import Settings


class ServerInfoRoutes(AdminRoutes):
    """The handler of /server_info, under both of its names."""

    def __init__(self, operator: Operator, settings: Settings, model: ServedModel) -> None:
        super().__init__(operator, settings)
        self._model = model

    def routes(self) -> list[HttpRoute]:
        paths = "/server_info", "/get_server_info"
        return [HttpRoute("GET", path, self.server_info) for path in paths]

    async def server_info(self, request: Request) -> Response:
        """The few of SGLang's and vLLM's settings that trainers read."""
        control, replicas = await self.control(), self.operator.fleet.statuses.values()
        version, length = self.weight_version(control), self._model.max_model_len
        return json_reply(_describe(self.settings, control, replicas, version, length))


def _describe(
    settings: Settings,
    control: Control,
    replicas: Collection[ReplicaStatus],
    version: str | None,
    length: int,
) -> dict[str, Any]:
    """Return what trainers read: SGLang's keys at the top, and vLLM's under `vllm_config`.

    What only a worker can decide, such as the type, is null until one is up.
    """
    capacities = [status.capacity for status in replicas if status.capacity]
    ranks = max((capacity.ranks for capacity in capacities), default=settings.tensor_parallel_size)
    dtype = next((capacity.dtype for capacity in capacities), None)
    quantization = next((capacity.quantization for capacity in capacities), None)
    weights, count = control.weights, len(replicas)
    source = weights.source if weights and not weights.is_pushed else settings.model
    lora = {"max_loras": settings.max_loras, "max_lora_rank": settings.max_lora_rank}
    return {
        "model_path": source,
        "served_model_name": settings.model_name,
        "context_length": length,
        "dtype": dtype,
        "quantization": quantization,
        "tp_size": ranks,
        "pp_size": 1,
        "ep_size": 1,
        "dp_size": max(count, 1),
        # slime would take tp_size for the ranks that join its broadcast, but every replica's do.
        "num_gpus": sum(capacity.ranks for capacity in capacities) or ranks,
        "enable_memory_saver": settings.enable_memory_saver,
        "enable_return_routed_experts": settings.enable_return_routed_experts,
        "enable_lora": settings.enable_lora,
        "disaggregation_mode": "null",
        "weight_version": version,
        "version": importlib.metadata.version("sluice-llm"),
        "vllm_config": {
            "model_config": {
                "model": source,
                "served_model_name": settings.model_name,
                "max_model_len": length,
                "dtype": dtype and f"torch.{dtype}",
                "quantization": quantization,
                "logprobs_mode": settings.logprobs_mode,
                "return_sampling_mask": settings.return_sampling_mask,
                "enable_return_routed_experts": settings.enable_return_routed_experts,
            },
            "parallel_config": {
                "tensor_parallel_size": ranks,
                "pipeline_parallel_size": 1,
                "data_parallel_size": max(count, 1),
            },
            "lora_config": lora if settings.enable_lora else None,
            # Never null, which TRL would put down to a flag of vLLM's. If this server takes no
            # pushes, the first one is told why.
            "weight_transfer_config": {"backend": "nccl"},
        },
    }
