"""The whole forward pass as one compiled call, so that a step pays Python's overhead once."""

from kvbaton_core.engine.builtin.cpu.attention import attend
from kvbaton_core.engine.builtin.cpu.dot_attention import attend_by_dots
from kvbaton_core.engine.builtin.cpu.jit import call_address, optional
from kvbaton_core.engine.builtin.cpu.layout import Batch, Pages, Parameters, Workspace
from kvbaton_core.engine.builtin.cpu.matmul import multiply, multiply_by_dots
from kvbaton_core.engine.builtin.cpu.rounding import round_row
from kvbaton_core.engine.builtin.cpu.rowwise import activate, add_bias, normalize, place_heads
from kvbaton_core.engine.builtin.cpu.team import Team, finish_share, portion, take_share, wait_for_stages_before

STAGES_PER_LAYER = 10
ATTENTION_NORM, QKV, PLACE, ATTEND, ROUND, OUTPUT, MLP_NORM, GATE_UP, ACTIVATE, DOWN = range(STAGES_PER_LAYER)

_attend = optional(attend_by_dots, attend)
_multiply = optional(multiply_by_dots, multiply)
_round_row = optional(round_row)


def run_pass(model: Parameters, pages: Pages, batch: Batch, work: Workspace, team: Team) -> None:
    """Computes `batch.logits` from the embeddings in `work.hidden`. Every thread of the team makes this same call."""
    layers, rounded = len(model.windows), work.rounded
    while True:
        number, share = take_share(team)
        # The final norm and the head run as the first two stages of one more layer.
        if number > layers * STAGES_PER_LAYER + QKV:
            return
        layer, stage = number // STAGES_PER_LAYER, number % STAGES_PER_LAYER
        rows, blocks = len(batch.positions), len(batch.block_starts) - 1
        if number >= (layers - 1) * STAGES_PER_LAYER + ATTEND:  # all KV is stored, and the rest only feeds logits
            rows, blocks = len(batch.logits), batch.logit_blocks
        first, end = portion(rows, share)
        wait_for_stages_before(team, number)
        if batch.adapters.kernel:
            call_address(batch.adapters.kernel, batch.adapters, work, number, first, end)

        if stage == ATTENTION_NORM:
            for row in range(first, end):
                normalize(work.normed[row], work.hidden[row], 0, model.attention_norm[layer], model.norm_eps)
                _round_row(rounded, work.normed, row, model.qkv[layer])
        elif stage == QKV:
            out = work.qkv if layer < layers else batch.logits
            _multiply(rounded, out, work.normed, rows, model.qkv[layer], False, share)
        elif stage == PLACE:
            for row in range(first, end):
                place_heads(model, pages, batch, work, layer, row)
        elif stage == ATTEND:
            _attend(rounded, pages, batch, work, layer, model.windows[layer], blocks, share)
        elif stage == ROUND:  # a stage of its own, since a group of 8-bit values may span heads
            for row in range(first, end):
                _round_row(rounded, work.attended, row, model.output[layer])
        elif stage == OUTPUT:
            _multiply(rounded, work.hidden, work.attended, rows, model.output[layer], True, share)
        elif stage == MLP_NORM:
            for row in range(first, end):
                add_bias(work.hidden[row], model.output_bias[layer])
                normalize(work.normed[row], work.hidden[row], 0, model.mlp_norm[layer], model.norm_eps)
                _round_row(rounded, work.normed, row, model.gate_up[layer])
        elif stage == GATE_UP:
            _multiply(rounded, work.gate_up, work.normed, rows, model.gate_up[layer], False, share)
        elif stage == ACTIVATE:
            for row in range(first, end):
                activate(work.gate_up[row], model.down[layer]["inputs"])
                _round_row(rounded, work.gate_up, row, model.down[layer])
        elif stage == DOWN:
            _multiply(rounded, work.hidden, work.gate_up, rows, model.down[layer], True, share)
        finish_share(team)
