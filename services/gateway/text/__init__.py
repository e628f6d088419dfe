"""The model's text side: its tokenizer, chat template, output parsers and grammars."""
