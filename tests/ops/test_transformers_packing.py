"""Packed documents give what each gives alone, however the packing is stated, or the call is refused."""

import pytest
import torch
import transformers
from models.pairs import TOKENS, assert_close, pair, with_gradient

import turnout as tn

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
    pytest.mark.usefixtures("reference"),
]
LENGTHS = (9, 1, 10, 4, 16)  # of the documents in the two rows of TOKENS
POSITIONS = torch.cat([torch.arange(n) for n in LENGTHS]).view(2, 20)
NUMBERS = (POSITIONS == 0).cumsum(1)
OFFSETS = torch.tensor((0, *LENGTHS)).cumsum(0)
STATEMENTS = {
    "position_ids": {"position_ids": POSITIONS},
    "position_ids and a mask of ones": {"position_ids": POSITIONS, "attention_mask": torch.ones_like(TOKENS)},
    "cu_seq_lens": {"cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": OFFSETS},
    "seq_idx": {"seq_idx": NUMBERS.int() - 1},
    "document numbers": {"attention_mask": NUMBERS},
}


def alone(eager, tokens=TOKENS, lengths=LENGTHS):
    """The outputs of the documents, each from a call of its own, laid out as `tokens` is."""
    outs = [eager(each[None])[0][0] for each in tokens.flatten().split(lengths)]
    return torch.cat(outs).unflatten(0, tokens.shape)


def check(ours, eager, **inputs):
    assert_close(with_gradient(ours, ours(TOKENS, **inputs)[0]), with_gradient(eager, alone(eager)))


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("statement", STATEMENTS)
def test_each_statement_of_the_packing(statement, use_cache):
    """Rotary embedding sees only distances, so the positions need not restart."""
    check(*pair("llama", num_hidden_layers=1), use_cache=use_cache, **STATEMENTS[statement])


@pytest.mark.parametrize("kind", ["mistral", "gpt_oss", "llama4_text", "gpt2", "bert", "modernbert"])
@pytest.mark.long(but="^bert")
def test_windows_sinks_chunks_learned_positions_and_encoders(kind):
    check(*pair(kind), position_ids=POSITIONS)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"position_ids_start": 2},
        {"return_flash_attn_kwargs": True, "return_seq_idx": True},
        {"return_position_ids": False, "return_flash_attn_kwargs": True},
        {"return_position_ids": False, "return_seq_idx": True},
    ],
    ids=str,
)
def test_the_flattening_collator(options):
    (ours, eager), documents = pair("llama", num_hidden_layers=1), TOKENS.flatten().split(LENGTHS)
    batch = transformers.DataCollatorWithFlattening(**options)([{"input_ids": each} for each in documents])
    assert_close([ours(**batch).logits], [alone(eager, TOKENS.view(1, 40))])


@pytest.mark.parametrize("numbered", [True, False])
def test_packing_with_padding_at_both_ends(numbered):
    ours, eager = pair("llama")
    numbers = torch.tensor([[0] * 3 + [1] * 5 + [2] * 8 + [0] * 4])
    positions = torch.tensor([[1, 1, 1, *range(5), *range(8), 1, 1, 1, 1]])
    inputs = {"attention_mask": numbers} if numbered else {"attention_mask": numbers > 0, "position_ids": positions}
    assert_close([ours(TOKENS[:1], **inputs).logits[:, 3:16]], [alone(eager, TOKENS[:1, 3:16], (5, 8))])


def test_positions_that_skip_or_pause_for_padding_are_one_document():
    mask = torch.arange(20).expand(2, 20) % 7 != 3
    positions = torch.where(mask, 2 * mask.cumsum(1), 0)
    assert_close(
        *([model(TOKENS, attention_mask=mask, position_ids=positions).logits[mask]] for model in pair("llama"))
    )


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_gradient_checkpointing_recomputes_with_the_documents(kind, reentrant):
    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0} if kind == "gpt2" else {}
    ours, eager = pair(kind, num_hidden_layers=1, **no_dropout)
    ours.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    ours(TOKENS, position_ids=POSITIONS, attention_mask=NUMBERS).logits.float().square().sum().backward()
    alone(eager).square().sum().backward()
    assert_close(*([model.get_input_embeddings().weight.grad] for model in (ours, eager)))


def test_a_direct_call_of_forward():
    ours, eager = (model.model for model in pair("llama", num_hidden_layers=1))
    assert_close([ours.forward(TOKENS, NUMBERS)[0]], [alone(eager)])


def test_an_implementation_that_is_written_into_the_config():
    model = pair("qwen2", num_hidden_layers=1)[1]
    want = alone(model)
    model.config._attn_implementation = "turnout"
    assert_close([model.half()(TOKENS, NUMBERS).logits], [want])


def test_a_caller_s_own_mask_is_cut_by_stated_offsets():
    causal = torch.ones(20, 20, dtype=torch.bool).tril()[None, None]
    check(*pair("llama", num_hidden_layers=1), attention_mask=causal, **STATEMENTS["cu_seq_lens"])


def test_an_empty_static_cache_takes_packed_rows_and_is_good_again_after_a_reset():
    ours, eager = pair("llama", num_hidden_layers=1)
    cache = transformers.StaticCache(ours.config, 32)
    with torch.no_grad():
        assert_close([ours(TOKENS, position_ids=POSITIONS, past_key_values=cache).logits], [alone(eager)])
        cache.reset()
        ours(TOKENS[:, :19], past_key_values=cache)
        assert_close([ours(TOKENS[:, 19:], past_key_values=cache).logits], [eager(TOKENS).logits[:, 19:]])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generating_from_a_packed_prompt_is_refused(cache):
    with pytest.raises(tn.Error, match="the cache holds packed documents"):
        pair("llama")[0].generate(
            TOKENS, position_ids=POSITIONS, min_new_tokens=2, max_new_tokens=2, cache_implementation=cache
        )


def test_generating_from_numbered_documents_is_refused():
    with pytest.raises(tn.Error, match="each generated token would see the whole row"):
        pair("llama")[0].generate(TOKENS, attention_mask=NUMBERS, max_new_tokens=2, cache_implementation="static")


def test_packing_after_cached_tokens_is_refused():
    ours = pair("llama")[0]
    with pytest.raises(tn.Error, match="its cache already holds tokens"):
        ours(TOKENS, position_ids=POSITIONS, past_key_values=ours(TOKENS).past_key_values)


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("bloom", {}, "does not go through the attention interface"),
        ("t5", {}, "cross-attention"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "layers of the type conv"),
    ],
)
def test_a_model_that_mixes_tokens_in_another_way_refuses_packing(kind, changes, reason):
    with pytest.raises(tn.Error, match=f"{reason}.*a row of its own"):
        pair(kind, **changes)[0](TOKENS, attention_mask=NUMBERS)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"cu_seq_lens_q": OFFSETS}, "give both"),
        (dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), OFFSETS[:3]), "an entry at the start of each row"),
        (dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), OFFSETS.flip(0)), "must rise"),
        ({"cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": OFFSETS + 1}, "equals cu_seq_lens_q"),
        ({"seq_idx": NUMBERS[:, :5]}, r"seq_idx has shape \(2, 5\)"),
        ({"attention_mask": 1 + NUMBERS % 2}, "number comes back in attention_mask"),
    ],
)
def test_a_packing_that_makes_no_sense_is_refused(inputs, message):
    with pytest.raises(tn.Error, match=message):
        pair("llama")[0](TOKENS, **inputs)
