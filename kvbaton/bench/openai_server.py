"""Any server that speaks OpenAI's streaming API. Prompts are short common words, which are about a token each."""

import asyncio
import json
import re
import time
from typing import Any, Self
from urllib.parse import urlsplit

import aiohttp

from kvbaton.bench.server import Reply, RequestFailedError
from kvbaton_core.errors import SetupError

_WORDS = re.findall(
    r"\w+",
    "the of and to in is you that it he was for on are as with his they at be this have from or one had by word but "
    "not what all were we when your can said there use an each which she do how their if will up other about out many "
    "then them these so some her would make like",
)
_PROBE_SECONDS = 120
_ERROR_BYTES = 2000
_LINE_BYTES = 2**20
_PATHS = ("/chat/completions", "/completions")
_EXTRAS: tuple[dict[str, Any], ...] = (  # tried in turn, since a strict server refuses what it does not know
    {"ignore_eos": True, "stream_options": {"include_usage": True}},
    {"stream_options": {"include_usage": True}},
    {},
)


class OpenAiServer:
    def __init__(self, url: str, model: str | None, api_key: str | None) -> None:
        self.notes: list[str] = []
        self._base, self._paths = _parse(url)
        self._model = model
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise SetupError("the API key has a character beyond ASCII, which a header cannot carry")
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._path, self._extras = self._paths[0], _EXTRAS[0]

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),  # a pool with a limit would close the loop
            timeout=aiohttp.ClientTimeout(total=None),
            headers=self._headers,
            read_bufsize=_LINE_BYTES,
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def describe(self) -> dict[str, Any]:
        try:
            async with asyncio.timeout(_PROBE_SECONDS):
                self._model = self._model or await self._first_model()
                await self._find_what_it_takes()
        except RequestFailedError as error:
            raise SetupError(f"{self._base} does not serve: {error}") from None
        except TimeoutError:
            raise SetupError(f"{self._base} did not answer a short request in {_PROBE_SECONDS} s") from None
        if "ignore_eos" not in self._extras:
            self.notes.append("The server refuses ignore_eos, so its answers may be shorter than the workload's.")
        return {"address": self._base + self._path, "model": self._model}

    async def generate(self, prompt: list[int], output_tokens: int, into: Reply | None = None) -> Reply:
        settings = {"model": self._model, "max_tokens": output_tokens, "temperature": 0, "stream": True}
        reply, finished = into or Reply(), False
        try:
            url, whole = self._base + self._path, self._body(prompt) | settings | self._extras
            async with self._session.post(url, json=whole, allow_redirects=False) as response:
                await _check(response)
                async for line in response.content:
                    if line.startswith(b"data:"):
                        finished |= line[5:].strip() == b"[DONE]" or _read_event(json.loads(line[5:]), reply)
        except aiohttp.ClientError as error:
            raise RequestFailedError(str(error) or type(error).__name__) from None
        except (ValueError, TypeError, AttributeError, KeyError, aiohttp.http.HttpProcessingError):
            raise RequestFailedError("the stream is not in OpenAI's format") from None
        if not finished:
            raise RequestFailedError("the stream ended before the answer did")
        return reply

    def _body(self, prompt: list[int]) -> dict[str, Any]:
        text = " ".join([_WORDS[token % len(_WORDS)] for token in prompt])
        return {"messages": [{"role": "user", "content": text}]} if self._path == _PATHS[0] else {"prompt": text}

    async def _first_model(self) -> str:
        try:
            async with self._session.get(f"{self._base}/models", allow_redirects=False) as response:
                await _check(response)
                return str((await response.json(content_type=None))["data"][0]["id"])
        except aiohttp.ClientError as error:
            raise RequestFailedError(str(error)) from None
        except (ValueError, TypeError, LookupError):
            raise RequestFailedError("it lists no model; name one with --model") from None

    async def _find_what_it_takes(self) -> None:
        refusals = []
        for path in self._paths:
            for extras in _EXTRAS:
                self._path, self._extras = path, extras
                try:
                    reply = await self.generate([0, 1, 2], 2)
                except RequestFailedError as error:
                    if not re.match("HTTP (400|404|405|422|501)", str(error)):
                        raise
                    refusals.append(error)
                else:
                    if reply.output_tokens is None:
                        self.notes.append("The server reports no usage, so each chunk counts as one token.")
                    return
        raise refusals[0]


def _parse(url: str) -> tuple[str, tuple[str, ...]]:
    try:
        parts = urlsplit(url.strip())
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        sound = False
    if not sound or parts.username is not None or parts.query:  # it is not echoed, since those may hold a key
        raise SetupError("--url should look like http://HOST:8000/v1, with no query or password; use --api-key")
    path = parts.path.rstrip("/") or "/v1"
    named = next((each for each in _PATHS if path.endswith(each)), "")
    return f"{parts.scheme}://{parts.netloc}{path.removesuffix(named)}", (named,) if named else _PATHS


async def _check(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        text = (await response.content.read(_ERROR_BYTES)).decode(errors="replace")
        try:
            text = json.loads(text)["error"]["message"]
        except (ValueError, TypeError, LookupError):
            text = " ".join(text.split())
        raise RequestFailedError(f"HTTP {response.status}: {text!s:.200}")


def _read_event(event: dict[str, Any], reply: Reply) -> bool:
    """Adds a streamed event to the reply. Returns whether it ends the answer."""
    if event.get("error"):
        raise RequestFailedError(f"in the stream: {event['error']!s:.200}")
    if usage := event.get("usage"):
        reply.input_tokens, reply.output_tokens = int(usage["prompt_tokens"]), int(usage["completion_tokens"])
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        reply.cached_tokens = None if cached is None else int(cached)
    if "prompt_ms" in (timings := event.get("timings") or {}):
        reply.prefill, reply.transfer = timings["prompt_ms"] / 1000, timings.get("transfer_ms", 0) / 1000
        reply.split = timings.get("placement") == "split"
        reply.restored_tokens = int(timings.get("restored_n") or 0)
    choice = (event.get("choices") or [{}])[0]
    delta, finished = choice.get("delta") or {}, bool(choice.get("finish_reason"))
    has_text = choice.get("text") or any(delta.get(key) for key in ("content", "reasoning", "reasoning_content"))
    reply.token_ids += choice.get("token_ids") or ()  # vLLM's, when it is asked for them
    if has_text or choice.get("token_ids") or (finished and not reply.chunk_times):  # a role alone is no token
        reply.chunk_times.append(time.monotonic())
    return finished
