"""A pytest plug-in that has vLLM's CPU build work as it does on a GPU: the V2 model runner, scheduled asynchronously.

The runner's Triton kernels go through Triton's interpreter, which is slow but fine for the tiny model.
"""

import dataclasses
import os

import pytest

from kvbaton_core.engine.options import VllmOptions
from kvbaton_core.engine.vllm.factory import prepare_environment


def pytest_sessionstart():
    prepare_environment(VllmOptions({}))
    os.environ.update(TRITON_INTERPRET="1", VLLM_USE_V2_MODEL_RUNNER="1")
    from triton.backends import backends

    backends["cpu"] = next(iter(backends.values()))  # vLLM only checks that there is one

    _keep_comparisons_boolean()
    _spare_the_interpreter()

    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.sample.ops import topk_topp_sampler

    topk_topp_sampler.HAS_TRITON = False  # the one kernel that the interpreter cannot run; PyTorch stands in
    update_config = CpuPlatform.check_and_update_config

    def keep_async_scheduling(config):
        update_config(config)
        config.scheduler_config.async_scheduling = True

    CpuPlatform.check_and_update_config = staticmethod(keep_async_scheduling)


def _keep_comparisons_boolean():
    """The interpreter widens a broadcast scalar comparison to an integer, and then refuses it as the grammar's mask."""
    from triton.runtime.interpreter import InterpreterBuilder

    create_splat = InterpreterBuilder.create_splat

    def splat(self, shape, scalar):
        result = create_splat(self, shape, scalar)
        result.data = result.data.astype(bool) if scalar.data.dtype == bool else result.data
        return result

    InterpreterBuilder.create_splat = splat


def _spare_the_interpreter():
    """At each call it would patch the language anew, and work out overflow checks that only a debug build reads."""
    from triton.runtime import interpreter

    builder, patch_language = interpreter.interpreter_builder, interpreter._patch_lang
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    patched = set()

    def patch_for_good(kernel):
        if kernel not in patched:
            patched.add(kernel)
            patch_language(kernel)
        return interpreter._LangPatchScope()

    interpreter._patch_lang = patch_for_good


@pytest.fixture(autouse=True)
def in_force(only_engine):
    assert only_engine._core.vllm_config.use_v2_model_runner
    assert only_engine._core.batch_queue is not None
    assert only_engine._core.scheduler.defer_block_free
