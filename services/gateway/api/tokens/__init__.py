"""The routes that take or give token ids: /tokenize, and SGLang's and vLLM's generate."""
