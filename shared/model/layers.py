"""What a decoder layer is made of, in the same terms for every family.

    residual ─▶ norm ─▶ mixer ─▶ add ─▶ norm ─▶ MLP or experts ─▶ add

These are sizes and switches, with no tensors, so a gateway can read them. A family describes its
layers with them, and services/worker/models/ builds what they describe. Each part's `share` says
what one of several tensor-parallel ranks holds of it.
"""

from typing import Annotated, Literal, Self

import msgspec
from msgspec.structs import replace

from sluice.shared.errors import SluiceError

Size = Annotated[int, msgspec.Meta(gt=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
RopeType = Literal["default", "linear", "llama3", "yarn", "proportional"]


def divide(name: str, whole: int, ranks: int) -> int:
    """Return one rank's share of the size that config.json has under `name`."""
    if whole % ranks:
        raise SluiceError(
            f"--tensor-parallel-size {ranks} does not divide the model's {name}, {whole}."
        )
    return whole // ranks


class Rope(msgspec.Struct, frozen=True):
    """The rotary embedding's settings, named as in transformers' `rope_parameters`."""

    width: Size  # it rotates so many of a head's first columns
    rope_theta: Positive
    original_max_position_embeddings: Size
    rope_type: RopeType = "default"
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    attention_factor: Positive | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True
    proportion: Positive = 1.0  # of the frequencies, the highest, that are not zero

    @property
    def stretched(self) -> int:
        """The context that its scaling reaches, or 0 if the model's own must say."""
        stretches = self.rope_type in ("linear", "yarn")
        return int(self.original_max_position_embeddings * self.factor) if stretches else 0


class MixerConfig(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """The half of a layer that looks at other tokens. There is a subclass for each kind."""

    def share(self, ranks: int) -> Self:
        raise NotImplementedError


class AttentionConfig(MixerConfig, frozen=True, kw_only=True):
    """Grouped-query attention."""

    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rope: Rope
    interleaved: bool = False  # rotate neighbours (0, 1), (2, 3)..., not the two halves
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Literal["none", "each_head", "all_heads"] = "none"
    value_norm: bool = False  # over each head, with no weight
    sliding_window: int = 0  # a token sees so many, itself included. 0 for all
    scale: float | None = None  # of scores, if not head_dim ** -0.5
    query_growth: float = 0.0  # queries gain this times log(1 + position // original context)
    sinks: bool = False  # each head has a learned score that takes weight and gives no value
    gated: bool = False  # q_proj also gives each head a sigmoid gate on its result
    keys_as_values: bool = False  # there is no v_proj: values are the keys before norm and rope
    kv_from: int | None = None  # the earlier layer whose keys and values it reads, having none
    ranks: int = 1  # that hold the heads between them

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("its query heads make no equal groups over its KV heads")

    def share(self, ranks: int) -> Self:
        """Cut it by heads. KV heads that are fewer than the ranks are repeated."""
        kv = self.num_key_value_heads
        return replace(
            self,
            num_attention_heads=divide("num_attention_heads", self.num_attention_heads, ranks),
            num_key_value_heads=divide("num_key_value_heads", kv, ranks) if ranks % kv else 1,
            ranks=ranks,
        )


class IndexerConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The indexer of sparse attention, which picks the `index_topk` tokens to attend to."""

    index_n_heads: int
    index_head_dim: int
    index_topk: int
    interleaved: bool


class LatentConfig(MixerConfig, frozen=True, kw_only=True):
    """Multi-head latent attention (MLA).

    With no indexer and no window, it takes the indices of the last layer that had an indexer. If
    there was none, it attends to all.
    """

    num_attention_heads: int
    q_lora_rank: int  # 0 if queries come straight from the hidden state
    kv_lora_rank: int
    qk_nope_head_dim: int
    v_head_dim: int
    rope: Rope
    interleaved: bool
    bias: bool
    indexer: IndexerConfig | None = None
    sliding_window: int = 0

    def __post_init__(self) -> None:
        if self.indexer and not self.q_lora_rank:
            raise ValueError("an indexer needs a q_lora_rank")
        if self.indexer and self.indexer.index_head_dim < self.rope.width:
            raise ValueError("index_head_dim is less than qk_rope_head_dim")

    def share(self, ranks: int) -> Self:
        """Cut it by heads. The compressed KV and the indexer stay whole."""
        heads = divide("num_attention_heads", self.num_attention_heads, ranks)
        return replace(self, num_attention_heads=heads)


class Swiglu(msgspec.Struct, frozen=True):
    """A SwiGLU whose gate is steeper by `alpha`, and whose inputs are clamped at `limit`."""

    alpha: float
    limit: float


ActivationConfig = Literal["silu", "gelu_tanh"] | Swiglu


class MlpConfig(msgspec.Struct, frozen=True):
    """A gated MLP: down(activation(gate(x)) * up(x))."""

    intermediate_size: int
    bias: bool = False
    activation: ActivationConfig = "silu"

    def share(self, ranks: int, name: str = "intermediate_size") -> Self:
        return replace(self, intermediate_size=divide(name, self.intermediate_size, ranks))


class ExpertConfig(msgspec.Struct, frozen=True, kw_only=True):
    """A mixture of experts, and how its router chooses."""

    count: int
    chosen: int
    expert: MlpConfig
    shared: MlpConfig | None = None  # the experts that every token takes, as one
    shared_gate: bool = False  # a sigmoid of the input weighs their result
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    groups: int = 1
    chosen_groups: int = 1
    normalize: bool = True
    scale: float = 1.0
    corrected: bool = False  # the router is in fp32, and has a bias for choosing
    router_bias: bool = False  # on its logits

    def __post_init__(self) -> None:
        group, rest = divmod(self.count, self.groups)
        if self.groups > 1 and (rest or group < 2):
            raise ValueError(f"{self.count} experts make no {self.groups} equal groups (n_group)")
        if self.chosen_groups > self.groups:
            raise ValueError(f"topk_group {self.chosen_groups} is over n_group {self.groups}")
        if self.chosen > (offered := group * self.chosen_groups):
            raise ValueError(f"num_experts_per_tok is {self.chosen}, of {offered} to choose from")

    def share(self, ranks: int, width: int = 0) -> Self:
        """Give each rank a slice of every expert: an equal one, or one of this width."""
        equal = self.expert.share(ranks, "moe_intermediate_size")
        return replace(
            self,
            expert=replace(equal, intermediate_size=width) if width else equal,
            shared=self.shared and self.shared.share(ranks, "shared experts' size"),
        )


class LayerConfig(msgspec.Struct, frozen=True):
    """One decoder layer. With an MLP and experts, it runs them side by side, each between norms."""

    mixer: MixerConfig
    mlp: MlpConfig | None = None
    experts: ExpertConfig | None = None
    post_norms: bool = False  # each half's result has a norm too, before it is added
    scaled: bool = False  # a learned scalar multiplies the residual at the layer's end

    def share(self, ranks: int, expert_width: int = 0) -> Self:
        return replace(
            self,
            mixer=self.mixer.share(ranks),
            mlp=self.mlp and self.mlp.share(ranks),
            experts=self.experts and self.experts.share(ranks, expert_width),
        )
