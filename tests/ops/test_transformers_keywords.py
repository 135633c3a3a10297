"""Each keyword that reaches the attention function is honoured or refused."""

import pytest
import torch
import transformers
from models.pairs import TOKENS, assert_close, pair
from problems.gradients import randn

import turnout as tn
from turnout import ops

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
    pytest.mark.usefixtures("reference"),
]
Q, K, V, BIAS, SINKS = randn(*[(1, 2, 9, 16)] * 3, (1, 2, 9, 9), (1, 2, 9, 1), dtype=torch.float16)
BEHIND = torch.arange(9)[:, None] - torch.arange(9)
DOCUMENTS = (torch.arange(9) >= 4).int()


def attend(training=True, **keywords):
    """The registered function, called by a layer that has no eager attention to compare its keywords with."""
    ops.register_with_transformers()
    layer = torch.nn.Module().train(training)
    return transformers.AttentionInterface()["turnout"](layer, Q, K, V, None, **keywords)[0]


def exact(seen=BEHIND >= 0, scale=0.25, cap=None, bias=0.0, sinks=None):
    scores = Q.double() @ K.double().mT * scale
    scores = scores if cap is None else cap * torch.tanh(scores / cap)
    scores = (scores + bias).masked_fill(~seen, -torch.inf)
    scores = scores if sinks is None else torch.cat([scores, sinks.expand(1, 2, 9, 1)], dim=3)
    return (scores.softmax(3)[..., :9] @ V.double()).transpose(1, 2)


@pytest.mark.parametrize(
    ("keywords", "meaning"),
    [
        ({"scaling": 0.7}, {"scale": 0.7}),
        ({"softcap": 0.5}, {"cap": 0.5}),
        ({"is_causal": False}, {"seen": BEHIND < 9}),
        ({"sliding_window": 3}, {"seen": (BEHIND >= 0) & (BEHIND < 3)}),
        ({"sliding_window": 3, "is_causal": False}, {"seen": BEHIND.abs() < 3}),
        ({"position_bias": BIAS, "softcap": 0.5}, {"bias": BIAS, "cap": 0.5}),
        ({"s_aux": SINKS[0, :, 0, 0]}, {"sinks": SINKS[:, :, :1]}),
        ({"sinks": SINKS}, {"sinks": SINKS}),
        (
            {"position_ids": torch.tensor([[*range(4), *range(5)]]), "position_bias": BIAS},
            {"seen": (BEHIND >= 0) & (DOCUMENTS[:, None] == DOCUMENTS), "bias": BIAS},
        ),
        ({"seq_idx": DOCUMENTS[None], "is_causal": False}, {"seen": DOCUMENTS[:, None] == DOCUMENTS}),
        ({"dropout": 0.5, "training": False, "head_mask": None, "output_attentions": False, "use_cache": True}, {}),
    ],
    ids=lambda each: "+".join(each),
)
def test_honoured(keywords, meaning):
    assert_close([attend(**keywords)], [exact(**meaning)])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"dropout": 1.5}, "dropout_p"),
        ({"head_mask": torch.ones(2)}, "does not support head_mask"),
        ({"block_indices": torch.zeros(1, 9, 1)}, "does not support block_indices without a mask"),
        ({"output_attentions": True}, "output_attentions=True cannot return them"),
        ({"alibi_slopes": torch.ones(2)}, "does not know the keyword alibi_slopes"),
        ({"s_aux": torch.ones(9)}, r"s_aux has shape \(9,\)"),
        ({"position_bias": BIAS[:, :, :4]}, "position_bias has shape"),
    ],
)
def test_refused(keywords, message):
    with pytest.raises(tn.Error, match=message):
        attend(**keywords)


def test_a_keyword_that_eager_attention_does_not_read_is_passed_over():
    """Tokenizers return this one, and a Llama hands it down."""
    assert_close(*([model(TOKENS, token_type_ids=torch.zeros_like(TOKENS)).logits] for model in pair("llama")))


def test_attention_weights_are_refused_unless_the_model_has_its_own_attention():
    with pytest.raises(tn.Error, match="output_attentions=True"):
        pair("bert")[0](TOKENS, output_attentions=True)
    assert_close(*(model(TOKENS, output_attentions=True).attentions for model in pair("bloom")))
