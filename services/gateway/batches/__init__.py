"""OpenAI's files and batches, kept in SQL so that any gateway can serve or resume them."""
