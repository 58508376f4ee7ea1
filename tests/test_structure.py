"""The rules of the design that a program can hold. docs/code.md explains them."""

import ast
import graphlib
import re
from collections import Counter

import pytest
from programs import ROOT

import veritune as vt

# Each imports only those before it.
TUNER = ["failures", "budget", "compilers", "declare", "scope", "lookup", "checking", "timing", "search"]
TUNER += ["processes", "jobs", "autotune", "engines", "service", "cli"]
LAYERS = ["veritune.storage", *(f"veritune.tuner.{name}" for name in TUNER), "veritune.kernels"]

MODULES = {
    ".".join(["veritune", *path.relative_to(ROOT).with_suffix("").parts]).removesuffix(
        ".__init__"
    ): ast.parse(path.read_text())
    for folder in ("storage", "tuner", "kernels")
    for path in (ROOT / folder).rglob("*.py")
}


def within(module, *packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def imports(module):
    """The modules that it imports: at its top, inside functions, or only for type checking."""
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def importers_of(*packages):
    return {module for module in MODULES if any(within(name, *packages) for name in imports(module))}


def classes(module):
    return [node for node in ast.walk(MODULES[module]) if isinstance(node, ast.ClassDef)]


def test_every_module_is_in_a_layer():
    assert [module for module in MODULES if not within(module, *LAYERS)] == ["veritune.tuner"]


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    later = LAYERS[LAYERS.index(layer) + 1 :]
    assert {module for module in importers_of(*later) if within(module, layer)} == set()


@pytest.mark.slow
def test_there_are_no_import_cycles_not_even_inside_functions():
    graph = {module: {name for name in imports(module) if name in MODULES} for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_storage_and_the_search_know_nothing_of_torch():
    importers = importers_of("torch", "triton")
    assert {
        module for module in importers if within(module, "veritune.storage", "veritune.tuner.search")
    } == set()


@pytest.mark.slow
def test_only_its_compiler_the_autotune_adapter_and_kernels_know_triton():
    allowed = "veritune.tuner.compilers", "veritune.tuner.autotune", "veritune.kernels"
    importers = importers_of("triton", "veritune.tuner.compilers.triton")
    assert {module for module in importers if not within(module, *allowed)} == set()


def test_built_in_kernels_use_the_public_interface_alone():
    importers = importers_of("veritune.tuner", "veritune.storage")
    assert {module for module in importers if within(module, "veritune.kernels")} == set()


def test_the_engines_reach_the_rest_of_the_tuner_through_the_public_interface_alone():
    used = {
        name for module in MODULES if within(module, "veritune.tuner.engines") for name in imports(module)
    }
    assert {
        n for n in used if within(n, "veritune.tuner") and not within(n, "veritune.tuner.engines")
    } == set()


@pytest.mark.slow
def test_every_class_has_a_docstring():
    assert [node.name for module in MODULES for node in classes(module) if not ast.get_docstring(node)] == []


@pytest.mark.slow
def test_a_class_name_has_one_meaning():
    # A built-in kernel's class names are in its fingerprint, so renaming one would make its entries stale.
    names = Counter(node.name for m in MODULES if not within(m, "veritune.kernels") for node in classes(m))
    assert [name for name, count in names.items() if count > 1] == []


def test_every_public_name_loads_and_has_a_docstring():
    # A dataclass with none gets its signature as one.
    docstrings = {name: getattr(vt, name).__doc__ or f"{name}(" for name in vt.__all__}
    assert [name for name, text in docstrings.items() if text.startswith(f"{name}(")] == []


def test_the_public_names_are_those_of_the_manual():
    listed = re.findall(r"`vt\.(\w+)`", (ROOT / "docs" / "python.md").read_text())
    assert sorted(listed) == sorted(vt.__all__)
