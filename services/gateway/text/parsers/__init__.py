"""A chat reply's text, split into reasoning, content and tool calls as it arrives."""
