"""`attn_implementation="turnout"` for Hugging Face transformers.

A model's call passes through these files, in this order:

| File | Job |
|---|---|
| `calls.py` | sees the arguments of the call, and refuses packing that the model cannot keep apart |
| `documents.py` | reads the packed documents from those arguments |
| `masks.py` | the mask function |
| `attention.py` | the attention function |
| `keywords.py` | refuses the keywords that the attention function cannot honour |
| `spans.py`, `runs.py` | run a mask as packed sequences |
| `paged.py` | runs a step of continuous batching |

`models.py` tells them what they need to know about a model's code. `batching.py` and `indexers.py` adapt the parts of
transformers that go by an implementation's name.
"""

from turnout.ops.transformers.names import IMPLEMENTATION


def register_with_transformers() -> None:
    """After this, a model of transformers takes `attn_implementation="turnout"`.

    Besides registering an attention function and a mask function, it wraps the methods that call a model, generate with
    it, choose its attention and set up continuous batching. They behave as before for a model with any other
    implementation. A second call changes nothing.
    """
    # transformers is optional, and slow to import, so it and the files that need it wait until now.
    from transformers import AttentionInterface, AttentionMaskInterface

    from turnout.ops.transformers.attention import attend
    from turnout.ops.transformers.batching import allow_continuous_batching
    from turnout.ops.transformers.calls import watch_models
    from turnout.ops.transformers.masks import make_mask

    AttentionInterface.register(IMPLEMENTATION, attend)
    AttentionMaskInterface.register(IMPLEMENTATION, make_mask)  # Without one, a model passes no mask at all.
    watch_models()
    allow_continuous_batching()
