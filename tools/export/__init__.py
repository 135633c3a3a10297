"""`turnout export`: a bundle's kernels as C that needs only the CUDA driver. docs/export.md is its manual.

`folder` writes the files. For each kernel `api` decides what callers see, `header` declares that, and `source` puts the
.c file together from these:

    c/          the checks, the choice of a variant and the launcher, which follow the files of `runtime/`
    tables      the dtypes, the branches and the kernel's signature, as data for those
    switches    the picks, and the switch from axes to a variant
    plans       each variant's arithmetic and parameters, and its compiled code

`arithmetic` spells a manifest's formulas in C, and `text` makes users' names and messages safe there.
"""
