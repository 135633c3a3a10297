"""Bundles whose variants have no code, so that selection can be followed from the options to the variant loaded."""

from unittest import mock

import turnout as tn
from turnout._kernel import definition_of
from turnout.dsl.ir.printer import fingerprint
from turnout.dsl.selection import Selection
from turnout.providers.interface import describe_interface
from turnout.providers.origin import installed_compiler, is_shipped
from turnout.runtime.bundle import Bundle
from turnout.runtime.manifest import Built, Origin, Variant
from turnout.runtime.writing import write_bundle
from turnout.tools.cli.variants import Variants


def touch(x):
    """The least body that a kernel can have."""
    for _ in tn.tiles(1):
        tn.store(x[(0,) * len(x.shape)], 1)


def hollow(kernel, folder, **options):
    """Writes one. Gives a function that calls the kernel through it, and returns the values that were selected."""
    definition, selection = definition_of(kernel), Selection(**options)
    traced = Variants(definition, selection)
    variants = [Variant(program.arch, choice, fingerprint(program), [], 0, []) for program, choice in traced]
    interface, shipped = describe_interface(definition), is_shipped(definition)
    origin = Origin("0", installed_compiler(), f"hollow:{definition.name}", "")
    built = Built(interface, shipped, selection.options(), variants, traced.ruled_out, "no compiler", origin)
    write_bundle(folder, built, [[]] * len(variants))

    def selected(*args, **keywords):
        with mock.patch.object(Bundle, "load", autospec=True, side_effect=Bundle.load) as load:
            tn.open_bundle(folder)[definition.name](*args, **keywords)
        variant = load.call_args.args[1]
        return {"arch": variant.arch, **variant.choice}

    return selected
