"""Runs the jobs of either form of `compare`, and gathers their results as the JSON file has them."""

import argparse
import contextlib
import dataclasses
import math
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from moe_quant_plugin.cli.compare import options, workload
from moe_quant_plugin.cli.compare.shapes import Linear
from moe_quant_plugin.cli.compare.sides import PLUGIN, SIDES, BadOption
from moe_quant_plugin.cli.compare.workers import Job, Results, run_alone, run_wave
from moe_quant_plugin.cli.compare.workload import CPU_SIZES, Sizes, Workload
from moe_quant_plugin.plain_text import plain

_JOBS = "moe_quant_plugin.cli.compare"
# The lines of the plugin's start-up summary that say why quantized layers run on vLLM's kernels.
LEFT_TO_VLLM = re.compile(r"(?:\d+ \w+ layers?: .*, on vLLM's|every layer runs on vLLM's own) kernels, since .*")
_EXCEPTION = re.compile(r"\b[\w.]*(?:Error|Exception): .+")


class Run:
    """One comparison.

    Attributes:
        failed: The jobs that ended with an error, whose logs are worth keeping.
    """

    def __init__(self, arguments: argparse.Namespace, logs: Path) -> None:
        self._arguments, self._logs, self._began = arguments, logs, time.monotonic()
        self._target = arguments.model, options.vllm_words(arguments)
        self.failed: list[Job] = []

    def say(self, text: str) -> None:
        minutes, seconds = divmod(round(time.monotonic() - self._began), 60)
        print(f"{minutes:3}:{seconds:02}  {plain(text)}", file=sys.stderr, flush=True)

    def read_log(self, job: Job) -> str:
        log = job.log(self._logs)
        return log.read_text(errors="replace") if log.exists() else ""

    def _require(self, job: Job, results: Results) -> Results:
        """The results of a step before any engine starts, whose failure leaves nothing to report."""
        if "bad_option" in results:
            raise BadOption(results["bad_option"])
        if "error" in results:
            self.failed.append(job)
            raise ValueError(" ".join(results["error"].removeprefix("ValueError: ").split()))
        return results

    def engines(self, text: str) -> Results:
        job = Job("check", f"{_JOBS}.preflight:check_engines", (*self._target, text))
        self.say("checking the options and the model's config")
        # A download takes as long as it takes.
        with contextlib.closing(run_alone(job, self._logs, [self._arguments.timeout, math.inf])) as steps:
            facts = self._require(job, next(steps))
            work, notes = self._plan(facts)
            if not (facts["is_dummy"] or Path(self._arguments.model).exists()):
                self.say("downloading the weights, unless they are in the cache")
            self._require(job, next(steps))
        return {
            "card": facts["card"],
            "notes": facts["notes"] + notes,
            "loads": [load._asdict() for load in work.prompts],
            "engines": {side: self._engine(side, work) for side in SIDES},
        }

    def _plan(self, facts: Results) -> tuple[Workload, list[str]]:
        arguments, text, max_len = self._arguments, facts["text"], facts["max_model_len"]
        given = {name: value for name in options.SIZES if (value := getattr(arguments, name)) is not None}
        sizes = dataclasses.replace(Sizes() if facts["card"] else CPU_SIZES, **given)
        loads, notes = workload.fit_loads(sizes, set(given), max_model_len=max_len, max_num_seqs=facts["max_num_seqs"])
        notes.append(
            f"Medians of {sizes.repeats} runs, without prefix caching. "
            f"Decode samples {sizes.output_len} tokens after a prompt of {sizes.input_len}"
        )
        if text is None:
            if arguments.text:
                raise BadOption("argument --text: it needs the tokenizer; leave out --skip-tokenizer-init")
            notes.append("Without a tokenizer, the prompts are random tokens and the answers are not compared")
            prompts = {load: workload.random_prompts(load, facts["vocabulary"]) for load in loads}
            return Workload(prompts, sizes.repeats, []), notes
        if len(text) < workload.MIN_TEXT_TOKENS:
            raise BadOption(
                f"the text has {len(text)} tokens; give --text a file of {workload.MIN_TEXT_TOKENS} or more"
            )
        passages = []
        if facts["is_dummy"]:
            notes.append("Each engine has dummy weights of its own, so the answers are not compared")
        else:
            passages = workload.cut_passages(text, facts["start_tokens"], max_len)
            source = f"{arguments.text or 'the built-in text'}, which has {len(text):,}"
            notes.append(f"The answers are to {len(passages)} passages of {len(passages[0])} tokens from {source}")
        return Workload({load: workload.text_prompts(load, text) for load in loads}, sizes.repeats, passages), notes

    def _engine(self, side: str, work: Workload) -> Results:
        names = ["start-up", *(load.name for load in work.prompts), *["the answers"] * bool(work.passages)]
        job = Job(side, f"{_JOBS}.engine_job:measure_engine", (*self._target, side, work), steps=len(names))
        engine: Results = {"loads": {}}
        with contextlib.closing(run_alone(job, self._logs, [self._arguments.timeout] * job.steps)) as steps:
            for number, name in enumerate(names, 1):
                self.say(f"{side}, step {number} of {job.steps}: {name}")
                results = next(steps)
                engine |= results | {"loads": engine["loads"] | results.get("loads", {})}
                if "error" in results:
                    self.say(f"{side} failed")
                    self.failed.append(job)
                    engine |= {"failed_at": name, **_first_error(self.read_log(job), results["error"])}
                    break
        if side == PLUGIN:
            engine["left_to_vllm"] = list(dict.fromkeys(LEFT_TO_VLLM.findall(self.read_log(job))))
        return engine

    def layers(self) -> Results:
        tokens, timeout = sorted(set(self._arguments.tokens or options.TOKENS)), self._arguments.timeout
        job = Job("check", f"{_JOBS}.preflight:check_layers", (*self._target, tokens[-1]), steps=1)
        self.say("checking the options and finding the model's layers")
        with contextlib.closing(run_alone(job, self._logs, [timeout])) as steps:
            facts = self._require(job, next(steps))

        # Experts and linear layers compile in processes of their own. A layer's two sides are timed back to back.
        jobs = [
            Job(
                name=f"{layer.name}:{side}",
                function=f"{_JOBS}.layer_job:measure_layer",
                arguments=(*self._target, side, layer, tokens),
                process=f"{side} {'linear' if isinstance(layer.shape, Linear) else 'experts'}",
            )
            for layer in facts["layers"]
            for side in SIDES
        ]
        timed = self._wave(jobs)
        layers = [
            {"name": layer.name, "count": layer.count, "shape": str(layer.shape), "weights": layer.weights}
            | {side: timed[f"{layer.name}:{side}"] for side in SIDES}
            for layer in facts["layers"]
        ]
        return facts | {"tokens": tokens, "layers": layers}

    def _wave(self, jobs: Sequence[Job]) -> dict[str, Results]:
        def awaiting(job: Job) -> None:
            self.say(f"building {jobs.index(job) + 1} of {len(jobs)}: {job.name}")

        timeout, timed = self._arguments.timeout, {}
        wave = run_wave(jobs, self._logs, build_limit=timeout, timing_limit=timeout, awaiting=awaiting)
        with contextlib.closing(wave):
            for job, results in wave:
                timed[job.name] = results
                self.failed += [job] * ("error" in results)
                self.say(f"{'timed' if results['finished'] else 'FAILED'} {len(timed)} of {len(jobs)}: {job.name}")
        return timed


def _first_error(log: str, error: str) -> Results:
    """When a rank fails, the engine says only that. The cause is then the first exception that a rank logged."""
    found = (_EXCEPTION.search(line) for line in log.splitlines() if "Worker" in line and "ERROR" in line)
    first = next((match[0] for match in found if match), None)
    return {"first_error": first[:1000]} if first and first.partition(": ")[2] not in error else {}
