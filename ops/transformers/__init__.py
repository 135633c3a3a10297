"""`attn_implementation="turnout"` for Hugging Face transformers."""
