"""Each package declares what it imports, and no more."""

import ast
import sys
from importlib.metadata import packages_distributions

import pytest
from packaging.utils import canonicalize_name

from diffusion_core.versions import DISTRIBUTIONS, installed_version

from .projects import PROJECTS

each_project = pytest.mark.parametrize("project", PROJECTS, ids=lambda project: project.name)


def nodes(project):
    for path in project.source.rglob("*.py"):
        yield from ast.walk(ast.parse(path.read_bytes()))


def imported(project):
    for node in nodes(project):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module


def names(requirements):
    return {canonicalize_name(each.name) for each in requirements}


@pytest.fixture(scope="module")
def distribution_of():
    known = {module: owners[0] for module, owners in packages_distributions().items()} | DISTRIBUTIONS
    return lambda module: canonicalize_name(known.get(top := module.partition(".")[0], top))


@each_project
def test_the_dependencies_are_what_is_imported(project, distribution_of):
    outside = {name.partition(".")[0] for name in imported(project)} - sys.stdlib_module_names
    assert set(map(distribution_of, outside)) - {project.name} == names(project.needs)


@each_project
def test_each_install_line_names_an_extra_that_has_the_module(project, distribution_of):
    for node in nodes(project):
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "import_extra":
            module, folder, extra = map(ast.literal_eval, node.args)
            assert folder == project.source.parents[1].name
            assert distribution_of(module) in names(project.extras[extra])


@each_project
def test_the_siblings_in_this_checkout_are_in_range(project):
    versions = {name: installed_version(module) for module, name in DISTRIBUTIONS.items()}
    for needed in project.needs:
        if needed.name in versions:
            assert needed.specifier.contains(versions[needed.name], prereleases=True), needed
