"""All that `moe-quant inspect` finds out about one checkpoint on one kind of card."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from moe_quant_plugin.cli.inspect import bare_config
from moe_quant_plugin.cli.inspect.fit import Cards, Fit, Search
from moe_quant_plugin.cli.inspect.forecast import Forecast
from moe_quant_plugin.cli.inspect.products import TIMED, Product
from moe_quant_plugin.cli.inspect.registry import Support, find_support
from moe_quant_plugin.layers.policy import Policy
from moe_quant_plugin.layers.summary import VLLM
from moe_quant_plugin.loading.checkpoint import Checkpoint

if TYPE_CHECKING:
    from moe_quant_plugin.layers.online.request import Request


class Deployment(NamedTuple):
    """`memory` is each card's, in bytes. Without it, whether the model fits is not asked."""

    tp: int = 1
    pp: int = 1
    expert_parallel: bool = False
    product: Product | None = None
    memory: int | None = None


@dataclass
class Answer:
    """`fewest` and `fewest_for_context` come with `fit`, and are None if no number of cards would do."""

    deployment: Deployment
    forecast: Forecast
    support: Support
    caveats: list[str] = field(default_factory=list)
    fit: Fit | None = None
    fewest: Cards | None = None
    fewest_for_context: Cards | None = None


def examine(
    checkpoint: Checkpoint,
    policy: Policy,
    deployment: Deployment,
    files: Sequence[Path] = (),
    request: "Request | None" = None,
) -> Answer:
    """Raises what a load would raise. A model that is merely too large is an answer."""
    support, is_bare = find_support(checkpoint.model), not checkpoint.modules
    if is_bare:
        checkpoint = bare_config.with_declared_headers(checkpoint, policy.dtype)

    def forecast_for(tp: int) -> Forecast:
        return Forecast(checkpoint, policy, tp, files, expert_parallel=deployment.expert_parallel, request=request)

    forecast = forecast_for(deployment.tp)
    answer = Answer(deployment, forecast, support, list(forecast.caveats))
    if is_bare:
        answer.caveats.append(bare_config.caveat(forecast.model))
    if support.caveat:
        answer.caveats.append(support.caveat)
    if deployment.expert_parallel and deployment.tp == 1:
        answer.caveats.append("--enable-expert-parallel changes nothing at --tp 1")
    if deployment.memory is not None:
        fit = answer.fit = Fit(forecast, deployment.pp, deployment.memory)
        search = Search(forecast, forecast_for, deployment.memory)
        answer.fewest = search.fewest_cards(fit.least_tokens)
        answer.fewest_for_context = answer.fewest and search.fewest_cards(fit.cache.context)
        answer.caveats += fit.cache.caveats
    is_timed = deployment.product in TIMED if deployment.product else policy.arch == TIMED[0].arch
    if not is_timed and any(group.kernel != VLLM for group in forecast.summary.groups):
        answer.caveats.append(f"Speed on this card is unmeasured: moe_quant's figures are from an {TIMED[0].name}")
    return answer
