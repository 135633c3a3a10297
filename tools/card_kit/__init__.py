"""The card kit: one folder, built with no GPU, that tests and times Turnout on a card. docs/card-kit.md is its manual.

`build` makes the folder. In it, `run` takes the `stages` in order, and hands each step's cases to a `pool` of
processes. Each of those is a `worker` for one of the `suites`.
"""
