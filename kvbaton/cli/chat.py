"""`kvbaton chat`."""

import contextlib
import sys
from typing import Annotated

import typer

from kvbaton.calls import SamplingArguments
from kvbaton.cli.prompt import read_prompt
from kvbaton.cli.terminal import Address, ApiKey, ModelOrAdapter, Tls, note, restored_text, sanitize
from kvbaton.client import Client
from kvbaton.streams import Answer
from kvbaton_core.errors import KvbatonError, invalid
from kvbaton_core.sizes import size

Messages = list[dict[str, str]]


def chat(
    prompt: Annotated[
        list[str] | None,
        typer.Argument(metavar="PROMPT", show_default=False, help="Answer this and exit. Piped text is added to it."),
    ] = None,
    model: ModelOrAdapter = None,
    address: Address = None,
    api_key: ApiKey = None,
    tls: Tls = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The longest answer.")] = None,
    temperature: Annotated[float, typer.Option(help="0 always takes the likeliest token.")] = 0.3,
    top_p: Annotated[float | None, typer.Option(help="Sample from this much of the probability.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes the answer repeatable.")] = None,
    stats: Annotated[bool, typer.Option(help="Show timings after each answer, on standard error.")] = True,
) -> None:
    """Chat with the model, or get one answer to a prompt or a pipe."""
    sampling = SamplingArguments(max_tokens=max_tokens, temperature=temperature, top_p=top_p, seed=seed)
    opening = [{"role": "system", "content": system}] if system else []
    with Client(address, api_key=api_key, tls=tls) as client:
        if not prompt and sys.stdin and sys.stdin.isatty():
            _converse(client, model or "", opening, sampling, stats)
            return
        messages = [*opening, {"role": "user", "content": read_prompt(prompt or [])}]
        _answer(client, model or "", messages, sampling, stats)


def _converse(client: Client, model: str, opening: Messages, sampling: SamplingArguments, stats: bool) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 - importing it gives input() line editing and history
    status = client.status(model)  # so that a wrong name fails before anything is typed
    if status.get("task") == "embed":
        raise invalid(f"{status['model']} makes embeddings, and cannot chat")
    note(f"{model or status['model']}. /new starts over, Ctrl-C stops an answer, Ctrl-D leaves.")
    messages = opening
    while True:
        try:
            line = input("\n> ").strip()
        except (EOFError, KeyboardInterrupt):
            print()
            return
        if line in ("/exit", "/quit"):
            return
        if line == "/new":
            messages = opening
        elif line:
            history = [*messages, {"role": "user", "content": line}]
            try:
                answer = _answer(client, model, history, sampling, stats)
                messages = [*history, {"role": "assistant", "content": answer}]
            except KeyboardInterrupt:
                note("Stopped. This turn is left out of the conversation.")
            except KvbatonError as error:
                note(f"error: {error.message}", style="red")


def _answer(client: Client, model: str, messages: Messages, sampling: SamplingArguments, stats: bool) -> str:
    line_open = False
    with client.chat(messages, model=model, **sampling) as stream:
        try:
            for chunk in stream:
                print(sanitize(chunk.text) if sys.stdout.isatty() else chunk.text, end="", flush=True)
                line_open = True
        finally:
            if line_open:
                print(flush=True)
        answer = stream.result()
    if stats:
        note(_describe(answer))
    return answer.text


def _describe(answer: Answer) -> str:
    timings = answer.timings
    rate = f" at {timings.predicted_per_second:.1f} tokens/s" if timings.predicted_per_second else ""
    cut_short = " (length limit)" if answer.choices[0].finish_reason == "length" else ""
    if timings.draft_n:
        rate += f", {timings.draft_n_accepted} of {timings.draft_n} drafts accepted"
    route = f"no transfer: colocated on {timings.decode_worker}"
    if timings.placement == "split":
        route = (
            f"transfer {size(timings.transfer_bytes)}, {timings.transfer_ms:.0f} ms not hidden: "
            f"{timings.prefill_worker} -> {timings.decode_worker}"
        )
    load = f" ({timings.load_ms:.0f} to load the model)" if timings.load_ms else ""
    return (
        f"TTFT {timings.ttft_ms:.0f} ms{load} | prompt {timings.prompt_n} at {timings.prompt_per_second:.0f} tokens/s"
        f" | generated {timings.predicted_n}{rate}{cut_short}\n"
        f"cache hit {timings.cache_n} of {answer.usage.prompt_tokens} tokens{restored_text(timings)} | {route}"
    )
