"""bfloat16 arithmetic: every form of the dot products gives the same bits, and the pass keeps its promises."""

import ctypes
import platform
import shutil

import llvmlite.binding as llvm
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from llvmlite import ir

from kvbaton_core.engine.builtin.cpu import jit
from kvbaton_core.engine.builtin.cpu.dot_tile import emit_dot_tile
from kvbaton_core.engine.builtin.cpu.kernel_model import KernelModel
from kvbaton_core.engine.builtin.cpu.layout import Rounded
from kvbaton_core.engine.builtin.cpu.packing import MATRIX, Packer, quantize
from kvbaton_core.engine.builtin.cpu.rounding import round_row
from kvbaton_core.engine.builtin.cpu.support import DOT_GROUP, GROUP, LANES
from kvbaton_core.engine.builtin.cpu.tile import STREAMS, TILE_ROWS
from kvbaton_core.engine.builtin.model import Span
from kvbaton_core.tensor_files import widen
from tests.engine.test_kernels import MODELS, PROMPTS, run
from tests.engine.test_precision import build
from tests.support.engines import make_engine
from tests.support.models import save_tiny_model

HOST = jit.target_features()
X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
FORMS = {
    "avx512": (X86, {"avx512f", "avx512bf16", "avx512vnni"}, ["vdpbf16ps", "vpdpbusd"]),
    "avx-vnni": (X86, {"avx2", "fma", "avxvnni"}, ["vpdpbusd"]),
    "avx2": (X86, {"avx2", "fma"}, ["vpmaddubsw"]),
    "arm64": (ARM, {"bf16", "dotprod"}, ["bfdot", "sdot"]),
}
OUTPUTS, DEPTH = STREAMS * LANES, 5 * GROUP
SHAPES = MODELS | {"long-heads": {"head_dim": 80, "family": "Mistral", "sliding_window": 30, "vocab_size": 339}}
both_encodings = pytest.mark.parametrize("int8", [False, True], ids=["bfloat16", "int8"])


def tile_module(features):
    """A module with one function, whose argument points to the fields of a `Tile`."""
    word, module = ir.IntType(64), ir.Module()
    strided, prefetch = ir.ArrayType(word, 2), ir.LiteralStructType([ir.ArrayType(word, STREAMS), word, word])
    tile = ir.LiteralStructType([*[word] * 4, *[strided] * 3, word, ir.IntType(1), prefetch])
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [tile.as_pointer()]), "tile")
    builder = ir.IRBuilder(function.append_basic_block())
    emit_dot_tile(jit.Call(None, builder, None), builder.load(function.args[0]), frozenset(features))
    builder.ret_void()
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    return parsed


def machine(triple, features):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple).create_target_machine(features=",".join(f"+{f}" for f in features), opt=1)


def round_rows(operands, x, matrices):
    for row in range(len(x)):
        round_row(operands, x, row, matrices[0])


def rounded(matrix, depth):
    """The weights in 8 bits, each group by itself. Groups start again with each slab of `depth` inputs."""
    groups = [group.numpy() for slab in matrix.split(depth, 1) for group in slab.split(DOT_GROUP, 1)]
    parts = [quantize(group, group.shape[1]) for group in groups]
    return torch.from_numpy(np.hstack([numbers[:, 0] * widen(scales) for numbers, scales in parts]))


def operands(int8):
    """Random weights and rows, as they are and as a tile reads them. Some have the extreme values throughout."""
    generator = torch.Generator().manual_seed(0)
    matrix, x = torch.randn(OUTPUTS, DEPTH, generator=generator), torch.randn(TILE_ROWS, DEPTH, generator=generator)
    matrix[0], matrix[1], x[1], x[2], x[3, :DOT_GROUP], x[4, 7] = 3, -3, 5, -5, 0, 1e3
    packed, rows = Packer(int8, dots=True).pack(matrix.numpy()), np.zeros(x.shape, np.int16)
    arguments = Rounded(rows, rows, rows), x.numpy(), np.array([packed.describe()], MATRIX)
    jit.compile_entry(round_rows, arguments)(*arguments)
    return matrix, x, packed, rows


def products(features):
    """For each encoding, what tiles of every height give in the form for these features."""
    engine = llvm.create_mcjit_compiler(tile_module(features), machine(llvm.get_process_triple(), HOST))
    engine.finalize_object()
    multiply, results = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("tile")), []
    for int8 in (False, True):
        *_, packed, rows = operands(int8)
        start, _, _, panel_bytes, encoding, *_ = packed.describe()
        out = np.zeros((TILE_ROWS, TILE_ROWS, OUTPUTS), np.float32)
        for height, target in enumerate(out, 1):
            places = target.ctypes.data, target.strides[0], rows.ctypes.data, rows.strides[0]
            tile = np.array([height, STREAMS, 1, DEPTH, *places, start, panel_bytes, encoding, *[0] * 7])
            multiply(tile.ctypes.data)
        results.append(out)
    return np.stack(results)


@pytest.fixture(scope="module")
def portable():
    return products(set())


@both_encodings
def test_the_portable_form_multiplies_the_rounded_operands(portable, int8):
    matrix, x, *_ = operands(int8)
    if int8:
        groups = x.split(DOT_GROUP, 1)
        scales = [(group.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30) for group in groups]
        x = torch.cat([(group / scale).round() * scale for group, scale in zip(groups, scales, strict=True)], 1)
        matrix = rounded(matrix, DEPTH)
    else:
        matrix, x = matrix.bfloat16(), x.bfloat16()
    tallest = portable[int(int8), -1]
    error = (torch.from_numpy(tallest) - x.double() @ matrix.double().T).abs()
    assert (error <= 1e-6 * (x.double().abs() @ matrix.double().abs().T)).all()
    for height, out in enumerate(portable[int(int8)], 1):
        assert np.array_equal(out[:height], tallest[:height])
        assert not out[height:].any()


def test_the_tiles_for_32_registers_give_the_same_bits(portable):
    assert np.array_equal(products({"avx512f"}), portable)


@pytest.mark.parametrize("form", FORMS)
def test_a_form_compiles_to_its_instructions_and_agrees_with_the_portable_one_where_it_can_run(portable, form):
    triple, features, instructions = FORMS[form]
    assembly = machine(triple, features).emit_assembly(tile_module(features))
    assert all(name in assembly for name in instructions)
    if features <= HOST:
        pairs, quads = products(features)
        np.testing.assert_allclose(pairs, portable[0], rtol=0, atol=0 if platform.machine() == "x86_64" else 0.01)
        assert np.array_equal(quads, portable[1])


@both_encodings
def test_rows_are_read_back_as_they_were_rounded(int8):
    matrix = torch.randn(2 * LANES + 3, 33 * GROUP, generator=torch.Generator().manual_seed(0))
    rows = np.empty(matrix.shape, np.float32)
    Packer(int8, dots=True).pack(matrix.numpy()).copy_rows(np.arange(len(matrix)), rows)
    assert np.array_equal(rows, rounded(matrix, 11 * GROUP) if int8 else matrix.bfloat16().float())


def test_weights_are_rounded_to_bfloat16_as_pytorch_rounds_them():
    upper = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16
    matrix = (upper | np.array([0, 0x7FFF, 0x8000, 0xFFFF], np.uint32)).view(np.float32).reshape(-1, 4 * LANES)
    Packer(dots=True).pack(matrix).copy_rows(np.arange(len(matrix)), rows := np.empty_like(matrix))
    assert np.array_equal(rows, torch.from_numpy(matrix).bfloat16().float(), equal_nan=True)


@pytest.fixture(scope="module", params=SHAPES)
def folder(request, tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), **SHAPES[request.param])


@both_encodings
def test_neither_chunks_nor_threads_nor_stale_pages_change_a_bit(folder, int8):
    token_by_token = run(*build(folder, torch.bfloat16, int8=int8), largest_chunk=1)
    for seed, (threads, largest_chunk) in enumerate([(1, 3), (2, 7), (3, 40), (1, 1000)]):
        model, cache = build(folder, torch.bfloat16, threads=threads, int8=int8)
        cache.keys.fill_(np.nan)
        cache.values.fill_(np.nan)
        assert run(model, cache, seed, largest_chunk) == token_by_token


def with_8_bit_weights(folder, copy):
    """A float32 checkpoint of the weights as the dot products round them, so that only the arithmetic differs."""
    for path in shutil.copytree(folder, copy).glob("*.safetensors"):
        tensors = {name: tensor.float().numpy() for name, tensor in safetensors.torch.load_file(path).items()}
        for matrix in (each for each in tensors.values() if each.ndim == 2):
            Packer(int8=True, dots=True).pack(matrix).copy_rows(np.arange(len(matrix)), matrix)
        safetensors.numpy.save_file(tensors, path)
    return copy


@pytest.mark.parametrize(("int8", "tolerance"), [(False, 0.02), (True, 0.06)])
def test_logits_stay_near_those_of_float32_at_any_block_size(folder, int8, tolerance, tmp_path):
    span = Span(PROMPTS[0], 0, [5, 0, 3, 1, 6, 2, 4], True, drafts=100)
    exact = make_engine(with_8_bit_weights(folder, tmp_path / "copy") if int8 else folder).model.forward([span])
    small, large = (make_engine(folder, dtype="bfloat16", int8=int8, block_size=size).model for size in (16, 48))
    logits = small.forward([span])
    assert 0 < np.linalg.norm(logits - exact) / np.linalg.norm(exact) < tolerance
    assert np.array_equal(large.forward([span]), logits)


def test_pytorch_can_go_on_from_the_pages_of_the_kernels(tiny_model):
    """As in a rollout from a release in which PyTorch ran bfloat16."""
    ours, theirs = (make_engine(tiny_model, dtype="bfloat16", kernels=kernels) for kernels in (True, False))
    assert isinstance(ours.model, KernelModel)
    assert ours.kv_format == theirs.kv_format
    ours.model.forward([Span(PROMPTS[2], 0, [0, 1, 2], False)])
    theirs._cache.host.halves[:] = ours._cache.halves
    mine, other = (engine.model.forward([Span([7], len(PROMPTS[2]), [0, 1, 2], True)]) for engine in (ours, theirs))
    assert np.linalg.norm(mine - other) / np.linalg.norm(mine) < 0.05
