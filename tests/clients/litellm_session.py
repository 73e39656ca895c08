"""Uses a cluster through each of LiteLLM's providers, and prints what came back as JSON. Run with `.venv-clients`."""

import json
import sys
from urllib.parse import urlsplit

URL, MODEL = sys.argv[1:]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Bern"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "A city's weather.", "parameters": CITY}}]
PROVIDERS = {"openai": f"{URL}/v1", "anthropic": URL, "ollama_chat": URL}


def only_the_cluster(event, arguments):
    cluster = urlsplit(URL)
    address = arguments[:2] if event == "socket.getaddrinfo" else arguments[1] if event == "socket.connect" else None
    if address not in (None, (cluster.hostname, cluster.port)):
        raise PermissionError(f"{address} is not the cluster")


sys.addaudithook(only_the_cluster)
import litellm  # noqa: E402


def user(text):
    return {"role": "user", "content": text}


def complete(provider, messages, stream=False, **options):
    options |= {"api_base": PROVIDERS[provider], "api_key": "none", "max_tokens": 40, "temperature": 0}
    answer = litellm.completion(f"{provider}/{MODEL}", messages, stream=stream, **options)
    return litellm.stream_chunk_builder(list(answer)) if stream else answer


def earlier_call(city):
    call = {"id": city, "type": "function", "function": {"name": "weather", "arguments": json.dumps({"city": city})}}
    return [
        user(f"What is the weather in {city}?"),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": city, "content": "Rain"},
        {"role": "assistant", "content": "Rain."},
    ]


def session(provider):
    question = [user("What is the capital of France?")]
    seen = {"answers": [complete(provider, question, stream).model_dump() for stream in (False, True)]}
    # Ollama's API cannot require a call, so this small model is shown how to make one.
    messages = [*earlier_call("Bern"), *earlier_call("Oslo"), user("What is the weather in Bern?")]
    choice = {} if provider == "ollama_chat" else {"tool_choice": {"type": "function", "function": {"name": "weather"}}}
    calls = [complete(provider, messages, stream, tools=TOOLS, **choice) for stream in (False, True)]
    seen["calls"] = [each.model_dump() for each in calls]
    message = calls[1].choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Snow"} for call in message.tool_calls or ()]
    seen["after_call"] = complete(provider, [*messages, message, *results], tools=TOOLS).model_dump()
    seen["overflows"] = []
    for words, stream in ((9000, False), (9000, True), (90_000, False)):
        try:
            complete(provider, [user("word " * words)], stream)
        except litellm.BadRequestError as error:
            seen["overflows"].append([type(error).__name__, str(error)])
    return seen


litellm.suppress_debug_info = True
print(json.dumps({provider: session(provider) for provider in PROVIDERS}))
