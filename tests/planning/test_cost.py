import pytest

from kvbaton.planner.cost import Curve, StepCost, Timing, attention_pairs, fit_link, fit_steps

COST = StepCost(Curve((16, 256), (0.02, 0.26)), 1e-6, Curve((1, 16), (0.02, 0.05)), 1e-5)


def test_a_curve_is_flat_before_its_points_and_never_falls_after_them():
    assert [COST.prompts(size) for size in (1, 136, 512)] == pytest.approx([0.02, 0.14, 0.516])
    assert Curve((1, 2), (3.0, 2.0))(100) == 2.0
    assert Curve((10,), (1.0,))(30) == 3.0


def test_decode_streams_beside_a_prefill_share_its_pass_over_the_weights():
    prompt, streams = COST.seconds(240), COST.seconds(streams=16, context=1000)
    assert COST.seconds(240, streams=16, context=1000) == pytest.approx(0.26 + 0.03 + 0.01)
    assert prompt < 0.30 < prompt + streams


def test_chunks_attend_to_as_many_pairs_as_the_whole_prompt():
    assert attention_pairs(0, 3) + attention_pairs(3, 2) == attention_pairs(0, 5) == 15


def test_a_fit_finds_the_costs_behind_timings_of_several_steps():
    prompts = [[(size, attention_pairs(start, size)) for start in starts] for size, starts in [(16, [0]), (256, [0])]]
    prompts.append([(256, attention_pairs(start, 256)) for start in (0, 256, 512)])
    fitted = fit_steps(
        [Timing(tuple(steps), sum(COST.seconds(*step) for step in steps)) for steps in prompts],
        [Timing(((n, c),), COST.seconds(streams=n, context=c)) for n, c in [(1, 50), (1, 900), (16, 800)]],
    )
    assert fitted.seconds(100, 7000, 5, 3000) == pytest.approx(COST.seconds(100, 7000, 5, 3000))


@pytest.mark.parametrize("timings", [[(1, 50, 0.02), (8, 400, 0.04)], [(1, 50, 0.021), (1, 900, 0.019), (8, 9, 0.04)]])
def test_attention_is_free_when_the_timings_cannot_tell_or_noise_makes_it_negative(timings):
    given = [Timing(((size, attention),), seconds) for size, attention, seconds in timings]
    fitted = fit_steps(given, given)
    assert fitted.per_context_token == 0
    assert fitted.streams.seconds == pytest.approx((0.02, 0.04), rel=0.01)


def test_a_link_has_a_latency_only_if_the_timings_show_one():
    link = fit_link([(1e6, 0.003), (1e7, 0.012)])
    assert (link.bytes_per_second, link.latency) == pytest.approx((1e9, 0.002))
    assert fit_link([(1e6, 0.004), (3e6, 0.001)]).seconds(4e6) == pytest.approx(0.005)


@pytest.mark.parametrize("cost", [lambda size: 20 + size, lambda size: (20**3 + size**3) ** (1 / 3)])
def test_a_fit_follows_a_bend_between_its_timings(cost):
    given = [Timing(((size, 0),), cost(size)) for size in (1, 2, 4, 8, 16, 32, 64, 128)]
    fitted = fit_steps(given, given).prompts
    assert [fitted(size) for size in (11, 23, 45, 200)] == pytest.approx(list(map(cost, (11, 23, 45, 200))), rel=0.012)
