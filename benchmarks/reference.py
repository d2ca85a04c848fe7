"""A layer's random weights and routing, the output that they must give in plain FP32 torch, and the check of it."""

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.catalog import SKEW, SKEWED, Row
from benchmarks.weights import Matrix, RandomWeights
from moe_quant_plugin.cli.compare.shapes import Experts, Linear

# Limits on a layer's relative error, by its activations' type. In a torch emulation, an expert's worst token
# is up to 0.01 off in BF16, 0.08 with FP8 activations, and 0.11 if the weights are requantized too, as DeepGEMM's are.
ERROR_LIMITS = {"16bit": 0.03, "fp8": 0.15, "int8": 0.15}
ROUTING_MARGIN = 0.25  # of a logit. Even after a sigmoid, that is several steps of BF16.

_SCORES = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: functional.softplus(logits).sqrt(),
}


class WrongOutput(Exception):
    """An output is too far from the reference."""


def check(got: Tensor, expected: Tensor, limit: float, what: str) -> float:
    """The relative error: the largest, over the tokens, of a token's distance from `expected` over its norm there.

    Taken over the whole tensor, it would hide one wrong token among thousands.
    """
    if got.shape != expected.shape:
        raise WrongOutput(f"{what} has the shape {list(got.shape)}, not {list(expected.shape)}")
    error = ((got.to(expected.dtype) - expected).norm(dim=1) / expected.norm(dim=1)).max().item()
    if not error <= limit:  # NaN fails too
        raise WrongOutput(f"{what} is {error:.3g} from the reference, and the limit is {limit}")
    return float(f"{error:.3g}")


def linear_matrix(row: Row, shape: Linear, dtype: torch.dtype, device: torch.device) -> Matrix:
    return RandomWeights(0, dtype, device).matrix(row.format_name, shape)


def expert_matrices(row: Row, shape: Experts, expert: int, dtype: torch.dtype, device: torch.device) -> list[Matrix]:
    """One expert's gate, up and down projections."""
    weights = RandomWeights(expert, dtype, device)
    up, down = Linear(shape.intermediate, shape.hidden), Linear(shape.hidden, shape.intermediate)
    return [weights.matrix(row.format_name, part, has_bias=shape.is_gpt_oss) for part in (up, up, down)]


def route(shape: Experts, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's renormalized top-k weights, their experts, and a mask of the experts in its chosen groups."""
    router, scores = shape.router, _SCORES[shape.router.scoring](logits.float())
    group_scores = scores.unflatten(1, (router.groups, -1)).topk(2).values.sum(-1)
    best_groups = group_scores.topk(router.top_groups).indices
    eligible = torch.zeros_like(group_scores, dtype=torch.bool).scatter_(1, best_groups, True)
    eligible = eligible.repeat_interleave(shape.experts // router.groups, 1)
    weights, ids = (scores * eligible).topk(shape.top_k)
    return weights / weights.sum(1, keepdim=True), ids, eligible


def random_logits(row: Row, shape: Experts, tokens: int, device: torch.device) -> Tensor:
    """Normal logits, with those of the chosen groups and experts raised so that no router meets a near tie."""
    logits = torch.randn(tokens, shape.experts, dtype=torch.float32, device=device)
    if row.variant == SKEWED:
        logits[:, ::10] += SKEW
    _, ids, eligible = route(shape, logits)
    logits += ROUTING_MARGIN * eligible + torch.zeros_like(logits).scatter_(1, ids, ROUTING_MARGIN)
    return logits if shape.router.has_fp32_logits else logits.to(torch.get_default_dtype())


def expected_output(row: Row, x: Tensor, logits: Tensor | None) -> Tensor:
    shape = row.shape
    if isinstance(shape, Linear):
        return _project(x.float(), linear_matrix(row, shape, x.dtype, x.device))
    assert logits is not None
    weights, ids, _ = route(shape, logits)
    output = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids.unique().tolist():
        tokens, slots = torch.where(ids == expert)
        gate_proj, up_proj, down_proj = expert_matrices(row, shape, expert, x.dtype, x.device)
        gate, up = (_project(x[tokens].float(), matrix) for matrix in (gate_proj, up_proj))
        if shape.is_gpt_oss:
            gate = gate.clamp(max=7)
            activated = gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)
        else:
            activated = functional.silu(gate) * up
        output[tokens] += weights[tokens, slots, None] * _project(activated, down_proj)
    return output


def _project(x: Tensor, matrix: Matrix) -> Tensor:
    return x @ matrix.dequantize().T + matrix.tensors.get("bias", 0)
