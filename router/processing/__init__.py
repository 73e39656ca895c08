"""Input and output processing: validation, chat templates, tokenizing, grammars, detokenizing and parsing."""
