"""Clients that keep asking while a test changes the cluster under them."""

import functools
import itertools
import threading
import time

import torch

from kvbaton import KvbatonError
from tests.support.engines import GREEDY, prompt_of

ANSWER_TOKENS = 150


class Traffic:
    """On leaving, every request must have got the reference's answer."""

    def __init__(self, client, reference, streams=2, pause=0.2):
        self.timings = []
        self._client = client
        self._pause = pause
        self._cases = _cases(reference)
        self._faults = []
        self._stop = threading.Event()
        self._threads = [threading.Thread(target=self._ask, args=(number,)) for number in range(streams)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        self.wait_for_more()
        return self

    def __exit__(self, failure, *_):
        try:
            if not failure:
                self.wait_for_more()
        finally:
            self._stop.set()
            for thread in self._threads:
                thread.join()
        assert self._faults == []

    def wait_for_more(self):
        """Until a request that began after now has ended."""
        wanted, deadline = len(self.timings) + len(self._threads) + 1, time.monotonic() + 90
        while len(self.timings) < wanted:
            assert not self._faults and time.monotonic() < deadline, self._faults
            time.sleep(0.01)

    def _ask(self, offset):
        for prompt, expected in itertools.islice(itertools.cycle(self._cases), offset, None):
            try:
                answer = self._client.generate(prompt, max_tokens=ANSWER_TOKENS, timeout=80, **GREEDY).result()
                if answer.choices[0].token_ids != expected:
                    self._faults.append(f"a wrong answer: {answer.timings}")
                self.timings.append(answer.timings)
            except KvbatonError as error:
                self._faults.append(f"{error.code}: {error}")
            if self._stop.wait(self._pause):  # the cluster needs some of the cores to start its processes
                return


@functools.cache
def _cases(reference):
    torch.set_num_threads(1)  # on busy cores, threads that wait for one another are far slower than one
    prompts = [prompt_of(60 + 20 * number, f"traffic {number}") for number in range(3)]
    return [(prompt, reference.greedy(prompt, ANSWER_TOKENS)) for prompt in prompts]
