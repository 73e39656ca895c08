"""The answer to an embedding request, as the router makes it and as clients return it."""

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, TypeAlias

from kvbaton_core.results import Usage
from kvbaton_core.stubs import inference_pb2 as pb

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Vectors: TypeAlias = "NDArray[np.float32]"


@dataclass(frozen=True, slots=True, eq=False)
class Embeddings:
    request_id: str
    model: str
    vectors: Vectors
    """A row for each input, in their order."""
    usage: Usage
    load_seconds: float = field(default=0, repr=False)
    """Only within the router: how long the request waited for an idle model."""


def pack_embeddings(result: Embeddings) -> bytes:
    message = pb.EmbedResponse(request_id=result.request_id, model=result.model, usage=pb.Usage(**asdict(result.usage)))
    for row in result.vectors:
        message.embeddings.add(values=row.tolist())
    return message.SerializeToString()


def unpack_embeddings(message: pb.EmbedResponse) -> Embeddings:
    import numpy as np  # which `import kvbaton` should not pay for

    vectors = np.array([np.array(each.values, np.float32) for each in message.embeddings])
    tokens = message.usage.prompt_tokens
    return Embeddings(message.request_id, message.model, vectors, Usage(tokens, 0, 0, tokens))
