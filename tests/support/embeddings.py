"""Embedding models for tests, and their workers in the test's own process."""

import json
import secrets

import torch
import transformers
from tokenizers import processors

from kvbaton.worker.embedding import EmbeddingServer
from kvbaton.worker.server import WorkerSetup
from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.embeddings.encoder import Encoder
from kvbaton_core.embeddings.options import EmbeddingOptions
from tests.support.in_process import GatedModel
from tests.support.models import BOS, EOS, VOCAB_SIZE, byte_tokenizer

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CONTEXT, DIMENSIONS = 48, 32


def save_embedding_model(folder, family="Bert", pooling=None, after=(), prompt=None, **transformer):
    """A tiny random model as sentence-transformers saves it. A text has a token for each byte, and two more."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    torch.manual_seed(0)
    sizes = {"hidden_size": DIMENSIONS, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = getattr(transformers, f"{family}Config")(
        vocab_size=VOCAB_SIZE, num_key_value_heads=2, initializer_range=0.2, **sizes
    )
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    tokenizer = byte_tokenizer()
    tokenizer.pad_token, tokenizer.chat_template = "</s>", None
    tokenizer.padding_side = "right" if family == "Bert" else "left"
    special = [("<s>", BOS), ("</s>", EOS)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=special)
    tokenizer.save_pretrained(folder)
    modules = [Transformer(str(folder), max_seq_length=CONTEXT), Pooling(DIMENSIONS, **pooling or {}), *after]
    prompts = {"prompts": {"query": prompt}, "default_prompt_name": "query"} if prompt else {}
    SentenceTransformer(modules=modules, device="cpu", **prompts).save(str(folder), create_model_card=False)
    amend_json(folder / "sentence_bert_config.json", **transformer)
    return folder


def amend_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def reference_vectors(folder, texts):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu").encode(texts)


class EmbeddingWorker(EmbeddingServer):
    """Its `gate` lets a test decide when each batch may run, and `batches` has the lengths in each that did."""

    def __init__(self, setup, checkpoint, options, registry):
        encoder = Encoder(checkpoint, options)
        self.id, self.batches, self._encode = setup.id, [], encoder.encode
        self.gate = GatedModel(self)
        encoder.encode = lambda *arguments: self.gate.forward(arguments)
        super().__init__(setup, checkpoint, options, registry, encoder)

    def forward(self, arguments):
        self.batches.append([len(tokens) for tokens in arguments[0]])
        return self._encode(*arguments)

    @property
    def open_jobs(self):
        return self.service.counters()["active_requests"]

    async def stop(self):
        await super().stop()
        self.gate.allow()


async def add_embedding_worker(cluster, of=None, **options):
    """Adds a worker to an `InProcessCluster`, for its first model or for one of its `others`."""
    folder, settings = cluster.others[of] if of else (cluster._model, cluster.settings)
    setup = WorkerSetup(f"e-{secrets.token_hex(3)}", "prefill", "test", settings, cluster.peering)
    options = EmbeddingOptions(**{"step_tokens": 64, "threads": 1} | options)
    worker = EmbeddingWorker(setup, Checkpoint.open(folder), options, cluster.registry)
    await worker.start()
    cluster._stack.push_async_callback(worker.stop)
    cluster.workers.append(worker)
    await cluster.router.wait_for_workers({worker.id: "prefill"})
    return worker
