"""Well-known models, tiny but with their real head sizes, train and generate as they do with eager attention."""

import copy

import pytest
import torch
import transformers
from models.pairs import PADDINGS, TOKENS
from models.tiny import in_dtype
from oracles import relative_error

from turnout import ops
from turnout.ops.attention.operators import draw_rng
from turnout.tools.bench.dropout_mask import attention_dropout_mask

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
    pytest.mark.usefixtures("reference"),
]
SMALL = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "pad_token_id": 0}
SMALL |= {"num_attention_heads": 2, "initializer_range": 0.1}
DECODER = SMALL | {"num_key_value_heads": 1}
TWO_KINDS = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
CAUSAL, MASKED = transformers.AutoModelForCausalLM, transformers.AutoModelForMaskedLM
# For each: its class, its config, and the head sizes of the keys and the values in each call of attention.
MODELS = {
    "llama": (CAUSAL, DECODER | {"head_dim": 128}, [(128, 128)]),
    "gemma4_text": (
        CAUSAL,
        DECODER | TWO_KINDS | {"head_dim": 256, "global_head_dim": 512, "hidden_size_per_layer_input": 0},
        [(256, 256), (512, 512)],
    ),
    "gpt_oss": (
        CAUSAL,
        DECODER | TWO_KINDS | {"head_dim": 64, "num_local_experts": 2, "num_experts_per_tok": 2},
        [(64, 64)] * 2,
    ),
    "deepseek_v3": (CAUSAL, SMALL | {"num_key_value_heads": 2, "kv_lora_rank": 32, "q_lora_rank": 32}, [(192, 128)]),
    "bert": (MASKED, SMALL | {"hidden_size": 128}, [(64, 64)]),  # Its dropout is 0.1 by default, as T5's is.
    "modernbert": (MASKED, SMALL | {"hidden_size": 128, "num_hidden_layers": 2, "local_attention": 6}, [(64, 64)] * 2),
    "t5": (
        transformers.AutoModelForSeq2SeqLM,
        {"vocab_size": 50, "d_model": 32, "d_ff": 32, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0},
        [(64, 64)] * 3,
    ),
}
NEW_TOKENS = 3


def cases(kinds):
    """test_transformers.py runs these three at a small head size, so here they are left to the long run."""
    covered = ("llama", "gpt_oss", "modernbert")
    return [pytest.param(kind, marks=pytest.mark.long if kind in covered else ()) for kind in kinds]


def build(kind, implementation, dtype, **changes):
    """The same weights for each implementation and dtype."""
    ops.register_with_transformers()
    auto, settings, _ = MODELS[kind]
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(settings) | changes)
    torch.manual_seed(0)
    model = auto.from_config(config, attn_implementation=implementation)
    for name, parameter in model.named_parameters():
        if name.endswith("q_norm.weight"):  # Gemma 4 scales its scores only by this. At 1, each query picks one key.
            parameter.data /= 16
        parameter.data = parameter.data.bfloat16().float()
    return in_dtype(model, dtype)


@pytest.fixture
def head_sizes(monkeypatch):
    """Makes eager attention drop the weights that Turnout drops under the same seed. Notes each call's head sizes."""
    sizes = []
    get_interface = transformers.AttentionInterface.get_interface

    def with_our_dropout(interface, name, eager):
        def attend(layer, q, k, v, *args, dropout=0.0, **keywords):
            sizes.append((k.shape[-1], v.shape[-1]))
            out, weights = eager(layer, q, k, v, *args, dropout=0.0, **keywords)
            if not dropout:
                return out, weights
            kept = torch.empty(weights.shape, dtype=torch.bool)
            attention_dropout_mask(kept, dropout_p=dropout, rng=draw_rng(q.device))
            return ((weights * kept / (1 - dropout)) @ v).transpose(1, 2), weights

        return attend if name == "eager" else get_interface(interface, name, eager)

    monkeypatch.setattr(transformers.AttentionInterface, "get_interface", with_our_dropout)
    return sizes


def one_step(model, tokens):
    """The logits and each weight's gradient, on a padded batch."""
    real = PADDINGS["right"]
    torch.manual_seed(1)
    model.zero_grad()
    out = model.train()(tokens, attention_mask=real.long(), labels=torch.where(real, tokens, -100))
    out.loss.backward()
    return {"logits": out.logits} | {name: each.grad for name, each in model.named_parameters()}


def on_each(batches, model):
    steps = [one_step(model, tokens) for tokens in batches]
    return {name: torch.stack([step[name] for step in steps]) for name in steps[0]}


@pytest.mark.parametrize("kind", cases(MODELS))
def test_a_step_of_training(kind, head_sizes):
    # gpt-oss has weights of only two numbers, such as its sinks. On a single batch, their error is a matter of luck.
    batches = [TOKENS.roll(shift) for shift in range(10 if kind == "gpt_oss" else 1)]
    exact = on_each(batches, build(kind, "eager", torch.float32))
    assert head_sizes == MODELS[kind][2] * len(batches)
    eager, ours = (on_each(batches, build(kind, name, torch.bfloat16)) for name in ("eager", "turnout"))
    for name, want in exact.items():
        if name.endswith("key.bias"):
            continue  # It moves all of a query's scores alike, so its gradient is only rounding.
        allowed = 2 * relative_error(eager[name], want.double())
        assert allowed < 0.3, f"rounding would hide a fault in {name}"
        assert relative_error(ours[name], want.double()) <= allowed, name


@pytest.mark.parametrize("kind", cases(kind for kind, (auto, _, _) in MODELS.items() if auto is not MASKED))
def test_generation(kind):
    """Each model is held to our tokens, so that a near tie cannot send it another way."""
    real = PADDINGS["right" if kind == "t5" else "left"].long()

    def generate(model, **more):
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
        made = model.eval().generate(TOKENS, attention_mask=real, max_new_tokens=NEW_TOKENS, **options, **more)
        return made.sequences, torch.stack(made.logits)

    tokens, got = generate(build(kind, "turnout", torch.bfloat16))
    exact, eager = (
        generate(build(kind, "eager", dtype), prefix_allowed_tokens_fn=lambda row, past: [tokens[row, len(past)]])[1]
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert relative_error(got, exact.double()) <= 2 * relative_error(eager, exact.double()) < 0.1


def test_a_small_llama_follows_torch_s_loss_curve_for_50_steps():
    """It learns to count on by a row's own stride, which it can find only by looking back."""
    generator = torch.Generator().manual_seed(0)
    first, stride = (torch.randint(1, most, (50, 4, 1), generator=generator) for most in (12, 4))
    batches = 1 + (first + stride * torch.arange(24)) % 12
    curves = []
    for implementation in ("turnout", "sdpa"):
        model = build("llama", implementation, torch.float32, head_dim=16).train()
        optimiser = torch.optim.AdamW(model.parameters(), lr=1e-2)
        losses = []
        for tokens in batches:
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(tokens, labels=tokens).loss
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(loss.detach())
        curves.append(torch.stack(losses))
    torch.testing.assert_close(*curves, atol=0.025, rtol=0)  # Torch's eager attention strays 0.011 from its SDPA.
    assert curves[0][-1] < 0.1 * curves[0][0]
