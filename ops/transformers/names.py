"""What transformers calls Turnout's attention, and how messages refer to it."""

IMPLEMENTATION = "turnout"
NAME = f'attn_implementation="{IMPLEMENTATION}"'
USE_EAGER = 'load the model with attn_implementation="eager"'
