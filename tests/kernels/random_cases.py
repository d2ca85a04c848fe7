"""One random call for each seed: its op, format, slice, sizes, strides and routing. The dispatcher picks kernels."""

import math
import random
from dataclasses import dataclass, replace

import torch

import grouped_runs
import quantized_runs
from kernel_runs import Layer, randn, route
from matrices import BF16, FP16, FP32, Scheme, fp8_rows, random_fp4
from moe_quant_plugin import ops
from moe_quant_plugin.kernels import cards

MOST_PRODUCTS = 2**26  # of a typical GEMM at most, which keeps the reference and the host build quick
MOST_WEIGHTS = 2**20
ACTIVATIONS = (
    (ops.Activation("silu", limit=1.5, alpha=1.702, beta=1), True),
    (ops.Activation("gelu"), True),
    (ops.Activation("gelu_tanh", limit=1), True),
    (ops.Activation("silu_capped", limit=0.7), True),
    (ops.Activation("situ", limit=2, alpha=0.8), True),
    (ops.Activation("relu2", limit=2), False),
    (ops.Activation("gelu"), False),
)
ROUTINGS = ("even", "even", "skewed", "one expert", "repeated", "padded", "nowhere")
VIEWS = ("contiguous", "contiguous", "wider rows", "odd start", "transposed")


def size(rng, most, unit=1, large=False):
    """Up to about `most`, with every order of magnitude as likely, and often next to a tile's edge."""
    top = math.log2(max(1, most / unit))
    count = round(2 ** rng.uniform(max(0, top - 2) if large else 0, top)) * unit
    if unit == 1 and count > 8 and rng.random() < 0.3:
        return 2 ** round(math.log2(count)) + rng.choice((-1, 0, 1))
    return count


def width(rng, most, large=False):
    """Models' sizes are nearly always multiples of 8, and often of more."""
    return size(rng, most, rng.choice((1, 8, 8, 32, 64, 128)), large)


def draw_format(rng, arch):
    """A scheme that the card runs, the type that its activations may be rounded to, and whether to draw large sizes."""
    row = cards.architecture(arch)
    kind = rng.choice(["int4", "int4"] + [kind.value for kind in row.weights])
    dtype, activations = rng.choice(row.dtypes), "16bit"
    if kind in ("nvfp4", "mxfp4", "mxfp8"):
        scheme = Scheme(kind, dtype, 16 if kind == "nvfp4" else 32, unruly=rng.random() < 0.15)
    elif kind == "fp8":
        group = rng.choice((None, 128, 128))
        scheme = Scheme(kind, dtype, group, scale_dtype=FP32, block_rows=rng.choice((1, 128, 128)))
    else:
        group, scale_dtype = rng.choice((None, 32, 64, 128, 128, 256)), rng.choice((None, None, None, FP16, BF16, FP32))
        scheme = Scheme(kind, dtype, group, zeros=rng.random() < 0.5, scale_dtype=scale_dtype)
    if kind != "nvfp4" and rng.random() < 0.5:
        activations = "int8" if kind == "int8" or (kind == "int4" and rng.random() < 0.6) else "fp8"
    return scheme, activations, rng.random() < (0.15 if activations == "16bit" else 0.8)  # only large calls round


def draw_slice(rng, scheme):
    """The scheme as one rank of several may get it: from inside a group on, or in activation order."""
    choice = rng.random()
    if scheme.group is None or choice < 0.65:
        return scheme
    if choice < 0.8 and scheme.kind in ("int4", "int8"):
        return replace(scheme, shuffled=True)
    return replace(scheme, offset=rng.randrange(0, scheme.group, rng.choice((1, 8, 8, 32))))


def tokens_as(view, tokens, columns, dtype, seed):
    """Rows of several magnitudes, with NaN in whatever lies between them."""
    x = (randn(tokens, columns, dtype=FP32, seed=seed) * 2.0 ** (1 - torch.arange(tokens)[:, None] % 5)).to(dtype)
    if view == "transposed":
        return x.T.contiguous().T
    before, after = {"contiguous": (0, 0), "wider rows": (8, 16), "odd start": (3, 5)}[view]
    return torch.nn.functional.pad(x, (before, after), value=torch.nan)[:, before : before + columns]


@dataclass(frozen=True)
class LinearCase:
    scheme: Scheme
    activations: str
    accumulation: str
    tokens: int
    rows: int
    columns: int
    has_bias: bool
    view: str

    @staticmethod
    def draw(rng, arch):
        scheme, activations, large = draw_format(rng, arch)
        rows = width(rng, 512 if large else 2048, large)
        columns = width(rng, min(8192, MOST_WEIGHTS // rows), large)
        tokens = size(rng, min(4096, (1 + 3 * large) * MOST_PRODUCTS // (max(64, rows) * max(64, columns))), 1, large)
        tokens = rng.randint(1, 4) if scheme.kind == "fp8" and not large and rng.random() < 0.5 else tokens
        rounding = "16bit" if scheme.kind == "mxfp4" else activations, rng.choice(("auto", "auto", "fp32"))
        extras = rng.random() < 0.5, rng.choice(VIEWS)
        return LinearCase(draw_slice(rng, scheme), *rounding, tokens, rows, columns, *extras)

    def check(self, device, seed):
        dtype, (matrix, weights) = self.scheme.dtype, self.scheme.random(1, self.rows, self.columns, seed)
        options = {"activations": self.activations, "accumulation": self.accumulation}
        packed = ops.pack(matrix, dtype, cuda_core_gemm=("on", "auto", "off")[seed % 3], **options)
        x = tokens_as(self.view, self.tokens, self.columns, dtype, seed)
        bias = randn(self.rows, dtype=dtype, seed=seed + 1) if self.has_bias else None
        quantized_runs.check_linear(device, x, packed, weights[0], bias, roundings=self.scheme.roundings)


@dataclass(frozen=True)
class MoeCase:
    w13: Scheme
    w2: Scheme
    activations: str
    activation: ops.Activation
    gated: bool
    tokens: int
    hidden: int
    width: int
    experts: int
    ranks: int  # of expert parallelism
    top_k: int
    routing: str
    has_bias: bool
    weight_on_input: bool
    view: str

    @staticmethod
    def draw(rng, arch):
        scheme, activations, large = draw_format(rng, arch)
        w13, w2 = draw_slice(rng, scheme) if rng.random() < 0.4 else scheme, draw_slice(rng, scheme)
        function = rng.choice(ACTIVATIONS) if rng.random() < 0.25 else (ops.Activation(), True)
        hidden, inner = width(rng, 1024, large), width(rng, 512, large)
        weights = 2 * max(32, inner) * max(64, hidden)
        experts, ranks = size(rng, MOST_WEIGHTS // weights + 2), rng.choice((1, 1, 2, 8))
        top_k = min(size(rng, rng.choice((8, 8, 64))), experts * ranks, 64)
        tokens = size(rng, min(4096, (1 + large) * MOST_PRODUCTS // (weights * top_k)), 1, large)
        extras = rng.choice(ROUTINGS), rng.random() < 0.4, rng.random() < 0.2, rng.choice(VIEWS)
        return MoeCase(w13, w2, activations, *function, tokens, hidden, inner, experts, ranks, top_k, *extras)

    def route(self, generator, seed):
        known = self.experts * self.ranks
        weights, ids = route(self.tokens, known, self.top_k, seed)
        odds = torch.rand(ids.shape, generator=generator)
        if self.routing == "skewed":
            ids = (odds**4 * known).int()
        elif self.routing == "one expert":
            ids[:, 0] = ids[0, 0].item()
        elif self.routing == "repeated":
            ids[::2] = ids[::2, :1].clone()
        elif self.routing == "padded":
            ids[odds < 0.2], ids[odds > 0.9], ids[self.tokens // 2 :: 3] = -1, known, -1
        elif self.routing == "nowhere":
            ids[1:] = -1
        return weights.masked_fill(ids < 0, torch.nan), ids

    def check(self, device, seed):
        generator, expert_map = torch.Generator().manual_seed(seed), None
        if self.ranks > 1:
            places = torch.randperm(self.experts * self.ranks, generator=generator).int()
            expert_map = places.masked_fill(places >= self.experts, -1)
        options = {name: getattr(self, name) for name in ("activations", "activation", "gated", "weight_on_input")}
        options |= {"has_bias": self.has_bias, "expert_map": expert_map, "seed": seed}
        layer = Layer.random(self.w13, self.experts, self.hidden, self.width, **options)
        layer.w2 = self.w2.random(self.experts, self.hidden, self.width, seed + 1)
        weights, ids = self.route(generator, seed)
        x = tokens_as(self.view, self.tokens, self.hidden, layer.dtype, seed)
        x[(ids < 0).all(1)] = torch.nan
        quantized_runs.check_moe(device, layer, x, weights, ids)


@dataclass(frozen=True)
class GroupedCase:
    form: str
    scale: str
    groups: int
    tokens: int  # of the fullest group, at most
    expected_rows: int
    rows: int
    columns: int
    transposed_scales: bool

    @staticmethod
    def draw(rng, arch):
        form = rng.choice(("masked", "masked", "aligned", "unaligned", "shuffled"))
        rows, columns = width(rng, 512), size(rng, 2048, 128)
        weights = max(64, rows) * columns
        groups = size(rng, min(40, MOST_WEIGHTS // weights + 1))
        tokens = size(rng, min(600, MOST_PRODUCTS // (weights * groups)))
        expected_rows = size(rng, 256) if form == "masked" else 128
        scale = rng.choice(("fp32", "fp32", "e8m0", "e8m0", "wide e8m0"))
        return GroupedCase(form, scale, groups, tokens, expected_rows, rows, columns, rng.random() < 0.5)

    def check(self, device, seed):
        generator, groups, exponents = torch.Generator().manual_seed(seed), torch.arange(self.groups), None
        if self.scale == "wide e8m0":
            exponents = torch.randint(85, 123, (self.groups, self.rows, self.columns // 32), generator=generator)
        codes, scales, weights = random_fp4(self.groups, self.rows, self.columns, self.scale, exponents=exponents)
        counts = torch.randint(-self.tokens // 3, self.tokens * 4 // 3 + 2, groups.shape, generator=generator)
        if self.form == "masked":
            ids, index = torch.where(torch.arange(self.tokens) < counts[:, None], groups[:, None], -1), counts
        else:
            counts = counts.clamp(0, self.tokens)
            step = 128 if self.form == "aligned" else 1
            places = [torch.arange(-(-count // step) * step) < count for count in counts.tolist()]
            ids = torch.cat([torch.where(used, group, -1) for group, used in enumerate(places)])
            index = ids = ids[torch.randperm(len(ids), generator=generator)] if self.form == "shuffled" else ids
        a, a_scales, x = (t.unflatten(0, ids.shape) for t in fp8_rows(ids.numel(), self.columns))
        a_scales[ids < 0] = torch.nan
        a_scales = a_scales.mT.contiguous().mT if self.transposed_scales else a_scales
        packed = ops.pack_fp8_fp4(codes, scales)
        out = grouped_runs.run(device, a, a_scales, packed, index.int(), expected_rows=self.expected_rows)
        grouped_runs.check(out, x, weights, ids)


def draw(seed, card=None):
    """A case, and the card to plan it for: `card`, or else any. Few SMs make small cases get large tiles."""
    rng = random.Random(seed)
    any_card = cards.ARCHITECTURES[rng.choice((75, 75, 80, 86, 89, 90, 90, 90, 90, 90, 100, 120))].card
    card = card or any_card
    card = replace(card, sms=rng.choice((1, 2, 5, card.sms)))
    kinds = [LinearCase] * 2 + [MoeCase] * 3 + [GroupedCase] * cards.architecture(card.arch).has_wgmma
    return rng.choice(kinds).draw(rng, card.arch), card
