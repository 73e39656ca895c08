"""The OpenAI and Ollama APIs: thin layers over the one request type."""
