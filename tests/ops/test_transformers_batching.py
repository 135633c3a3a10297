"""`generate_batch`, against eager attention in float32 over each request alone."""

import pytest
import torch
import transformers
from models.pairs import TOKENS, pair

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
    pytest.mark.usefixtures("reference"),
]
# The first is longer than a step, so its prefill is cut, and shares steps with the others. The last has its prefix.
PROMPTS = [TOKENS[0].tolist(), TOKENS[1, :3].tolist(), [*TOKENS[0, :9].tolist(), 7]]
NEW_TOKENS = 4
OTHERS = {
    "gemma2": {},  # It caps its scores.
    "phimoe": {"num_local_experts": 2, "sliding_window": 5},  # It does not name its window to attention.
    "deepseek_v3": {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16}  # Its cache holds latents.
    | {"head_dim": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16},
}


def generate_and_compare(kind, changes=None, **settings):
    """Returns each step's page table, or None for a step that had none."""
    ours, eager = pair(kind, **changes or {})
    tables = []

    def note(model, args, keywords):
        if "block_table" in keywords:
            tables.append(None if keywords["block_table"] is None else keywords["block_table"].clone())

    ours.register_forward_pre_hook(note, with_kwargs=True)
    settings = {"page_size": 4, "num_blocks": 32, "max_batch_tokens": 16, "return_logprobs": True} | settings
    made = ours.generate_batch(
        PROMPTS,
        transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(**settings),
        warmup=False,
    )
    assert [result.error for result in made.values()] == [None] * len(PROMPTS)
    assert ours.config._attn_implementation == "turnout"
    for prompt, result in zip(PROMPTS, made.values()):
        tokens = torch.tensor(result.generated_tokens)
        assert len(tokens) == NEW_TOKENS
        with torch.no_grad():
            want = eager(torch.tensor([prompt + result.generated_tokens[:-1]])).logits[0, -NEW_TOKENS:].log_softmax(1)
        chosen = want.gather(1, tokens[:, None])[:, 0]
        torch.testing.assert_close(torch.tensor(result.logprobs), chosen, atol=0.02, rtol=0)
        torch.testing.assert_close(chosen, want.amax(1), atol=0.02, rtol=0)  # Rounding may only decide a near tie.
    return tables


def test_decoding_reads_the_pages_where_they_lie():
    tables = generate_and_compare("llama")
    assert tables[0] is None and tables[-1] is not None


@pytest.mark.long
def test_windows_and_sinks():
    generate_and_compare("gpt_oss")


@pytest.mark.long
def test_steps_that_are_padded_for_a_graph():
    """transformers pads a step that it compiles, as it does one that it captures."""
    compiled = transformers.CompileConfig(fullgraph=False)
    padding = {"q_padding_interval_size": 16, "kv_padding_interval_size": 16, "max_requests_per_batch": 4}
    with torch.compiler.set_stance("force_eager"):
        tables = generate_and_compare("llama", decode_compile_config=compiled, **padding)
    assert any(table is not None and (table[0, -1] < 0).all() for table in tables)


@pytest.mark.long
def test_compiled():
    compiled = transformers.CompileConfig(backend="aot_eager", mode=None, fullgraph=False, dynamic=True)
    assert generate_and_compare("llama", decode_compile_config=compiled, kv_padding_interval_size=16)[-1] is not None


@pytest.mark.long
@pytest.mark.parametrize("kind", OTHERS)
def test_other_caches(kind):
    generate_and_compare(kind, OTHERS[kind])


@pytest.mark.long
def test_heads_that_the_kernel_cannot_read_in_place_are_gathered():
    assert not any(table is not None for table in generate_and_compare("llama", {"head_dim": 12}))


@pytest.mark.long
@pytest.mark.parametrize("page_size", [4, 128])
def test_on_the_simulator(monkeypatch, page_size):
    monkeypatch.delenv("TURNOUT_BACKEND")
    assert generate_and_compare("llama", page_size=page_size)[-1] is not None
