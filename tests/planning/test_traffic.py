from kvbaton.cli.traffic import USUAL_FLAGS, read_traffic


def traffic(**flags):
    return read_traffic(USUAL_FLAGS | flags)


def test_a_trace_counts_its_long_requests_and_its_rate_in_whole_windows(tmp_path):
    (path := tmp_path / "trace").write_text("time_s,isl,osl\n0,90,10\n1,90,11\n9,500,1\n25,5,5\n31,5,5\n")
    recorded = traffic(trace=path)
    assert recorded.count_longer_than(100) == 2
    assert traffic(trace=path, output_scale=2).count_longer_than(100) == 3
    assert recorded.rates(10) == [0.3, 0, 0.1]
    assert recorded.rates(60) == []


def test_traffic_with_no_times_has_no_rates(tmp_path):
    (path := tmp_path / "trace").write_text("isl,osl\n90,10\n90,11\n")
    assert traffic(trace=path).rates(1) == traffic().rates(1) == []


def test_a_generated_workload_counts_long_requests_among_those_of_its_summary():
    chat = traffic()
    assert (chat.count_longer_than(319), chat.count_longer_than(320)) == (chat.summary["requests"], 0)


def test_agents_grow_long_contexts_that_are_mostly_cached():
    agents = traffic(workload="agents")
    assert 15_000 < agents.summary["mean_input_tokens"] < 25_000
    assert agents.summary["prefix_hit_rate"] > 0.9
    assert agents.count_longer_than(30_000) > 100


def test_l5_a_shared_prefix_is_the_share_of_each_prompt_that_hits():
    summary = traffic(shared_prefix=8000, input_lengths="1000").summary
    assert round(summary["prefix_hit_rate"], 3) == 0.889
