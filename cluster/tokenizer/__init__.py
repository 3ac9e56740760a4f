"""Text to tokens and back: the tokenizer, the detokenizer, chat templates, and reasoning and tool parsers."""
