"""The requests of a soak, and sending them as concurrent streams through the OpenAI client."""

import asyncio
import math
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import openai

from benchmarks.soak.server import HOST, Failure, Server

_TOKEN_IDS = range(256)  # Every vocabulary has these.


@dataclass(frozen=True)
class Request:
    """`cancel_after` is the number of tokens after which the client hangs up; with 0 it waits for none."""

    prompt: list[int]
    max_tokens: int
    temperature: float = 0.0
    cancel_after: int | None = None

    def __str__(self) -> str:
        return f"a request of {len(self.prompt)} tokens for {self.max_tokens} more, at temperature {self.temperature:g}"


class Traffic:
    """Seeded requests. Lengths are log-uniform, so that every size of kernel gets its share."""

    def __init__(self, seed: int, max_prompt: int, max_tokens: int, cancel_share: float) -> None:
        self._random = random.Random(seed)
        self._max_prompt, self._max_tokens, self._cancel_share = max_prompt, max_tokens, cancel_share

    def _length(self, most: int) -> int:
        return int((most + 1) ** self._random.random())

    def prompt(self, length: int) -> list[int]:
        return self._random.choices(_TOKEN_IDS, k=length)

    def largest(self, count: int) -> list[Request]:
        return [Request(self.prompt(self._max_prompt), self._max_tokens, temperature=1.0) for _ in range(count)]

    def mixed(self, count: int) -> Iterator[Request]:
        for _ in range(count):
            prompt, tokens = self.prompt(self._length(self._max_prompt)), self._length(self._max_tokens)
            cancel_after = self._random.randrange(tokens) if self._random.random() < self._cancel_share else None
            yield Request(prompt, tokens, self._random.choice((0.0, 1.0)), cancel_after)


@dataclass(frozen=True)
class Answer:
    logprobs: list[float]
    cancelled: bool


async def _stream(client: openai.AsyncOpenAI, model: str, request: Request) -> Answer:
    logprobs: list[float] = []
    finish_reason = None
    async with await client.completions.create(
        model=model,
        prompt=request.prompt,
        max_tokens=request.max_tokens,
        temperature=request.temperature,
        logprobs=0,
        stream=True,
        extra_body={"ignore_eos": True},
    ) as stream:
        if request.cancel_after == 0:
            return Answer(logprobs, cancelled=True)
        async for chunk in stream:
            for choice in chunk.choices:
                new = choice.logprobs.token_logprobs if choice.logprobs else []
                if not all(value is not None and math.isfinite(value) for value in new):  # JSON turns NaN into null.
                    raise Failure(f"a logprob is not finite: {new}")
                logprobs += new
                finish_reason = choice.finish_reason
            if not finish_reason and request.cancel_after and len(logprobs) >= request.cancel_after:
                return Answer(logprobs, cancelled=True)
    if (len(logprobs), finish_reason) != (request.max_tokens, "length"):
        raise Failure(f"the stream ended after {len(logprobs)} tokens, with the finish reason {finish_reason}")
    return Answer(logprobs, cancelled=False)


async def _send(server: Server, model: str, requests: Iterator[Request], streams: int) -> list[Answer]:
    answers = []

    async def run_stream(client: openai.AsyncOpenAI) -> None:
        for request in requests:
            try:
                answers.append(await _stream(client, model, request))
            except Exception as error:  # A connection that breaks in mid-stream raises the HTTP library's own errors.
                raise Failure(f"{request}: {type(error).__name__}: {error}") from error

    async with (
        openai.AsyncOpenAI(
            base_url=f"http://{HOST}:{server.port}/v1",
            api_key="unused",
            timeout=server.timeout,
            max_retries=0,  # A retry would hide an error.
            http_client=openai.DefaultAsyncHttpxClient(trust_env=False),  # No proxy.
        ) as client,
        asyncio.TaskGroup() as group,
    ):
        for _ in range(streams):
            group.create_task(run_stream(client))
    return answers


def send(server: Server, model: str, requests: Iterable[Request], streams: int) -> list[Answer]:
    """Keep `streams` requests open until all are answered and the server is idle. The first error ends them all."""
    try:
        answers = asyncio.run(_send(server, model, iter(requests), streams))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    server.wait_until_idle()
    return answers
