"""A few tiny random models of transformers, each with Turnout's attention and with eager attention."""

import copy

import torch
from oracles import relative_error

from turnout import ops

SMALL = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2, "pad_token_id": 0}
MODELS = {
    "llama": SMALL,
    "mistral": SMALL | {"sliding_window": 5},
    "gemma2": SMALL | {"sliding_window": 7, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "gpt_oss": SMALL | {"sliding_window": 6, "num_local_experts": 1, "num_experts_per_tok": 1},  # sinks
    "llama4_text": SMALL | {"attention_chunk_size": 6, "moe_layers": [], "intermediate_size_mlp": 32},
    "gpt2": {"vocab_size": 50, "n_embd": 32, "n_layer": 2, "n_head": 2, "bos_token_id": 1, "eos_token_id": 1}
    | {"initializer_range": 0.2},
    "bert": SMALL | {"attention_probs_dropout_prob": 0.0},
    "modernbert": SMALL | {"local_attention": 6, "num_attention_heads": 2},  # a window on both sides
    "t5": {"vocab_size": 50, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2},
}
TOKENS = torch.randint(2, 50, (2, 20), generator=torch.Generator().manual_seed(0))
PADDINGS = {
    "none": torch.ones(2, 20),
    "left": torch.arange(20) >= torch.tensor([[0], [7]]),
    "right": torch.arange(20) < torch.tensor([[13], [20]]),
    "holes": (torch.arange(20) % torch.tensor([[7], [30]])) != 3,
}


def pair(kind, **changes):
    """Ours in float16, and the same weights in float32 with eager attention. `changes` go into the config."""
    import transformers

    ops.register_with_transformers()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **MODELS.get(kind, SMALL) | changes)
    auto = transformers.AutoModel if kind in ("bert", "modernbert", "t5") else transformers.AutoModelForCausalLM
    ours, eager = (auto.from_config(copy.deepcopy(config), attn_implementation=name) for name in ("turnout", "eager"))
    eager.load_state_dict(ours.half().state_dict())
    return ours.eval(), eager.eval()


def with_gradient(model, out):
    """The output, and the gradient of the embeddings under a fixed random pull on it."""
    pull = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
    return out, *torch.autograd.grad(out.float(), model.get_input_embeddings().weight, pull)


def assert_close(results, wanted):
    for got, want in zip(results, wanted, strict=True):
        assert relative_error(got, want.double()) < 1.5e-2
