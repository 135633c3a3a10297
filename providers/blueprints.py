"""Lowers a traced variant, unless the cache has what this compiler made of the very same program.

The trace is never skipped. A kernel is Python, and only running it shows what it reads.
"""

from turnout.dsl.declarations import Choice
from turnout.dsl.ir.digest import exact_digest
from turnout.dsl.ir.statements import Program
from turnout.lowering.driver import cache
from turnout.lowering.driver.blueprint import Blueprint
from turnout.providers.origin import compiler_is_as_imported, installed_compiler


def blueprint_of(program: Program, choice: Choice) -> Blueprint:
    digest = exact_digest(program)
    key = digest and f"{installed_compiler()} {digest}"
    if key and (found := cache.cached_blueprint(key)):
        return Blueprint.from_json(program, choice, found)
    from turnout.lowering.driver.build import lower_variant  # A process that the cache serves never loads the passes.

    blueprint = lower_variant(program, choice).blueprint
    if key and compiler_is_as_imported():
        cache.keep_blueprint(key, blueprint.to_json())
    return blueprint
