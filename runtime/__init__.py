"""Bundles, argument checks, dispatch and launch. Needs no compiler."""
