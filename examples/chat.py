"""A chat client made from inference.proto alone. It streams two turns, cancels a third, and handles a refusal.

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


def start(stub, messages, **sampling):
    request = pb.ChatRequest(messages=messages, sampling=pb.Sampling(temperature=0, **sampling))
    return stub.Chat(request, timeout=120, metadata=[("authorization", f"Bearer {KEY}")] if KEY else [])


def chat(stub, messages, **sampling):
    """Prints the answer as it comes, and returns it. A busy cluster says how long to wait before trying again."""
    tries_left = TRIES
    while True:
        tries_left -= 1
        text = ""
        try:
            for chunk in start(stub, messages, **sampling):
                print(chunk.text, end="", flush=True)
                text += chunk.text
        except grpc.RpcError as error:
            wait_ms = dict(error.trailing_metadata() or ()).get("grpc-retry-pushback-ms")
            if not (wait_ms and tries_left):
                raise
            print(f"[busy: trying again in {wait_ms} ms]", flush=True)
            time.sleep(int(wait_ms) / 1000)
        else:
            timings = chunk.timings  # on the last chunk
            print(f"\n[TTFT {timings.ttft_ms:.0f} ms, {timings.cache_n} tokens cached]")
            return text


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
