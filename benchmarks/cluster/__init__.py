"""kvbaton against `vllm serve`, under load on the same cores."""
