"""Loads whichever engine the options are for. Each takes seconds to import, so only that one is."""

from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.engine.interface import Engine
from kvbaton_core.engine.options import BuiltinOptions, VllmOptions


def load_engine(checkpoint: Checkpoint, options: BuiltinOptions | VllmOptions) -> Engine:
    if isinstance(options, VllmOptions):
        from kvbaton_core.engine.vllm import factory as vllm

        return vllm.load_engine(checkpoint, options)
    from kvbaton_core.engine.builtin import factory as builtin

    return builtin.load_engine(checkpoint, options)
