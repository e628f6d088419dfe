"""Structured output: from a schema, a regex or a tool list to a checked llguidance grammar."""
