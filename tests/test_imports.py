"""Imports go one way: from later stages of the package to earlier ones, and never in a circle.

Imports inside functions count too, so they cannot hide a cycle. Those under TYPE_CHECKING never run, and do not count.
"""

import ast
import graphlib
from pathlib import Path

import pytest

PACKAGE = "moe_quant_plugin"
ROOT = Path(__file__).parents[1] / PACKAGE

# A stage may import itself and those before it.
STAGES = ("plain_text", "formats", "settings", "kernels", "runtime", "ops", "loading", "layers", "plugin", "cli")
APART = "testing"  # it writes checkpoints with known results, so it must share no code with what reads them
MAY_IMPORT_VLLM = {"layers", "plugin", APART}
# `moe-quant compare` runs vLLM in its workers, and only these modules of it may import that.
COMPARE = f"{PACKAGE}.cli.compare"
COMPARES_WORKERS = {
    f"{COMPARE}.{name}" for name in ("compat", "engine_args", "engine_job", "layer_job", "preflight", "single_layers")
}
CPU_ENGINE = f"{COMPARE}.command", f"{PACKAGE}.{APART}.cpu"  # the one import of `testing`, for want of a GPU


def module_name(path: Path) -> str:
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


def stage(module: str) -> str:
    return module.split(".")[1]


class WithoutTypeChecking(ast.NodeTransformer):
    def visit_If(self, node: ast.If) -> ast.AST | list[ast.stmt]:
        return node.orelse if ast.unparse(node.test) == "TYPE_CHECKING" else self.generic_visit(node)


def imported_by(source: str, modules: set[str]) -> set[str]:
    """`from a import b` names the module a.b if there is one, and else a."""
    found = set()
    for node in ast.walk(WithoutTypeChecking().visit(ast.parse(source))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            found |= {name if (name := f"{node.module}.{one.name}") in modules else node.module for one in node.names}
    return found


def against_the_flow(graph: dict[str, set[str]]) -> list[tuple[str, str]]:
    def is_allowed(importer: str, imported: str) -> bool:
        if APART in (importer, imported):
            return importer == imported
        return STAGES.index(imported) <= STAGES.index(importer)

    pairs = ((module, name) for module, names in graph.items() for name in names if name in graph)
    pairs = (pair for pair in pairs if pair != CPU_ENGINE)
    return sorted(pair for pair in pairs if not is_allowed(*map(stage, pair)))


@pytest.fixture(scope="module")
def graph() -> dict[str, set[str]]:
    """What each module imports."""
    sources = {module_name(path): path.read_text() for path in ROOT.rglob("*.py") if path != ROOT / "__init__.py"}
    return {module: imported_by(source, set(sources)) for module, source in sources.items()}


def test_every_module_belongs_to_a_stage_and_few_lie_at_the_top(graph):
    assert set(map(stage, graph)) == {*STAGES, APART}
    assert len(list(ROOT.glob("*.py"))) <= 5


def test_no_stage_imports_a_later_one(graph):
    assert against_the_flow(graph) == []


def test_no_modules_import_each_other_in_a_circle(graph):
    order = list(graphlib.TopologicalSorter(graph).static_order())  # or a CycleError names the modules
    assert order.index(f"{PACKAGE}.formats.layout") < order.index(f"{PACKAGE}.ops.launches")


def test_only_the_layers_the_entry_point_and_compares_workers_import_vllm(graph):
    importers = {module for module, names in graph.items() if any(n.split(".")[0] == "vllm" for n in names)}
    assert {module for module in importers if stage(module) not in MAY_IMPORT_VLLM} == COMPARES_WORKERS
    assert "layers" in map(stage, importers)


def test_compares_own_process_imports_none_of_its_workers_modules(graph):
    in_parent = (module for module in graph if stage(module) == "cli" and module not in COMPARES_WORKERS)
    assert [module for module in in_parent if graph[module] & COMPARES_WORKERS] == []


def test_an_import_against_the_flow_is_found_even_inside_a_function(graph):
    module, source = f"{PACKAGE}.kernels.costs", f"def late():\n    from {PACKAGE}.runtime import gpu"
    spoiled = graph | {module: imported_by(source, set(graph))}
    assert against_the_flow(spoiled) == [(module, f"{PACKAGE}.runtime.gpu")]
