"""Fields of OpenAI's, vLLM's and SGLang's APIs that would change a result, or ask for data.

Ignoring one would give a wrong answer without a sign. So a body that does not declare the field
refuses it, unless it has a value that changes nothing.
"""

from collections.abc import Container
from typing import Any

from sluice.services.gateway.http.body import ScreenedBody
from sluice.services.gateway.http.errors import ApiError


class Generating(ScreenedBody, kw_only=True):
    """The base of the bodies that refuse unsupported fields."""

    @classmethod
    def screen(cls, fields: dict[str, Any]) -> None:
        refuse_unsupported(fields, cls.__struct_encode_fields__)


# Null is neutral for every field.
NO_ROUTE_HAS: dict[str, tuple[Any, ...]] = {
    # Search
    "best_of": (1,),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "beam_width": (1,),
    # Changes to the logits
    "repetition_detection": (),
    "typical_p": (1,),
    "logits_processors": ([],),
    "custom_logit_processor": (),
    "vllm_xargs": ({},),
    "extra_args": ({},),
    "max_thinking_tokens": (),
    "watermark": ({}, {"enabled": False}),
    "watermarking": (False,),
    "trace_decode_token_ids": ([],),
    # Constrained output and tools
    "structural_tag": (),
    "guided_whitespace_pattern": (),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "web_search_options": (),
    "require_reasoning": (False,),
    "reasoning_ended": (True,),
    "moderation": (),
    # The prompt
    "suffix": ("",),
    "prompt_embeds": (),
    "input_embeds": (),
    "chat_template": (),
    "mm_processor_kwargs": ({},),
    "media_io_kwargs": ({},),
    "video_data": ([], ""),
    "audio_data": ([], ""),
    "features": (),
    "session_params": ({},),
    "thinking": (),
    "reasoning": ({},),
    "task": (),
    "positional_embed_overrides": (),
    "bidir_prefix_len": (-1,),
    "decision_layout": (),
    "multi_item_delimiter_indices": (),
    "token_indices_to_pool": (),
    # The reply
    "token_ids_logprob": ([],),
    "return_hidden_states": (False,),
    "return_token_offsets": (False,),
    "return_prompt_text": (False,),
    "return_assistant_tokens_mask": (False,),
    "stop_regex": ([],),
    "token_ids_logprob_rows": ([],),
    "prompt_logprob_token_ids": ([],),
    "prompt_logprob_start": (0,),
    "sampling_logprobs_mode": ("selected",),
    "return_indexer_topk": (False,),
    "return_entropy": (False,),
    "return_bytes": (False,),
    "return_meta_info": (False,),
    "return_prompt_token_ids": (False,),
    "return_prompt_features": (False,),
    "return_cached_tokens_details": (False,),
    "return_spec_tokens_details": (False,),
    "return_input_ids_in_sglext": (False,),
    "return_output_ids_in_sglext": (False,),
    "return_flat_raw_top_logprobs": (False,),
    "return_flat_raw_output_top_logprobs": (False,),
    "return_flat_raw_sampling_mask": (False,),
    "separate_reasoning": (True,),
    "stream_reasoning": (True,),
    # Where it runs
    "kv_transfer_params": ({},),
    "lora_id": (),
    "ec_transfer_params": ({},),
    "bootstrap_host": (),
    "bootstrap_room": (),
}
ANOTHER_ROUTE_HAS: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "max_tokens": (None,),
    "max_completion_tokens": (),
    "max_new_tokens": (None,),
    "min_tokens": (0,),
    "min_new_tokens": (0,),
    "seed": (),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "thinking_token_budget": (-1,),
    "logprob_token_ids": ([],),
    "verbosity": ("medium",),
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
    "lora_path": (),
    "extra_key": ("",),
    "sampling_params": ({},),
    "input_ids": (),
    "image_data": ([], ""),
    "content_parts": ([],),
    "output_mode": ("tokens",),
    "return_routed_experts": (False,),
    "routed_experts_start_len": (0,),
    "routed_experts_prompt_start": (0,),
    "return_sampling_mask": (False,),
    "custom_params": ({},),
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
