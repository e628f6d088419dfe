"""Every setting, once. The CLI makes a flag of each field; `SLUICE_<FIELD>` sets it too."""

import ipaddress
import os
import re
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from pydantic import Field, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from sluice.shared.errors import SluiceError
from sluice.shared.lora import read_lora_modules
from sluice.shared.protocol.messages import LogprobsMode, Role
from sluice.shared.protocol.transfers import PATIENCE_SECONDS
from sluice.shared.setting_types import (
    FIT_POOL,
    JsonObject,
    OneOrSeveral,
    Tokens,
    TokensOrAuto,
    Words,
    one_or_several,
)
from sluice.shared.speculation import EXAMPLE, read_speculation

FAILOVER_SECONDS = 300
MAX_ROWS = 4096
MAX_WAITING = 4096
MAX_IMAGES = 999
HOST_PATTERN = re.compile(r"([\w*.-]+|\[[0-9a-fA-F:]+\])(:\d+)?")
ORIGIN_PATTERN = re.compile(r"\*|[a-z][a-z0-9+.-]*://([\w.-]+|\[[0-9a-f:]+\])(:\d+)?")


class Settings(BaseSettings):
    """The configuration that every service shares, from flags and SLUICE_ variables."""

    model_config = SettingsConfigDict(
        env_prefix="SLUICE_", env_ignore_empty=True, frozen=True, allow_inf_nan=False
    )

    model: str = Field(min_length=1, description="A Hugging Face model name, or a folder.")
    revision: str | None = Field(None, description="The model's branch, tag or commit on the hub.")
    served_model_name: OneOrSeveral = Field(
        None, description="The model's names in the API. Replies have the first. Default: MODEL."
    )
    hf_overrides: JsonObject = Field({}, description="Keys that replace config.json's, as JSON.")
    runner: Literal["auto", "generate", "pooling"] = Field(
        "auto", description="pooling serves embeddings or scores. auto reads the model's folder."
    )
    convert: Literal["auto", "none", "embed", "classify"] = Field(
        "auto", description="What a pooling model gives. auto and none go by its architecture."
    )
    pooler_config: JsonObject = Field(
        {},
        description="pooling_type, use_activation and dimensions, as JSON. They beat the folder.",
    )
    tokenizer: str | None = Field(
        None, description="A hub name or folder to take the tokenizer from. Default: MODEL."
    )
    chat_template: str | None = Field(
        None, description="A Jinja chat template, or a file that holds one. Default: the model's."
    )
    default_chat_template_kwargs: JsonObject = Field(
        {}, description="Variables for the chat template, as JSON. A request's own beat them."
    )
    generation_config: str = Field(
        "auto",
        min_length=1,
        description="The sampling defaults: auto (the model's), none, or a folder that has them.",
    )
    override_generation_config: JsonObject = Field(
        {}, description="Sampling defaults that beat generation_config.json's, as JSON."
    )
    seed: int | None = Field(
        None, description="Makes the seeds that unseeded requests get the same in every run."
    )
    return_tokens_as_token_ids: bool = Field(
        False, description="Spell tokens in logprobs as token_id:N, unless a request says not to."
    )
    enable_force_include_usage: bool = Field(
        False, description="Put usage into every stream, whatever its stream_options."
    )
    enable_request_id_headers: bool = Field(
        False, description="Give every response its request's X-Request-Id, or a new one."
    )
    logprobs_mode: LogprobsMode = Field(
        "raw_logprobs",
        description="The model's own; after temperature; or of the distribution drawn from.",
    )
    return_sampling_mask: bool = Field(
        False, description="Have /inference/v1/generate list the ids of each token's draw."
    )
    enable_return_routed_experts: bool = Field(
        False, description="Keep each token's experts with its KV, and return them in replies."
    )
    routed_experts_format: Literal["npy", "object"] = Field(
        "npy", description="Their form on /inference/v1/generate: vLLM's npy, or prime-rl's object."
    )
    enable_memory_saver: bool = Field(
        False, description="Say so in /server_info, as a colocated slime expects. It does no more."
    )
    tool_call_parser: str = Field(
        "auto", description="The model's format for tool calls. auto reads the chat template."
    )
    reasoning_parser: str = Field(
        "auto", description="The model's format for reasoning. auto reads the chat template."
    )
    allow_special_tokens_in_messages: bool = Field(
        False, description="Let control tokens typed in a user's or a tool's message act as tokens."
    )

    language_model_only: bool = Field(False, description="Load no vision tower, and refuse images.")
    limit_mm_per_prompt: JsonObject = Field(
        {}, description=f'The most images in a prompt, as JSON. Default: {{"image": {MAX_IMAGES}}}.'
    )
    mm_processor_kwargs: JsonObject = Field(
        {}, description="Keys that replace the image processor's, such as max_pixels, as JSON."
    )
    allowed_media_domains: Words = Field(
        (), description="The hosts from which an image's URL may be fetched. Default: none."
    )

    speech_model: str | None = Field(
        None, description="A hub name or folder of Piper voices. Needs the extra [speech]."
    )
    stages: str | None = Field(
        None, description="The stages after the language model: a JSON list, or a file of one."
    )

    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8000, ge=1, le=65535, description="The port to listen on.")
    root_path: str = Field("", description="The path under which a proxy offers the server.")
    ssl_certfile: str | None = Field(None, description="A PEM certificate chain. It turns TLS on.")
    ssl_keyfile: str | None = Field(
        None, description="The certificate's private key. Default: it is in --ssl-certfile."
    )
    ssl_ca_certs: str | None = Field(
        None, description="A PEM file of the authorities that sign clients' certificates."
    )
    ssl_cert_reqs: int = Field(
        0, ge=0, le=2, description="A client's certificate is 0: unused, 1: optional, 2: required."
    )
    ssl_ciphers: str | None = Field(None, description="OpenSSL's list of ciphers, for TLS 1.2.")
    allowed_origins: Words = Field(
        (), description="The origins whose pages may call the server, as a JSON list."
    )
    allowed_methods: Words = Field(("*",), description="The methods that those pages may use.")
    allowed_headers: Words = Field(("*",), description="The headers that those pages may send.")
    allow_credentials: bool = Field(False, description="Let those pages send cookies.")
    api_server_count: int = Field(1, ge=1, le=64, description="Gateway processes on the port.")
    request_timeout: float = Field(
        3600, gt=0, description="Seconds after which an unfinished request ends with an error."
    )
    drain_timeout: float = Field(
        30, ge=0, description="Seconds that running requests get to finish after SIGTERM."
    )

    api_key: OneOrSeveral = Field(
        None, description="The bearer token that inference needs, or several that all work."
    )
    admin_key: str | None = Field(
        None, description="The bearer token that admin routes need. It works for inference too."
    )
    admin_trusted_networks: str | None = Field(
        None, description="CIDR,...: peers that may use admin routes with no key."
    )
    allowed_hosts: str | None = Field(
        None, description="NAME,...: further Host names that a keyless loopback server answers to."
    )
    file_quota: float = Field(
        16, ge=0, le=2**30, description="GiB that each key may keep in /v1/files."
    )
    response_quota: float = Field(
        1, ge=0, le=2**30, description="GiB of each key's newest responses to store. 0 stores none."
    )
    response_retention_days: float = Field(
        30, gt=0, le=36500, description="Days for which a stored response is kept."
    )
    allowed_weight_sources: str | None = Field(
        None,
        description="Folders and hub names (ORG/*) that updates may load, and `push` for weights "
        "that a trainer sends. Default: any.",
    )
    trainer_vllm_version: str | None = Field(
        None,
        pattern=r"^[0-9]{1,4}\.[0-9]{1,4}(\..*)?$",
        description="The vLLM that a trainer pushes with, which decides how it packs tensors.",
    )
    weight_push_timeout: float = Field(
        300,
        gt=0,
        le=86400,
        description="Seconds for each call of a weight push, and between two of its calls.",
    )

    runtime: Literal["auto", "paddle", "torch"] = Field(
        "auto",
        description="auto takes Paddle on CUDA, else PyTorch on CUDA, else Paddle on the CPU.",
    )
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="auto prefers CUDA.")
    cpu_ops: Literal["kernels", "paddle"] = Field(
        "kernels", description="paddle runs the CPU on the plain reference ops, which are slower."
    )
    dtype: Literal["auto", "bfloat16", "float16", "half", "float32", "float"] = Field(
        "auto", description="auto is float32 on the CPU, and the checkpoint's 16-bit type on CUDA."
    )
    quantization: Literal["fp8"] | None = Field(
        None,
        description="fp8 quantises the weights as they load. A checkpoint in FP8 needs no flag.",
    )
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3"] = Field(
        "auto", description="auto is --dtype. fp8 holds twice the tokens of a 16-bit type."
    )
    speculative_config: str | None = Field(
        None, description=f"Speculative decoding, as JSON: {EXAMPLE}."
    )
    enable_lora: bool = Field(False, description="Serve LoRA adapters beside the base model.")
    lora_modules: OneOrSeveral = Field(
        None, description="NAME=PATH ...: the adapters to start with. Needs --enable-lora."
    )
    max_loras: int = Field(4, ge=1, le=256, description="Adapters that a batch has room for.")
    max_lora_rank: int = Field(16, ge=1, le=512, description="The largest rank of an adapter.")
    deterministic: bool = Field(
        False, description="Refuse a set-up in which a seeded request's bits could follow the load."
    )
    enforce_eager: bool = Field(
        False, description="Launch kernels one by one, with no CUDA graphs."
    )
    self_check: bool = Field(
        True, description="Test a runtime on a tiny model at its first start on this machine."
    )
    load_format: Literal["auto", "dummy"] = Field(
        "auto", description="dummy makes seeded random weights and reads no checkpoint."
    )

    max_model_len: TokensOrAuto = Field(
        None,
        description="The most tokens in a prompt and its output; auto is what the pool holds. "
        "Default: the model's.",
    )
    max_num_seqs: int = Field(
        256, ge=1, le=MAX_ROWS, description="The most requests that run at once."
    )
    max_num_batched_tokens: Tokens = Field(
        None, ge=1, le=131072, description="Tokens a step. Default: 8192 on CUDA, 512 on the CPU."
    )
    max_waiting: int = Field(
        MAX_WAITING,
        ge=0,
        description="The most requests that wait for a row; further ones get 429.",
    )
    block_size: int = Field(16, ge=1, le=1024, description="Tokens in a block of the KV cache.")
    gpu_memory_utilization: float = Field(
        0.9, gt=0, le=1, description="The share of the card's memory that the worker may fill."
    )
    num_device_blocks: int | None = Field(
        None, ge=1, description="Blocks in the KV pool. Default: sized from free memory."
    )
    enable_prefix_caching: bool = Field(True, description="Reuse the KV of prefixes seen before.")
    swap_space: float | None = Field(
        None,
        ge=0,
        le=2**20,
        description="GiB of host memory for KV; 0 is off. Default: twice the pool, if it fits.",
    )
    kv_store: str | None = Field(
        None, description="A folder or a redis:// URL that keeps KV across restarts and replicas."
    )
    kv_store_size: float = Field(16, gt=0, le=2**30, description="GiB that the store may hold.")
    kv_fetch: Literal["auto", "always"] = Field(
        "auto", description="auto brings a prefix back only if that is faster than recomputing it."
    )
    kv_transfer_timeout: float = Field(
        PATIENCE_SECONDS,
        gt=0,
        le=3600,
        description="Seconds that a request waits for a transfer, before it computes the prefix.",
    )

    redis_url: str | None = Field(
        None,
        description="The Redis that joins the services, or its Sentinels as redis+sentinel://. "
        "Default: `serve` starts a private one.",
    )
    database_url: str | None = Field(
        None, description="postgresql://... for control state. Default: SQLite in the data folder."
    )
    data_dir: Path | None = Field(
        None, description="Where Sluice keeps its files. Default: one folder for each port."
    )
    replica_id: str = Field(
        "0",
        pattern=r"^[\w.-]+$",
        description="Pairs a scheduler with its worker on a shared Redis.",
    )
    replica_role: Role = Field(
        "mixed", description="A prefill replica hands its requests to a decode or a mixed one."
    )
    replicas: int = Field(1, ge=1, le=256, description="Replicas that `serve` starts.")
    tensor_parallel_size: int = Field(
        1, ge=1, le=64, description="Cards that share each layer of a replica, with a process each."
    )
    prefill_replicas: int = Field(
        0, ge=0, le=256, description="Further replicas that only prefill; the others then decode."
    )
    kv_handoff: Literal["auto", "store"] = Field(
        "auto", description="auto copies KV directly on one machine, and else uses --kv-store."
    )
    failover_timeout: float = Field(
        FAILOVER_SECONDS, ge=0, description="Seconds that a request waits while no replica is up."
    )
    step_timeout: float | None = Field(
        None,
        gt=0,
        description="Seconds in one step that mean a hang. Default: 60 on CUDA, 300 on the CPU.",
    )

    otlp_traces_endpoint: str | None = Field(
        None, description="A collector that takes OTLP over HTTP, such as http://localhost:4318."
    )
    log_format: Literal["text", "json"] = Field("text", description="How log lines are written.")
    enable_log_requests: bool = Field(
        False, description="Log a line for each request, and not only for those that fail."
    )

    @field_validator("otlp_traces_endpoint")
    @classmethod
    def _check_endpoint(cls, url: str | None) -> str | None:
        if url and not ((parts := urlsplit(url)).scheme in ("http", "https") and parts.hostname):
            raise ValueError("traces go over HTTP, to a URL such as http://localhost:4318")
        return url

    @field_validator("admin_trusted_networks")
    @classmethod
    def _check_networks(cls, networks: str | None) -> str | None:
        for network in split_list(networks):
            ipaddress.ip_network(network, strict=False)
        return networks

    @field_validator("allowed_hosts")
    @classmethod
    def _check_hosts(cls, hosts: str | None) -> str | None:
        if not all(HOST_PATTERN.fullmatch(host) for host in split_list(hosts)):
            raise ValueError("give names such as llm.example.com or *.example.com, with no scheme")
        return hosts

    @field_validator("allowed_media_domains")
    @classmethod
    def _check_domains(cls, hosts: tuple[str, ...]) -> tuple[str, ...]:
        if not all(HOST_PATTERN.fullmatch(host) for host in hosts):
            raise ValueError("give names such as img.example.com or *.example.com, with no scheme")
        return hosts

    @field_validator("limit_mm_per_prompt")
    @classmethod
    def _check_media_limits(cls, limits: dict[str, Any]) -> dict[str, int]:
        """Keep each kind's count. vLLM also takes an object with one, and with sizes to profile."""
        counts = {
            kind: limit.get("count", MAX_IMAGES) if isinstance(limit, dict) else limit
            for kind, limit in limits.items()
        }
        are_counts = all(type(count) is int and count >= 0 for count in counts.values())
        if not are_counts or counts.keys() - {"image", "video", "audio"}:
            raise ValueError('give counts such as {"image": 4}')
        return counts

    @field_validator("max_model_len")
    @classmethod
    def _check_length(cls, tokens: int | None) -> int | None:
        if tokens is not None and tokens < 2 and tokens != FIT_POOL:
            raise ValueError("give 2 or more, such as 4096 or 32k, or auto")
        return tokens

    @field_validator("allowed_origins")
    @classmethod
    def _check_origins(cls, origins: tuple[str, ...]) -> tuple[str, ...]:
        """Spell each origin as a browser sends it."""
        origins = tuple(origin.lower().removesuffix("/") for origin in origins)
        if not all(ORIGIN_PATTERN.fullmatch(origin) for origin in origins):
            raise ValueError('give origins such as ["https://app.example.com"], or ["*"]')
        return tuple(re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", o) for o in origins)

    @field_validator("root_path")
    @classmethod
    def _check_root_path(cls, path: str) -> str:
        """Give the path one slash at its start and none at its end."""
        if not re.fullmatch(r"[\w.~@:+/-]*", path, re.ASCII) or "//" in path:
            raise ValueError("give a path such as /llm")
        return f"/{path.strip('/')}".removesuffix("/")

    @field_validator("allowed_weight_sources", "database_url", "data_dir", mode="before")
    @classmethod
    def _check_not_blank(cls, value: object) -> object:
        """Refuse a blank value, which as unset would lift a restriction or lose the keys."""
        if isinstance(value, str) and not split_list(value):
            raise ValueError("give it a value, or leave it out")
        return value

    def model_post_init(self, context: object) -> None:
        read_speculation(self.speculative_config)
        if (modules := read_lora_modules(self.lora_modules)) and not self.enable_lora:
            raise SluiceError("--lora-modules needs --enable-lora.")
        if taken := modules.keys() & self.model_names:
            raise SluiceError(f"--lora-modules has {min(taken)!r}, which names the base model.")
        if self.admin_key in self.api_keys:
            raise SluiceError("--api-key and --admin-key must differ: an API key is never admin.")
        if self.api_key and not self.api_keys:
            raise SluiceError("--api-key is an empty list. Give it a key, or leave it out.")
        keys = [("--api-key", key) for key in self.api_keys]
        for flag, key in (*keys, ("--admin-key", self.admin_key)):
            if key is not None and not (key and key == key.strip() and key.isprintable()):
                raise SluiceError(f"{flag} must be printable, with no space at either end.")
        tls = (self.ssl_keyfile, self.ssl_ca_certs, self.ssl_cert_reqs, self.ssl_ciphers)
        if not self.ssl_certfile and (any(tls) or self.ssl_certfile == ""):
            raise SluiceError("TLS needs a certificate. Give its file as --ssl-certfile.")
        if self.ssl_cert_reqs and not self.ssl_ca_certs:
            raise SluiceError("--ssl-cert-reqs needs --ssl-ca-certs, to check clients against.")
        if self.kv_store and (self.swap_space == 0 or not self.enable_prefix_caching):
            raise SluiceError("--kv-store needs prefix caching, and a --swap-space above 0.")
        if (self.prefill_replicas or self.replica_role == "prefill") and not self.has_transfers:
            raise SluiceError("A prefill replica needs prefix caching, and a --swap-space above 0.")
        if self.prefill_replicas and self.kv_handoff == "store" and not self.kv_store:
            raise SluiceError("--kv-handoff store needs a --kv-store.")

    @property
    def api_keys(self) -> tuple[str, ...]:
        return one_or_several(self.api_key)

    @property
    def most_images(self) -> int:
        return self.limit_mm_per_prompt.get("image", MAX_IMAGES)

    @property
    def has_transfers(self) -> bool:
        return self.swap_space != 0 and self.enable_prefix_caching

    @property
    def roles(self) -> dict[str, Role]:
        """The role of each replica that `serve` starts, by its id."""
        stem = "" if self.replica_id == "0" else f"{self.replica_id}."
        names = [self.replica_id, *(f"{stem}{n}" for n in range(1, self.replicas))]
        role: Role = "decode" if self.prefill_replicas else self.replica_role
        roles = dict.fromkeys(names, role)
        return roles | {f"{stem}prefill-{n}": "prefill" for n in range(self.prefill_replicas)}

    @property
    def model_name(self) -> str:
        return self.model_names[0]

    @property
    def model_names(self) -> tuple[str, ...]:
        names = dict.fromkeys(filter(None, one_or_several(self.served_model_name)))
        return tuple(names) or (self.model,)

    @property
    def data_folder(self) -> Path:
        home = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share")
        return (self.data_dir or home / "sluice" / str(self.port)).expanduser().absolute()

    @property
    def default_database(self) -> Path:
        """The SQLite file that is used without --database-url."""
        return self.data_folder / "sluice.db"

    @property
    def weights_folder(self) -> Path:
        """Where the replica's worker keeps its private copy of the committed weights."""
        return self.data_folder / "weights" / f"replica-{self.replica_id}"

    @property
    def adapters_folder(self) -> Path:
        """Where it keeps its private copies of the adapters."""
        return self.data_folder / "adapters" / f"replica-{self.replica_id}"


def split_list(text: str | None) -> list[str]:
    return [item.strip() for item in (text or "").split(",") if item.strip()]
