"""HTTP: validation, chat templates, tokenizing, stop strings and routing."""
