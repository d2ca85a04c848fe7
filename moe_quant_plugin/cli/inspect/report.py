"""An answer as text, and as the content of a JSON object."""

from typing import Any

from moe_quant_plugin.cli.inspect.answer import Answer
from moe_quant_plugin.cli.inspect.fit import Cards, Fit
from moe_quant_plugin.cli.inspect.weights import RankWeights
from moe_quant_plugin.layers.summary import VLLM, Group


def _size(count: int) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**30 else f"{count / 2**20:,.2f} MiB"


def _ranks(answer: Answer) -> list[RankWeights]:
    """In vLLM's order: stage by stage."""
    return [rank for stage in answer.forecast.weights.by_stage(answer.deployment.pp) for rank in stage]


def _options(cards: Cards | None, answer: Answer) -> str:
    if cards is None:
        return "no number is enough"
    options = [f"--tp {cards.tp}"] + [f"--pp {cards.pp}"] * (cards.pp > 1)
    options += ["--enable-expert-parallel"] * (answer.deployment.expert_parallel and cards.tp > 1)
    return f"{cards.total} ({' '.join(options)})"


def _fit_lines(answer: Answer, fit: Fit) -> list[str]:
    deployment, context = answer.deployment, fit.cache.context
    cards = f"{deployment.tp * deployment.pp} x {deployment.product.name if deployment.product else 'GPU'}"
    cards += f" of {_size(fit.memory)}"
    tokens = int(float(f"{fit.tokens:.3g}"))  # an estimate deserves no more digits
    if fit.fits:
        lines = [f"Fits on {cards}, with about {tokens:,} tokens of KV cache"]
        if not fit.holds(context):
            lines.append(f"  That is less than the context of {context:,} tokens, so serve with --max-model-len auto")
    elif fit.weight_bytes > fit.memory:
        lines = [f"Does not fit on {cards}: the weights alone are {_size(fit.weight_bytes - fit.memory)} too large"]
    elif not fit.can_load:
        lines = [f"Does not fit on {cards}: the weights do, but not with a layer in 16 bits while they load"]
    else:
        lines = [f"Does not fit on {cards}: the weights do, but not with {fit.least_tokens:,} tokens of KV cache"]
    lines.append(f"  An estimated {_size(fit.reserve_bytes)} a card go to activations, CUDA and vLLM's margin")
    fewest = f"Fewest cards: {_options(answer.fewest, answer)}"
    if answer.fewest_for_context != answer.fewest:
        fewest += f"; for the full context of {context:,} tokens, {_options(answer.fewest_for_context, answer)}"
    return [*lines, fewest]


def as_lines(answer: Answer) -> list[str]:
    forecast, deployment, ranks = answer.forecast, answer.deployment, _ranks(answer)
    policy, fullest = forecast.policy, max(ranks, key=lambda rank: rank.total)
    where = "the fullest rank" if len(set(ranks)) > 1 else "each rank"
    parallel = [f"TP {deployment.tp}"] + [f"PP {deployment.pp}"] * (deployment.pp > 1)
    parallel += ["expert parallelism"] * deployment.expert_parallel
    unasked = ["To learn whether that fits, add --card or --memory"]
    loading = [f"  While they load, one layer in 16 bits takes up to {_size(forecast.loading_bytes)} more"]
    return [
        f"{forecast.dialect} checkpoint on {policy.card}, {policy.dtype_name} activations, {', '.join(parallel)}",
        *(f"  {line}" for line in forecast.summary.lines()),
        f"Weights on {where}: {_size(fullest.total)} ({_size(fullest.packed)} packed, {_size(fullest.other)} other)",
        *(loading if forecast.loading_bytes else ()),
        *(_fit_lines(answer, answer.fit) if answer.fit else unasked),
        *(f"Note: {caveat}" for caveat in answer.caveats),
    ]


def _group(group: Group, names: list[str]) -> dict[str, Any]:
    """Only quantized layers on vLLM's kernels have a `reason`."""
    return {key: value for key, value in group._asdict().items() if key != "reason" or value} | {"names": names}


def _fit_object(answer: Answer, fit: Fit) -> dict[str, Any]:
    def cards(found: Cards | None) -> dict[str, int] | None:
        return {"cards": found.total, **found._asdict()} if found else None

    return {
        "fits": fit.fits,
        "card": answer.deployment.product.name if answer.deployment.product else None,
        "memory_bytes": fit.memory,
        "reserve_bytes": fit.reserve_bytes,
        "kv_cache_tokens": fit.tokens,
        "context_tokens": fit.cache.context,
        "fewest_cards": cards(answer.fewest),
        "fewest_cards_for_context": cards(answer.fewest_for_context),
    }


def as_object(answer: Answer) -> dict[str, Any]:
    forecast = answer.forecast
    layers = [_group(group, names) for group, names in forecast.summary.groups.items()]
    layers.sort(key=lambda group: group["kernel"] == VLLM)
    return {
        "dialect": forecast.dialect,
        "arch": f"sm{forecast.policy.arch}",
        "dtype": forecast.policy.dtype_name,
        "architecture": {"name": answer.support.name, "in_vllm": answer.support.in_vllm},
        "layers": layers,
        "notes": [{"note": note, "names": names} for note, names in forecast.summary.notes.items()],
        "remarks": forecast.summary.remarks + answer.caveats,
        "ranks": [{"packed_bytes": rank.packed, "weight_bytes": rank.total} for rank in _ranks(answer)],
        "loading_bytes": forecast.loading_bytes,
        "fit": _fit_object(answer, answer.fit) if answer.fit else None,
    }
