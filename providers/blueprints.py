"""Lowers a variant, unless the cache has what this compiler made of it.

A kernel is Python, and only running it shows what it reads. So as a rule it is traced, and the cache knows it by its
program. The exception is a shipped kernel in a process that has run none but Turnout's own code: its files then decide
its program, and the cache knows it by those too.
"""

from turnout.dsl.arch import Branch
from turnout.dsl.declarations import Choice
from turnout.dsl.ir.digest import exact_digest
from turnout.dsl.ir.statements import Program
from turnout.dsl.labels import full_label
from turnout.lowering.driver import cache
from turnout.lowering.driver.blueprint import Blueprint
from turnout.providers.origin import COMPILER, installed_digest, is_as_imported

_SHIPPED = (*COMPILER, "__init__.py", "_kernel.py", "kernels", "providers")
"""All that tracing and lowering a shipped kernel runs."""


def blueprint_of(program: Program, choice: Choice) -> Blueprint:
    digest = exact_digest(program)
    key = digest and f"{installed_digest(COMPILER)} {digest}"
    if key and (found := cache.cached_blueprint(key)):
        return Blueprint.from_json(found, program.arch, choice, program.changes)
    from turnout.lowering.driver.build import lower_variant  # A process that the cache serves never loads the passes.

    blueprint = lower_variant(program, choice).blueprint
    if key and is_as_imported(COMPILER):
        cache.keep_blueprint(key, blueprint.to_json())
    return blueprint


def shipped_blueprint(kernel: str, branch: Branch, choice: Choice) -> Blueprint | None:
    """That of a shipped kernel under its own schedule, with no trace."""
    found = cache.cached_blueprint(_shipped_key(kernel, branch, choice))
    return Blueprint.from_json(found, branch, choice, {}) if found else None


def keep_shipped(blueprint: Blueprint) -> None:
    if not blueprint.changes and is_as_imported(_SHIPPED):
        cache.keep_blueprint(_shipped_key(blueprint.kernel, blueprint.arch, blueprint.choice), blueprint.to_json())


def _shipped_key(kernel: str, branch: Branch, choice: Choice) -> str:
    return f"{installed_digest(_SHIPPED)} {kernel} {full_label(branch, choice)}"
