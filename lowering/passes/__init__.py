"""One pass to a file. `turnout.lowering.pipeline` lists them in order, and `contracts.py` says how they are checked."""
