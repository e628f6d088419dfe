"""The JSON bodies of /v1/embeddings and /classify."""
# ruff: noqa: RUF012 (msgspec copies an empty default; ruff cannot see that these are Structs)

from typing import Annotated, Any, Literal

from msgspec import Meta

from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.inputs.openai_bodies import Messages, Prompts, Tools
from sluice.services.gateway.inputs.options import Name
from sluice.services.gateway.inputs.unsupported import Generating

# Other servers' fields that would change a vector, with the values that do not.
FOREIGN_FIELDS: dict[str, tuple[Any, ...]] = {
    "instruction": ("",),
    "input_type": (),
    "output_dimension": (),
    "padding": ("do_not_pad",),
    "dimensions": (),  # of a classifier
}


class PoolingBody(Generating, kw_only=True):
    """The inputs of a pooling model: `input`, or else one conversation in `messages`."""

    model: str | None = None
    input: Prompts | None = None
    messages: Messages | None = None
    tools: Tools = []
    add_generation_prompt: bool = False
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    add_special_tokens: bool | None = None  # true for a text, and false for a chat
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] = "right"
    use_activation: bool | None = None  # None is the model's
    cache_salt: Name = ""
    priority: int = 0
    request_id: Name = ""

    def __post_init__(self) -> None:
        if (self.input is None) == (self.messages is None):
            raise ApiError("Give either input or messages.", "input")

    @classmethod
    def screen(cls, fields: dict[str, Any]) -> None:
        super().screen(fields)
        for name, neutral in FOREIGN_FIELDS.items():
            if name in fields and name not in cls.__struct_fields__ and fields[name] not in neutral:
                problem = f"{name} is not supported here, and ignoring it would change the result."
                raise ApiError(f"{problem} Leave it out.", name, code="unsupported_parameter")

    @property
    def switches(self) -> tuple[bool | None, ...]:
        """`use_activation`, and its older names."""
        return (self.use_activation,)


class EmbeddingBody(PoolingBody, kw_only=True):
    """What to embed, and the form of the vectors."""

    dimensions: Annotated[int, Meta(ge=1)] | None = None
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32", "float16", "bfloat16"] = "float32"  # these two are of base64
    endianness: Literal["native", "little", "big"] = "native"
    prompt_name: Name | None = None  # of the folder's prompts. None is its default, and "" none
    normalize: bool | None = None

    @property
    def switches(self) -> tuple[bool | None, ...]:
        return self.use_activation, self.normalize


class ClassifyBody(PoolingBody, kw_only=True):
    """What to score."""

    activation: bool | None = None
    softmax: bool | None = None

    @property
    def switches(self) -> tuple[bool | None, ...]:
        return self.use_activation, self.activation, self.softmax
