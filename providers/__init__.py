"""Where a kernel's variants come from. The runtime asks a provider for code, and knows nothing of tracing or compiling.

`from_bundle.py` serves a kernel that `tn.open_bundle` gave. `from_source.py` serves one that is written in this
process: it looks in TURNOUT_BUNDLE (`bundle_search.py`, `outdated.py`, `origin.py`), and else traces the variant with
any tuning (`tuned.py`), lowers it (`blueprints.py`) and compiles it. `interface.py` turns a signature into what the
runtime checks calls against, and `host.py` runs calls on CPU tensors.
"""
