"""A Llama under `torch.compile`, as one graph, against eager attention."""

import pytest
import torch
import transformers
from models.pairs import PADDINGS, TOKENS, assert_close, pair, with_gradient
from problems.gradients import randn
from transformers.masking_utils import create_causal_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from turnout import ops

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
    pytest.mark.usefixtures("reference"),
]
NUMBERS = 1 + (torch.arange(20) >= torch.tensor([[8], [13]])).long()
POSITIONS = torch.stack([torch.cat([torch.arange(n), torch.arange(20 - n)]) for n in (8, 13)])
SEPARATE = ((NUMBERS[:, :, None] == NUMBERS[:, None]).tril().float().log())[:, None]  # for eager attention


@pytest.fixture(autouse=True)
def no_earlier_graphs():
    torch.compiler.reset()


def compiled(model):
    return torch.compile(model, backend="aot_eager", fullgraph=True)


@pytest.mark.long
def test_one_graph_trains_under_every_mask():
    ours, eager = (model.train() for model in pair("llama", num_hidden_layers=1))
    step = compiled(ours)
    step(TOKENS, attention_mask=torch.ones_like(TOKENS), use_cache=False)
    with torch.compiler.set_stance("fail_on_recompile"):
        for mask in (*(each.long() for each in PADDINGS.values()), NUMBERS):
            got = step(TOKENS, attention_mask=mask, use_cache=False).logits[mask > 0]
            want = eager(TOKENS, attention_mask=SEPARATE if mask is NUMBERS else mask).logits[mask > 0]
            assert_close(with_gradient(ours, got), with_gradient(eager, want))


def test_packed_rows_train_with_a_cache():
    """transformers itself then does not look for the packing, and makes no mask."""
    ours, eager = (model.train() for model in pair("llama", num_hidden_layers=1))
    got = compiled(ours)(TOKENS, position_ids=POSITIONS, use_cache=True).logits
    assert_close(with_gradient(ours, got), with_gradient(eager, eager(TOKENS, attention_mask=SEPARATE).logits))


class OnlyAttention(transformers.PreTrainedModel):
    """A user's model that is quick to compile. It passes the positions neither to its mask nor to attention."""

    def forward(self, input_ids, position_ids=None, breaks=False):
        if breaks:
            torch._dynamo.graph_break()
        x = torch.nn.functional.one_hot(input_ids % 16, 16).half()
        mask = create_causal_mask(self.config, x, None, None)
        attend = ALL_ATTENTION_FUNCTIONS["turnout"]
        return attend(self, x[:, None], x[:, None], x[:, None], mask)[0][:, :, 0]


@pytest.mark.parametrize(("dynamic", "breaks"), [(True, False), (False, True)], ids=["dynamic shapes", "graph break"])
def test_the_documents_outlast(dynamic, breaks):
    ops.register_with_transformers()
    model = OnlyAttention(transformers.PreTrainedConfig(attn_implementation="turnout"))
    tokens = TOKENS.clone()
    if dynamic:  # As after a recompilation, the sizes of one input are symbols, and those of another are numbers.
        torch._dynamo.maybe_mark_dynamic(tokens, (0, 1))
    got = torch.compile(model, backend="eager")(tokens, POSITIONS, breaks)
    x = torch.nn.functional.one_hot(TOKENS % 16, 16).float()
    assert_close([got], [torch.nn.functional.scaled_dot_product_attention(x, x, x, SEPARATE[:, 0])])


def test_the_operator_of_compiled_masks_keeps_torch_s_contracts():
    from turnout.ops.transformers.spans import over_spans  # Importing it registers it, which other tests would see.

    q, k, v = (x.requires_grad_() for x in randn(*[(1, 4, 1, 16)] * 3, dtype=torch.float16))
    spans = torch.tensor([[[0, 1], [0, 2], [0, 2], [3, 4]]])
    torch.library.opcheck(over_spans.op, (q, k, v, spans, None, None, 0.0, True, 0.0, None))


def test_that_operator_drops_the_same_weights_in_both_directions():
    """Its own backward pass is held to autograd's. The last two queries share keys with the others: two launches."""
    from turnout.ops.transformers.spans import Options, in_passes, passes_of, within_spans

    *inputs, pull = (x.requires_grad_() for x in randn(*[(1, 6, 1, 16)] * 4, dtype=torch.float16))
    spans = torch.tensor([[[0, 1], [0, 2], [0, 3], [0, 4], [0, 4], [0, 4]]])
    passes = passes_of(spans, inputs[1])
    options = Options(scale=None, cap=0.0, deterministic=True, dropout_p=0.5, rng=torch.tensor([3, 4]))
    got, want = (
        within_spans(*inputs, spans=spans, mask=None, options=options)[0],
        in_passes(*inputs, passes, options)[0],
    )
    assert len(passes) == 2 and not torch.equal(want, in_passes(*inputs, passes, options._replace(dropout_p=0.0))[0])
    assert_close(*([out, *torch.autograd.grad(out, inputs, pull)] for out in (got, want)))


def test_a_graph_refuses_packing_only_when_it_is_there():
    ours, eager = pair("bloom", num_hidden_layers=1)
    step = torch.compile(ours, backend="eager", fullgraph=True)
    assert_close([step(TOKENS, attention_mask=torch.ones_like(TOKENS)).logits], [eager(TOKENS).logits])
    with pytest.raises(RuntimeError, match="a row holds several documents"):
        step(TOKENS, attention_mask=NUMBERS)


def test_generation_with_a_static_cache_is_one_graph():
    (ours, eager), mask, graphs = pair("llama", num_hidden_layers=1), PADDINGS["left"].long(), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    how = transformers.CompileConfig(backend=backend, mode=None, fullgraph=True)
    how._compile_all_devices = True  # On a card, `generate` compiles by itself.
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    made = ours.generate(
        TOKENS, attention_mask=mask, max_new_tokens=4, cache_implementation="static", compile_config=how, **options
    )
    mask = torch.nn.functional.pad(mask, (0, 4), value=1)
    want = eager(made.sequences, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    assert_close([torch.stack(made.logits, 1)], [want[:, 19:23]])
    assert len(graphs) == 1
