"""Fields of OpenAI's, vLLM's and SGLang's APIs that would change a result.

Ignoring one would give a wrong answer without a sign. So a body that does not declare the field
refuses it, unless it has a value that changes nothing.
"""

from collections.abc import Container
from typing import Any

from msgspec import Struct

from sluice.services.gateway.errors import ApiError


class Generating(Struct, kw_only=True):
    """The base of the bodies that the list applies to."""


# Null is neutral for every field.
NO_ROUTE_HAS: dict[str, tuple[Any, ...]] = {
    # Search
    "best_of": (1,),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    # Changes to the logits
    "repetition_detection": (),
    "typical_p": (1,),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "logits_processors": ([],),
    "custom_logit_processor": (),
    "thinking_token_budget": (),
    "vllm_xargs": ({},),
    "extra_args": ({},),
    "custom_params": ({},),
    # Constrained output and tools
    "structural_tag": (),
    "guided_whitespace_pattern": (),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "web_search_options": (),
    # The prompt
    "suffix": ("",),
    "prompt_embeds": (),
    "input_embeds": (),
    "chat_template": (),
    "verbosity": ("medium",),
    "image_data": ([], ""),
    "video_data": ([], ""),
    "audio_data": ([], ""),
    "features": (),
    "content_parts": ([],),
    "session_params": ({},),
    # The reply
    "logprob_token_ids": ([],),
    "token_ids_logprob": ([],),
    "return_hidden_states": (False,),
    "return_routed_experts": (False,),
    "return_token_offsets": (False,),
    "return_prompt_text": (False,),
    "return_assistant_tokens_mask": (False,),
    "stop_regex": ([],),
    # Where it runs
    "lora_path": (),
    "kv_transfer_params": ({},),
}
ANOTHER_ROUTE_HAS: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "max_tokens": (None,),
    "max_completion_tokens": (),
    "max_new_tokens": (None,),
    "min_tokens": (0,),
    "min_new_tokens": (0,),
    "seed": (),
    "sampling_seed": (),
    "include_stop_str_in_output": (False,),
    "no_stop_trim": (False,),
    "response_format": ({"type": "text"},),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "json_schema": (),
    "regex": (),
    "ebnf": (),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "truncate_prompt_tokens": (),
    "continue_final_message": (False,),
    "documents": ([],),
    "reasoning_effort": (),
    "modalities": (["text"],),
    "audio": (),
    "echo": (False,),
    "top_logprobs": (0,),
    "priority": (0,),
    "cache_salt": ("",),
    "extra_key": ("",),
    "sampling_params": ({},),
}
NEUTRAL_VALUES = NO_ROUTE_HAS | ANOTHER_ROUTE_HAS


def refuse_unsupported(fields: dict[str, Any], supported: Container[str]) -> None:
    for name, value in fields.items():
        if name in NEUTRAL_VALUES and name not in supported and value not in NEUTRAL_VALUES[name]:
            where = " here" if name in ANOTHER_ROUTE_HAS else ""
            raise ApiError(
                f"{name} is not supported{where}, and ignoring it would change the result. "
                "Leave it out.",
                name,
                code="unsupported_parameter",
            )
