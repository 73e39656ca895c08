"""The HTTP server: the OpenAI and Ollama APIs, decisions, metrics and the dashboard."""
