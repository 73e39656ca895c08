"""A chat client made from inference.proto alone. It streams two turns, cancels a third, and handles a refusal.
If its router is lost, it resumes the answer on the next one at that address.

pip install grpcio grpcio-tools
python examples/chat.py [HOST:PORT]
"""

import os
import sys
import time
from pathlib import Path

import grpc

PROTO_FOLDER = Path(__file__).parents[1] / "proto" / "kvbaton" / "v1"
ADDRESS = sys.argv[1] if len(sys.argv) > 1 else os.environ.get("KVBATON_ADDRESS", "127.0.0.1:50051")
KEY = os.environ.get("KVBATON_API_KEY")
TRIES = 5

# Compiles the proto as it starts. An application would run protoc once, and import what that writes.
sys.path.append(str(PROTO_FOLDER))
pb, services = grpc.protos_and_services("inference.proto")


def start(stub, messages, resume=None, **sampling):
    request = pb.ChatRequest(messages=messages, sampling=pb.Sampling(temperature=0, **sampling), resume=resume)
    metadata = [("authorization", f"Bearer {KEY}")] if KEY else []
    # A call that resumes waits for a router to listen again.
    return stub.Chat(request, timeout=120, metadata=metadata, wait_for_ready=resume is not None)


def chat(stub, messages, **sampling):
    """Prints the answer as it comes, and returns it. A busy cluster says how long to wait before trying again."""
    text, received = "", pb.Resume()
    for tries_left in reversed(range(TRIES)):
        try:
            call = start(stub, messages, received if received.token else None, **sampling)
            for chunk in call:
                if received.token and not chunk.resume_token:
                    call.cancel()
                    sys.exit("this router runs an earlier release, and has started the answer again")
                received.token = chunk.resume_token
                received.token_ids.extend(chunk.token_ids)
                received.choices.extend([chunk.choice] * len(chunk.token_ids))
                print(chunk.text, end="", flush=True)
                text += chunk.text
                if chunk.HasField("usage"):  # the last chunk
                    print(f"\n[TTFT {chunk.timings.ttft_ms:.0f} ms, {chunk.usage.cached_tokens} tokens cached]")
                    return text
        except grpc.RpcError as error:
            wait_ms = dict(error.trailing_metadata() or ()).get("grpc-retry-pushback-ms")
            if tries_left and wait_ms:
                print(f"[busy: trying again in {wait_ms} ms]", flush=True)
                time.sleep(int(wait_ms) / 1000)
            elif tries_left and received.token and error.code() is grpc.StatusCode.UNAVAILABLE:
                print(f"[resuming after {len(received.token_ids)} tokens]", file=sys.stderr)
                time.sleep(1)
            else:
                raise
    sys.exit("the answer has no last chunk")


def main(stub):
    messages = []
    for question in ("Name a river in Africa.", "Which sea does it flow into?"):
        print(f"> {question}")
        messages.append(pb.Message(role="user", content=question))
        messages.append(pb.Message(role="assistant", content=chat(stub, messages, max_tokens=48)))

    story = [pb.Message(role="user", content="Tell me a long story.")]
    call = start(stub, story, max_tokens=1500, ignore_eos=True)
    next(call)
    call.cancel()  # both pools stop, and free the request's pages
    print("[cancelled after the first chunk]")

    try:
        chat(stub, story, max_tokens=100_000_000)
    except grpc.RpcError as error:
        if error.code() is not grpc.StatusCode.INVALID_ARGUMENT:
            raise
        print(f"[refused: {error.details()}]")  # sending it again would not help


if __name__ == "__main__":
    with grpc.insecure_channel(ADDRESS) as channel:
        try:
            main(services.InferenceStub(channel))
        except grpc.RpcError as error:
            sys.exit(f"{error.code().name}: {error.details()}")
