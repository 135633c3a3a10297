"""Checks a call that solves one of the gallery's benchmark problems."""

from turnout.tools.bench.race import relative_error, spoil


def assert_right(problem, call):
    """`call` fills the problem's outputs, or returns the first."""
    exact = problem.exact()
    spoil(problem.outputs)
    own = call()
    for got, want in zip(problem.outputs if own is None else [own], exact):
        assert got.shape == want.shape
        assert relative_error(got, want) < problem.tolerance
