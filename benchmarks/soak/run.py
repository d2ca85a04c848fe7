"""The course of a soak, and its verdict."""

import json
import time
from dataclasses import dataclass, field
from typing import Any

from benchmarks.soak.load import Request, Traffic, send
from benchmarks.soak.server import Failure, Server

ROUNDS = 10
_PROBE_TOKENS = 8  # Less than a block of the KV cache, so that prefix caching cannot change how it is computed.


def _option(default: float, help: str) -> Any:
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True)
class Plan:
    requests: int = _option(5000, "how many requests follow the warm-up")
    streams: int = _option(64, "how many are open at once")
    warm_up: int = _option(500, "how many mixed requests come before memory is first measured")
    max_prompt: int = _option(1024, "the longest prompt, in tokens")
    max_tokens: int = _option(256, "the longest answer, in tokens")
    cancel_share: float = _option(0.1, "the share of requests on which the client hangs up")
    max_growth: float = _option(64.0, "MiB by which resident memory, and each GPU's, may grow after the warm-up")
    traffic_seed: int = _option(0, "decides the requests")

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            least = 1 if name in ("requests", "streams", "max_prompt", "max_tokens") else 0
            if not value >= least:
                raise ValueError(f"--{name.replace('_', '-')} must be at least {least}; got {value}")
        if self.cancel_share > 1:
            raise ValueError(f"--cancel-share must be at most 1; got {self.cancel_share}")


def soak(server: Server, plan: Plan) -> None:
    """Print the progress, and raise `Failure` at the first thing that is wrong."""
    card = json.loads(server.get("/v1/models"))["data"][0]
    model, room = card["id"], card["max_model_len"]
    if plan.max_prompt + plan.max_tokens > room:
        raise Failure(f"the model takes {room} tokens; lower --max-prompt or --max-tokens, or raise --max-model-len")
    traffic = Traffic(plan.traffic_seed, plan.max_prompt, plan.max_tokens, plan.cancel_share)
    probe = Request(traffic.prompt(min(_PROBE_TOKENS, plan.max_prompt)), min(_PROBE_TOKENS, plan.max_tokens))
    (first_answer,) = send(server, model, [probe], 1)

    # Allocators keep what they once needed, so the warm-up includes the heaviest load that can follow.
    send(server, model, [*traffic.largest(plan.streams), *traffic.mixed(plan.warm_up)], plan.streams)
    baseline = server.memory()
    print("After the warm-up:", ", ".join(f"{kind} {size:.0f} MiB" for kind, size in baseline.items()), flush=True)

    start, done, cancelled, tokens = time.monotonic(), 0, 0, 0
    # Rounds shorter than this would seldom have all streams open.
    rounds = max(1, min(ROUNDS, plan.requests // (4 * plan.streams)))
    for number in range(1, rounds + 1):
        answers = send(server, model, traffic.mixed(plan.requests * number // rounds - done), plan.streams)
        done += len(answers)
        cancelled += sum(answer.cancelled for answer in answers)
        tokens += sum(len(answer.logprobs) for answer in answers)
        growth = {kind: size - baseline[kind] for kind, size in server.memory().items()}
        changes = ", ".join(f"{kind} {size:+.1f} MiB" for kind, size in growth.items())
        seconds = time.monotonic() - start
        print(f"{done} requests, {cancelled} cancelled, {tokens} tokens, {seconds:.0f} s: {changes}", flush=True)
        for kind, size in growth.items():
            if size > plan.max_growth:
                raise Failure(f"{kind} memory grew by {size:.1f} MiB, and --max-growth is {plan.max_growth:g}")
        (answer,) = send(server, model, [probe], 1)
        if answer != first_answer:
            raise Failure(f"the idle server gave {first_answer.logprobs} at first, and now gives {answer.logprobs}")
