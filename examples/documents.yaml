# The cluster for documents.py: kvbaton serve --config examples/documents.yaml
models:
  - model: HuggingFaceTB/SmolLM2-360M-Instruct
    served_model_name: chat
  - model: sentence-transformers/all-MiniLM-L6-v2
    served_model_name: embedder
