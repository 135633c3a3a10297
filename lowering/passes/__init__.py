"""One pass to a file. `turnout.lowering.pipeline` lists them in order."""
