"""Sampling options that each carry some state from one token to the next, which a recovery must rebuild."""

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "pattern": "^[a-z]{12,24}$"}, "sea": {"enum": ["North", "Black"]}},
    "required": ["name", "sea"],
    "additionalProperties": False,
}
_SEEDED = {"seed": 3, "temperature": 0.9}
_LONG = {"max_tokens": 24, "ignore_eos": True}
KINDS = {
    "greedy": {"temperature": 0} | _LONG,
    "seeded": _SEEDED | _LONG | {"top_p": 0.9},
    "penalties": _SEEDED | _LONG | {"presence_penalty": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.2},
    "two choices": _SEEDED | _LONG | {"n": 2},
    "schema": _SEEDED | {"json_schema": SCHEMA, "n": 2, "max_tokens": 100},
    "stop string": _SEEDED | {"json_schema": SCHEMA, "stop": ['{"name!', "sea"], "max_tokens": 100},
    "min_tokens": _SEEDED | {"min_tokens": 12, "logit_bias": {257: 100}, "max_tokens": 24},
}
