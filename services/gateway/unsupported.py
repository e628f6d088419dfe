"""Fields of OpenAI's, vLLM's and SGLang's APIs that would change a result, and that Sluice lacks.

Ignoring one would give a wrong answer without a sign, so it is refused unless it has a value that
changes nothing. Declaring a field in a body takes it off this list for that route.
"""

from collections.abc import Container
from typing import Any

from sluice.services.gateway.errors import ApiError

# Null is neutral for every field.
NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    # More than one choice
    "n": (1,),
    "best_of": (1,),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    # Changes to the logits
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "repetition_detection": (),
    "logit_bias": ({},),
    "min_p": (0,),
    "typical_p": (1,),
    "min_tokens": (0,),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "logits_processors": ([],),
    "custom_logit_processor": (),
    "thinking_token_budget": (),
    "vllm_xargs": ({},),
    # Constrained output and tools
    "response_format": ({"type": "text"},),
    "structured_outputs": ({},),
    "structural_tag": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "json_schema": (),
    "regex": (),
    "ebnf": (),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "web_search_options": (),
    # The prompt
    "suffix": ("",),
    "truncate_prompt_tokens": (),
    "prompt_embeds": (),
    "chat_template": (),
    "continue_final_message": (False,),
    "documents": ([],),
    "reasoning_effort": (),
    "verbosity": ("medium",),
    # The reply
    "echo": (False,),
    "prompt_logprobs": (),
    "logprob_token_ids": ([],),
    "return_tokens_as_token_ids": (False,),
    "return_hidden_states": (False,),
    "include_stop_str_in_output": (False,),
    "include_reasoning": (True,),
    "no_stop_trim": (False,),
    "stop_regex": ([],),
    "modalities": (["text"],),
    "audio": (),
    # Where and when it runs
    "priority": (0,),
    "lora_path": (),
    "kv_transfer_params": ({},),
    # Chat's own fields, sent to completions
    "max_completion_tokens": (),
    "top_logprobs": (0,),
}


def refuse_unsupported(fields: dict[str, Any], supported: Container[str]) -> None:
    for name, value in fields.items():
        if name in NEUTRAL_VALUES and name not in supported and value not in NEUTRAL_VALUES[name]:
            raise ApiError(
                f"{name} is not supported, and ignoring it would change the result. Leave it out.",
                name,
                code="unsupported_parameter",
            )
