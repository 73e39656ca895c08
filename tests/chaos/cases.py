"""A seeded mix of requests, and a client for each API."""

import json
import random
from contextlib import aclosing
from dataclasses import asdict, dataclass

import httpx

from kvbaton import AsyncClient
from tests.support.request_kinds import KINDS

_WORDS = "the river runs down to a cold grey sea past mills and fields of barley où l'été finit 川 🌊".split()  # noqa: SIM905


@dataclass(frozen=True, eq=False)
class Case:
    api: str
    stream: bool
    text: str
    sampling: dict


def make_cases(count, seed, long_prefixes=False, lengths=(1, 8, 40, 80, 160), most_words=100):
    """With `long_prefixes`, half of the prompts begin with one of a few documents, which are worth fetching."""
    rng = random.Random(seed)

    def words(most, least=1):
        return " ".join(rng.choices(_WORDS, k=rng.randint(least, most)))

    openings, cases = ["", "", words(40), words(80)], []
    if long_prefixes:
        openings += [words(220, least=140) for _ in range(4)]
    for _ in range(count):
        sampling = rng.choice(list(KINDS.values())) | {"seed": rng.randrange(1 << 30)}
        sampling["max_tokens"] = max(sampling.get("min_tokens", 0), rng.choice(lengths))
        fits_ollama = not {"n", "min_tokens"} & sampling.keys()
        api = rng.choice(["grpc", "openai", "ollama"][: 2 + fits_ollama])
        cases.append(Case(api, api == "grpc" or rng.random() < 0.7, rng.choice(openings) + words(most_words), sampling))
    return cases


class Clients:
    def __init__(self, grpc_address, http_address, key=None):
        self.grpc = AsyncClient(grpc_address, api_key=key)
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._http = httpx.AsyncClient(
            base_url=f"http://{http_address}", headers=headers, trust_env=False, timeout=None
        )

    async def aclose(self):
        await self.grpc.close()
        await self._http.aclose()

    async def answer(self, case, leave_after=None, choices=None):
        """Each choice's text and then how it ended, and the timings. It hangs up after `leave_after` pieces.

        If `choices` is given, it has the text as it comes.
        """
        choices, timings, count = {} if choices is None else choices, None, 0
        async with aclosing(getattr(self, f"_{case.api}")(case, [{"role": "user", "content": case.text}])) as pieces:
            async for choice, text, ending, timings in pieces:  # noqa: B007 - the last has the timings
                choices[choice] = choices.get(choice, "") + text + (f"<{ending}>" if ending else "")
                if (count := count + 1) == leave_after:
                    break
        return choices, timings

    async def _grpc(self, case, messages):
        async with self.grpc.chat(messages, **case.sampling) as stream:
            async for chunk in stream:
                timings = chunk.timings and asdict(chunk.timings)
                yield chunk.choice, f"{chunk.token_ids}{chunk.text}", chunk.finish_reason, timings

    async def _openai(self, case, messages):
        body = {"messages": messages, "stream": case.stream} | case.sampling
        if schema := body.pop("json_schema", None):
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "river", "schema": schema}}
        async with aclosing(self._objects("/v1/chat/completions", body)) as objects:
            async for piece in objects:
                for choice in piece["choices"]:
                    text = choice["delta" if case.stream else "message"].get("content") or ""
                    yield choice["index"], text, choice["finish_reason"], piece.get("timings")

    async def _ollama(self, case, messages):
        names = {"max_tokens": "num_predict", "repetition_penalty": "repeat_penalty"}
        options = {names.get(name, name): value for name, value in case.sampling.items() if name != "ignore_eos"}
        body = {"messages": messages, "stream": case.stream, "format": options.pop("json_schema", None)}
        async with aclosing(self._objects("/api/chat", body | {"options": options})) as objects:
            async for piece in objects:
                ending = piece["done"] and f"{piece['done_reason']} after {piece['eval_count']}"
                yield 0, piece["message"]["content"], ending, piece.get("timings")

    async def _objects(self, path, body):
        async with self._http.stream("POST", path, json=body) as response:
            unread = b""
            async for data in response.aiter_bytes():  # `aiter_lines` would also split at U+2028
                *lines, unread = (unread + data).split(b"\n")
                for piece in filter(None, map(_parse, lines)):
                    yield piece
            if unread:
                yield _parse(unread)


def _parse(line):
    is_keep_alive = line.startswith(b":") or line.isspace()  # a stream gets these while it waits for long
    if is_keep_alive or (line := line.removeprefix(b"data: ")) in (b"", b"[DONE]"):
        return None
    piece = json.loads(line)
    if "error" in piece:
        raise RuntimeError(piece["error"])
    return piece
