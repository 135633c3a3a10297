"""A Llama under `torch.compile`, as one graph, against eager attention."""

import pytest
import torch
import transformers
from model_pairs import PADDINGS, TOKENS, assert_close, pair, with_gradient

import turnout as tn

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


def test_one_graph_trains_under_every_mask():
    ours, eager = (model.train() for model in pair("llama", num_hidden_layers=1))
    step = compiled(ours)
    step(TOKENS, attention_mask=torch.ones_like(TOKENS), use_cache=False)
    with torch.compiler.set_stance("fail_on_recompile"):
        for mask in (*(PADDINGS[name].long() for name in ("none", "left", "right")), NUMBERS):
            got = step(TOKENS, attention_mask=mask, use_cache=False).logits[mask > 0]
            want = eager(TOKENS, attention_mask=SEPARATE if mask is NUMBERS else mask).logits[mask > 0]
            assert_close(with_gradient(ours, got), with_gradient(eager, want))
        holes = PADDINGS["holes"].long()
        got = step(TOKENS, attention_mask=holes, use_cache=False).logits
    assert_close([got], [eager(TOKENS, attention_mask=holes).logits])
    with pytest.raises(tn.Error, match=r"has gaps.*pad only at the ends of a row"):
        got.sum().backward()


@pytest.mark.parametrize("use_cache", [True, False])
def test_packed_rows_train(use_cache):
    ours, eager = (model.train() for model in pair("llama", num_hidden_layers=1))
    got = compiled(ours)(TOKENS, position_ids=POSITIONS, use_cache=use_cache).logits
    assert_close(with_gradient(ours, got), with_gradient(eager, eager(TOKENS, attention_mask=SEPARATE).logits))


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
