"""FlashAttention-3's functions, and torch's `scaled_dot_product_attention`."""
