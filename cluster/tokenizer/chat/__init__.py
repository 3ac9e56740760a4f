"""Chat templates, the reasoning parser, the tool parsers, and the grammars for structured output."""
