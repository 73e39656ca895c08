"""Answers questions about a folder of documents, with an embedding model and a chat model from one cluster.

kvbaton serve --config examples/documents.yaml
python examples/documents.py docs "What does goodput mean?" "Which image formats are accepted?"
"""

import argparse
import re
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kvbaton import Client, KvbatonError

PASSAGE_CHARACTERS = 800  # about 200 tokens, and all-MiniLM reads 256
BATCH = 256
SOURCES = 3


class Passage(NamedTuple):
    file: Path
    text: str


def read_passages(folder: Path) -> list[Passage]:
    passages = []
    for file in sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".md", ".txt") and path.is_file()):
        if any(part.startswith(".") for part in file.relative_to(folder).parts):  # such as .venv, or macOS's ._ files
            continue
        try:
            document = file.read_text("utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            print(f"warning: {file} is left out, as it cannot be read as UTF-8 text: {error}", file=sys.stderr)
            continue
        for paragraph in re.split(r"\n\s*\n", document):
            passages += [Passage(file, text) for text in textwrap.wrap(paragraph, PASSAGE_CHARACTERS)]
    return passages


def embed(client: Client, texts: list[str]) -> np.ndarray:
    batches = (texts[start : start + BATCH] for start in range(0, len(texts), BATCH))
    return np.concatenate([client.embed(batch, model="embedder", truncate=True).vectors for batch in batches])


def answer(client: Client, question: str, sources: list[Passage]) -> None:
    context = "\n\n".join(passage.text for passage in reversed(sources))  # the best is nearest to the question
    prompt = f"{context}\n\nAnswer in one sentence, from the text above. {question}"
    print(question)
    for chunk in client.chat(prompt, model="chat", max_tokens=80, temperature=0):
        print(chunk.text, end="", flush=True)
    print(f"\n[from {', '.join(dict.fromkeys(str(passage.file) for passage in sources))}]\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="its .md and .txt files are read, as UTF-8")
    parser.add_argument("questions", nargs="+")
    arguments = parser.parse_args()
    if not (passages := read_passages(arguments.folder)):
        sys.exit(f"error: {arguments.folder} has no text in .md or .txt files")
    with Client() as client:
        index = embed(client, [passage.text for passage in passages])
        for question, vector in zip(arguments.questions, embed(client, arguments.questions), strict=True):
            nearest = np.argsort(-(index @ vector))[:SOURCES]  # the vectors have length 1, so this is by cosine
            answer(client, question, [passages[number] for number in nearest])


if __name__ == "__main__":
    try:
        main()
    except KvbatonError as error:
        sys.exit(f"error: {error}")
