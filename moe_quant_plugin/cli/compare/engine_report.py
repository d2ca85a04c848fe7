"""The table and the verdict of two engines."""

import statistics
from collections.abc import Callable

from moe_quant_plugin.cli.compare.agreement import Agreement, measure_agreement, perplexity
from moe_quant_plugin.cli.compare.report import MISSING, Panel, Report, sentence, show
from moe_quant_plugin.cli.compare.sides import PLUGIN, STOCK, TITLES
from moe_quant_plugin.cli.compare.speedup import MIN_NOISE, Speedup, judge, ratio_of
from moe_quant_plugin.cli.compare.workers import Results
from moe_quant_plugin.cli.compare.workload import Load
from moe_quant_plugin.settings import NAME

_FIGURES = (  # a label, the key, its format and its unit
    ("weights on a GPU, GiB", "weight_bytes", "{:.2f}", 2**30),
    ("GPU memory in use, GiB", "used_bytes", "{:.2f}", 2**30),
    ("KV cache, tokens", "kv_cache_tokens", "{:,.0f}", 1),
    ("start-up, s", "start_seconds", "{:.1f}", 1),
)
_ON_CPU = (
    "There is no GPU, so the plugin ran its plain-torch reference and vLLM ran stand-ins. "
    "These timings say nothing of either's kernels."
)


def summarize(results: Results) -> Report:
    engines, loads = results["engines"], [Load(**load) for load in results["loads"]]
    ours, stock = engines[PLUGIN], engines[STOCK]
    timed = [load for load in loads if all(load.name in engine["loads"] for engine in engines.values())]
    # Without a layer of ours, a ratio would be that of vLLM to itself.
    speedups = {
        load: ratio_of(*(engine["loads"][load.name]["tokens_per_s"] for engine in (ours, stock)))
        for load in (timed if _count_ours(ours) else ())
    }
    has_answers = all(engine.get("answers") for engine in engines.values())
    agreement = measure_agreement(ours["answers"], stock["answers"]) if has_answers else None

    verdict = [_failure(side, engine) for side, engine in engines.items() if "error" in engine]
    verdict += _who_served(ours)
    if results["card"] is None:
        verdict.append(_ON_CPU)
    elif speedups:
        verdict += map(sentence, judge({load.name: speedup for load, speedup in speedups.items()}))
        verdict += _judge_memory(ours, stock)
    verdict += [_judge_answers(agreement)] if agreement else []

    notes = [*results["notes"], *_describe_kernels(engines), *_overfull(engines, loads)]
    if speedups:
        notes.append("~ marks a speed-up within the noise of the repeats")
    panels = [
        Panel(name, points)
        for name, is_prefill in (("decode", False), ("prefill", True))
        if (points := {load.batch: one.ratio for load, one in speedups.items() if load.is_prefill == is_prefill})
    ]
    left = sum(ours.get("kernels", {}).values()) - _count_ours(ours)
    heading = "By batch size" + f", with {left} of the plugin's layers left to vLLM's kernels" * bool(left)
    return Report(
        title=f"{results['model']} on {results['card'] or 'the CPU'}",
        header=["", "stock vLLM", "plugin", "speed-up", "noise"],
        rows=_rows(engines, loads, speedups, agreement),
        labels=1,
        verdict=verdict,
        notes=list(map(sentence, notes)),
        figures={
            "speedups": {load.name: speedup._asdict() for load, speedup in speedups.items()},
            "agreement": agreement and agreement._asdict() | {"is_close": agreement.is_close},
        },
        panels={heading: panels} if panels else {},
        is_complete=not any("error" in engine for engine in engines.values()) and (not agreement or agreement.is_close),
    )


def _count_ours(engine: Results) -> int:
    return engine.get("kernels", {}).get(NAME, 0)


def _rows(
    engines: Results, loads: list[Load], speedups: dict[Load, Speedup], agreement: Agreement | None
) -> list[list[str]]:
    rows = []

    def add(label: str, figure: Callable[[Results], str], speedup: Speedup | None = None) -> None:
        figures = [figure(engines[side]) for side in (STOCK, PLUGIN)]
        if figures != [MISSING, MISSING]:
            rows.append([label, *figures, *([str(speedup), f"{speedup.noise:.0%}"] if speedup else ["", ""])])

    def median(load: Load, key: str, pattern: str) -> Callable[[Results], str]:
        def figure(engine: Results) -> str:
            samples = engine["loads"].get(load.name, {}).get(key)
            return show(samples and statistics.median(samples), pattern)

        return figure

    def plain_figure(key: str, pattern: str, unit: int) -> Callable[[Results], str]:
        return lambda engine: show(engine.get(key), pattern, unit)

    for load in loads:
        add(f"{load.name}: tokens/s", median(load, "tokens_per_s", "{:,.0f}"), speedups.get(load))
    for load in loads:
        add(f"{load.name}: ms {'in all' if load.is_prefill else 'a token'}", median(load, "latency_ms", "{:,.2f}"))
    for label, key, pattern, unit in _FIGURES:
        add(label, plain_figure(key, pattern, unit))
    add("perplexity", lambda engine: show(perplexity(engine["answers"]) if engine.get("answers") else None, "{:.3f}"))
    if agreement:
        beside_stock = {
            "log-probability difference, mean": f"{agreement.mean_difference:.4f}",
            "log-probability difference, largest": f"{agreement.max_difference:.4f}",
            "log-probability difference in decode, mean": f"{agreement.greedy_difference:.4f}",
            "same most likely token": f"{agreement.same_top:.1%}",
            "same greedy tokens, up to a difference": f"{agreement.same_greedy_tokens} of {agreement.greedy_tokens}",
        }
        rows += [[label, "", figure, "", ""] for label, figure in beside_stock.items()]
    return rows


def _failure(side: str, engine: Results) -> str:
    text = sentence(f"{TITLES[side]} failed at {engine['failed_at']}: {engine['error']}")
    return f"{text} {sentence('A rank logged: ' + engine['first_error'])}" if "first_error" in engine else text


def _who_served(ours: Results) -> list[str]:
    """Only if any time in the plugin's column is that of vLLM's kernels."""
    if "kernels" not in ours:
        return []
    served, total = _count_ours(ours), sum(ours["kernels"].values())
    reasons = [sentence(f"The plugin's log says: {reason}") for reason in ours.get("left_to_vllm", ())]
    if not served:
        return ["The plugin served no layer. Both engines ran vLLM's kernels, so no difference is ours.", *reasons]
    if served < total:
        left = f"{total - served} of {total} quantized layers"
        return [f"The plugin left {left} to vLLM's kernels, whose time its column includes.", *reasons]
    return []


def _describe_kernels(engines: Results) -> list[str]:
    return [
        f"Quantized layers, {side}: " + ", ".join(f"{count} on {kernel}" for kernel, count in kernels.items())
        for side in (STOCK, PLUGIN)
        if (kernels := engines[side].get("kernels"))
    ]


def _overfull(engines: Results, loads: list[Load]) -> list[str]:
    return [
        f"{TITLES[side]} has too small a KV cache for {load.name}, and served that load in parts"
        for side, engine in engines.items()
        for load in loads
        if load.name in engine["loads"]
        and 0 < (engine["kv_cache_tokens"] or 0) < load.batch * (load.prompt_tokens + load.new_tokens - 1)
    ]


def _judge_memory(ours: Results, stock: Results) -> list[str]:
    tokens = {PLUGIN: ours["kv_cache_tokens"], STOCK: stock["kv_cache_tokens"]}
    if not all(tokens.values()) or (gain := max(tokens.values()) / min(tokens.values()) - 1) <= MIN_NOISE:
        return []
    return [f"{TITLES[max(tokens, key=tokens.__getitem__)]} has room for {gain:.0%} more tokens of KV cache."]


def _judge_answers(agreement: Agreement) -> str:
    figures = (
        f"over {agreement.tokens:,} tokens, log-probabilities differ by {agreement.mean_difference:.3f} on average "
        f"({agreement.greedy_difference:.3f} in decode), and the most likely token is the same at "
        f"{agreement.same_top:.1%}"
    )
    if agreement.is_close:
        return f"The answers agree: {figures}."
    return f"THE ANSWERS DIFFER: {figures}. The engine with the higher perplexity is the likelier to be wrong."
