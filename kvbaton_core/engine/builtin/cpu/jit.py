"""How Python functions become machine code, and where that code is kept between runs."""

import functools
import hashlib
import logging
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

import numba
from numba.core import cgutils, types
from numba.core.caching import FunctionCache, UserProvidedCacheLocator
from numba.core.registry import cpu_target
from numba.extending import intrinsic, overload

logger = logging.getLogger(__name__)

P = ParamSpec("P")
R = TypeVar("R")
Features = frozenset[str]
"""LLVM's names for what a processor has."""

# Kernels allocate nothing, so they need no reference counts. There is no `fastmath`: it would let LLVM reorder sums
# differently in each variant of a loop, and a token's result would then depend on its batch.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_compiling = threading.Lock()
_COMPILE_STDIN = f"import pickle, sys, {__name__} as jit; jit._compile_once(*pickle.load(sys.stdin.buffer), True)"
_CHILD_SECONDS = 120


def target_features() -> Features:
    """Returns what the code is compiled for. The cache's folder is named after the same list."""
    *_, features = cpu_target.target_context.codegen().magic_tuple()
    return frozenset(name[1:] for name in features.split(",") if name.startswith("+"))


def kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Marks a function that only compiled code calls."""
    return cast(Callable[P, R], numba.njit(function, no_cpython_wrapper=True, **_OPTIONS))


def optional(present: Callable[..., None], absent: Callable[..., None] | None = None) -> Callable[..., None]:
    """Returns a kernel that calls `present`, or, if its first argument is None, calls `absent` with the others.

    The choice is made while compiling, so the one that is not chosen costs no time.
    """

    def either(*arguments: Any) -> None:
        raise TypeError("only compiled code can call a kernel")

    def choose(first: Any, *_: Any) -> Callable[..., None]:
        if first != types.none:
            return cast(Callable[..., None], cast(Any, present).py_func)
        return (lambda _, *others: absent(*others)) if absent else (lambda *_: None)

    overload(either, jit_options=_OPTIONS, strict=False)(choose)
    return either


class Call:
    """One use of a primitive: where to write its LLVM instructions, and the numba types of its arguments."""

    def __init__(self, context: Any, builder: Any, argument_types: Any) -> None:
        self.context = context
        self.builder = builder
        self.argument_types = argument_types

    def llvm(self, name: str, result_type: Any, *arguments: Any) -> Any:
        """Calls one of LLVM's own functions, or one from the C library."""
        signature = cgutils.ir.FunctionType(result_type, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), arguments)


def primitive(result_type: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turns `emit(call, *arguments)`, which writes LLVM instructions, into `emit(*arguments)` for kernels to call."""

    def decorate(emit: Callable[..., Any]) -> Callable[..., Any]:
        def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            result = emit(Call(context, builder, signature.args[0]), *cgutils.unpack_tuple(builder, packed[0]))
            return context.get_dummy_value() if result is None else result

        def declare(_context: Any, *arguments: Any) -> Any:
            return result_type(types.StarArgTuple.from_types([types.unliteral(each) for each in arguments])), generate

        declare.__name__ = emit.__name__
        return cast(Callable[..., Any], intrinsic(declare))

    return decorate


def compile_entry(function: Callable[P, R], example: tuple[object, ...]) -> Callable[P, R]:
    """Compiles a function for Python to call, with arguments of the example's types. It runs without the GIL."""
    with _compiling:
        return cast(Callable[P, R], _compile_once(function, numba.typeof(example).types))


def compile_address(function: Callable[..., None], example: tuple[object, ...]) -> int:
    """Compiles a function for `call_address`, with arguments of the example's types, and returns its address.

    The compiler holds the GIL for seconds, which would stall running streams. So another process fills the cache, and
    this one compiles only if that fails.
    """
    with _compiling:
        return _address_once(function, numba.typeof(example).types)


@primitive(types.void)
def call_address(call: Call, address: Any, *arguments: Any) -> None:
    """Calls a function from `compile_address`. Nothing checks that the arguments have the types of its example."""
    signature = cgutils.ir.FunctionType(cgutils.voidptr_t, [argument.type for argument in arguments])
    call.builder.call(call.builder.inttoptr(address, signature.as_pointer()), arguments)


@functools.cache
def _address_once(function: Any, signature: Any) -> int:
    with suppress(Exception):  # `_compile_once` deals with a cache that cannot be used
        dispatcher = _wrap(function, _cache_folder(), by_address=True)
        if not dispatcher._cache.load_overload(signature, dispatcher.targetctx):
            request, environment = pickle.dumps((function, signature)), {"PYTHONPATH": os.pathsep.join(sys.path)}
            command = [sys.executable, "-P", "-c", _COMPILE_STDIN]
            subprocess.run(command, input=request, env=os.environ | environment, timeout=_CHILD_SECONDS, check=False)
    (compiled,) = _compile_once(function, signature, by_address=True).overloads.values()
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_cfunc_wrapper_name))


@functools.cache
def _compile_once(function: Any, signature: Any, by_address: bool = False) -> Any:
    folder = None
    try:
        folder = _cache_folder()
        return _compile(function, signature, folder, by_address)
    except Exception as error:  # a damaged file can raise anything while it is unpickled
        logger.info("compiling the CPU kernels without a cache: %s", error)
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
        return _compile(function, signature, None, by_address)


def _compile(function: Any, signature: Any, folder: Path | None, by_address: bool) -> Any:
    dispatcher = _wrap(function, folder, by_address)
    dispatcher.compile(signature)
    dispatcher.disable_compile()
    return dispatcher


def _wrap(function: Any, folder: Path | None, by_address: bool) -> Any:
    # numba reads these settings as it wraps a function. It writes by renaming, so workers may compile side by side.
    config = numba.config
    usual = config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES
    config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES = str(folder or ""), f"{__name__}.{_FolderAlone.__name__}"
    try:
        wrappers = {"no_cfunc_wrapper": not by_address, "no_cpython_wrapper": by_address}
        dispatcher = numba.njit(function, nogil=True, **_OPTIONS | wrappers)
        if folder:
            dispatcher._cache = _QuickCache(function)
    finally:
        config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES = usual
    return dispatcher


class _QuickCache(FunctionCache):  # type: ignore[misc]
    """Loads machine code without first setting up the compiler and its runtime, which takes ten times as long."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        return self._load_overload(sig, target_context)


class _FolderAlone(UserProvidedCacheLocator):  # type: ignore[misc]
    """Keys numba's cache by folder alone, not by the source's path and time: Ray unpacks it anew for each start."""

    @classmethod
    def get_suitable_cache_subpath(cls, py_file: str) -> str:
        return ""

    def get_source_stamp(self) -> int:
        return 0


def _cache_folder() -> Path:
    """Returns a folder named by a hash of every source file here, since numba watches only the outermost function's."""
    digest = hashlib.sha256(repr((numba.__version__, cpu_target.target_context.codegen().magic_tuple())).encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = root / "kvbaton" / "kernels" / digest.hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()  # given a read-only folder, numba would quietly pick another
    return folder
