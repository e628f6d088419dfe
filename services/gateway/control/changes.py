"""What each operation needs before it commits, and what it makes of the control state."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec.structs import replace

from sluice.services.gateway.http.errors import ApiError
from sluice.shared.protocol.control import (
    MEMORY_TAGS,
    PUSH,
    TIERS,
    Adapter,
    Control,
    MemoryTag,
    Tier,
    Weights,
)

PauseMode = Literal["keep", "wait", "abort"]
MAX_ADAPTERS = 1024


@dataclass
class AdapterChange:
    """Gives a name to the adapter at `source`, or with none takes the name away."""

    name: str
    source: str | None = None
    replaces: bool = False
    preloads: bool = False  # it is one of --lora-modules

    def check(self, control: Control) -> None:
        name, is_loaded = self.name, self.name in control.adapters
        if self.preloads and control.preloaded.get(name) == self.source:
            raise ApiError("Another gateway has loaded it.", code="preloaded")
        if not (self.source or is_loaded):
            raise ApiError(
                f"There is no adapter {name!r}.", "lora_name", status=404, code="not_found"
            )
        if self.source and is_loaded and not self.replaces:
            problem = (
                f"The adapter {name!r} has already been loaded. Set load_inplace to replace it."
            )
            raise ApiError(problem, "lora_name", code="already_loaded")
        if self.source and not is_loaded and len(control.adapters) >= MAX_ADAPTERS:
            problem = f"{MAX_ADAPTERS} adapters are loaded, which is the most. Unload one."
            raise ApiError(problem, "lora_name", code="too_many_adapters")

    def apply_to(self, old: Control, digest: str | None) -> Control:
        adapters = {name: one for name, one in old.adapters.items() if name != self.name}
        if not (self.source and digest):
            return replace(old, adapters=adapters)
        preloaded = old.preloaded | ({self.name: self.source} if self.preloads else {})
        adapters[self.name] = Adapter(digest, self.source)
        return replace(old, adapters=adapters, preloaded=preloaded)


@dataclass
class Change:
    """One admin operation: what must happen before its commit, and how it alters Control."""

    kind: str
    arguments: dict[str, Any]  # for the log
    drain: bool = False
    stage: str | None = None
    version: str | None = None  # of the staged weights
    wake: Collection[MemoryTag] = ()
    # Any of these three shuts the gate, waits for zero in flight and raises the epoch.
    drop: Collection[Tier] = ()
    recompute: bool = False
    sleep: Collection[MemoryTag] = ()
    abort: bool = False
    values: dict[str, Any] = field(default_factory=dict)  # fields of Control, to be set
    adapter: AdapterChange | None = None  # which is then all that it does

    @property
    def shuts_gate(self) -> bool:
        return bool(self.drop or self.recompute or self.sleep)

    @property
    def adapter_source(self) -> str | None:
        return self.adapter.source if self.adapter else None

    @property
    def is_push(self) -> bool:
        return bool(self.stage and self.stage.startswith(PUSH))

    def asleep_after(self, old: Control) -> tuple[MemoryTag, ...]:
        asleep = {*old.asleep, *self.sleep} - {*self.wake}
        return tuple(part for part in MEMORY_TAGS if part in asleep)

    def apply_to(self, old: Control, digest: str | None) -> Control:
        if self.adapter:
            return self.adapter.apply_to(old, digest)
        revision, weights = old.revision + 1, old.weights
        if self.stage and digest:
            weights = Weights(digest, self.version or digest, self.stage)
        is_full_clear = self.recompute and set(self.drop) == set(TIERS)
        keeps_kv = self.stage and old.paused and old.keeps_kv
        return replace(
            old,
            epoch=old.epoch + self.shuts_gate,
            generation=old.generation + is_full_clear,
            cleared=old.cleared | dict.fromkeys(self.drop, revision),
            recomputed=revision if self.recompute and not keeps_kv else old.recomputed,
            updated=revision if self.stage else old.updated,
            aborted=revision if self.abort else old.aborted,
            drained=revision * self.drain if "paused" in self.values else old.drained,
            asleep=self.asleep_after(old),
            weights=weights,
            **self.values,
        )


def clear(tiers: Collection[Tier], recompute: bool, resume: bool | None = None) -> Change:
    """Drop cache tiers. With `resume` None, transfers stay paused or running as they are."""
    arguments = {"tiers": list(tiers), "recompute": recompute, "resume": resume}
    values = {} if resume is None else {"transfers_paused": not resume}
    return Change("clear", arguments, drop=tiers, recompute=recompute, values=values)


def resume_transfers() -> Change:
    return Change("resume_transfers", {}, values={"transfers_paused": False})


def pause(
    mode: PauseMode, drop: Collection[Tier] = (), recompute: bool = False, keep_kv: bool = False
) -> Change:
    """Stop generating. With `keep_kv`, running requests keep their KV across updates meanwhile."""
    return Change(
        "pause",
        {"mode": mode, "tiers": list(drop), "recompute": recompute, "keep_kv": keep_kv},
        drain=mode == "wait",
        abort=mode == "abort",
        drop=drop,
        recompute=recompute,
        values={"paused": True, "keeps_kv": keep_kv},
    )


def resume() -> Change:
    return Change("resume", {}, values={"paused": False, "keeps_kv": False})


def update_weights(
    source: str, version: str | None, abort: bool = False, then_pause: bool = False
) -> Change:
    return Change(
        "update_weights",
        {"model": source, "version": version, "abort": abort, "pause": then_pause},
        stage=source,
        version=version,
        drop=TIERS,
        recompute=True,
        abort=abort,
        values={"paused": True} if then_pause else {},
    )


def load_adapter(name: str, source: str, replaces: bool, preloads: bool = False) -> Change:
    """No cache is cleared, as an adapter's digest is in its blocks' keys."""
    adapter = AdapterChange(name, source, replaces, preloads)
    return Change("load_adapter", {"name": name, "source": source}, adapter=adapter)


def unload_adapter(name: str) -> Change:
    return Change("unload_adapter", {"name": name}, adapter=AdapterChange(name))


def sleep(level: int, mode: PauseMode, parts: Collection[MemoryTag]) -> Change:
    """Give device memory back. Requests that arrive during a drain are aborted at its end."""
    return Change(
        "sleep",
        {"level": level, "mode": mode, "tags": list(parts)},
        drain=mode == "wait",
        abort=mode != "keep" and bool(parts),
        sleep=parts,
        values={"sleep_level": level} if "weights" in parts else {},
    )


def wake(parts: Collection[MemoryTag], then_resume: bool = False) -> Change:
    values = {"paused": False, "keeps_kv": False} if then_resume else {}
    return Change("wake", {"tags": list(parts), "resume": then_resume}, wake=parts, values=values)
