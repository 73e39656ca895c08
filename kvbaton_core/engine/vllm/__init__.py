"""vLLM behind the `Engine` interface. Nothing outside this folder imports it.

The worker drives vLLM's `EngineCore` on its own engine thread. `engine.py` and the scheduler's half of a connector
(`connector.py` or `nixl_connector.py`) run there; `rank.py` and the connector's other half run in each tensor-parallel
rank, which for one rank is the same process.
"""
