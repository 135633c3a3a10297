"""What a model's classes say about it.

The answers that depend only on a class are cached, and `torch.compile` takes them as constants.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from transformers import PreTrainedModel

from turnout.ops.transformers.names import IMPLEMENTATION

Answer = TypeVar("Answer")

EAGER = "eager_attention_forward"
# In a layer of one of these types, only attention carries anything from one token to another.
ATTENTION_LAYERS = ("full_attention", "sliding_attention", "chunked_attention")
# Modules that carry values along the sequence, and take no mask.
MIXERS = (torch.nn.Conv1d, torch.nn.RNNBase)
# Model types that mix tokens in a way that neither their layer types nor their modules show.
OTHER_MIXING = {"mobilebert": "it embeds each token together with its neighbours"}


def _constant(question: Callable[[type], Answer]) -> Callable[[type], Answer]:
    """Caches a function of a class, and keeps `torch.compile` from tracing into it."""
    answers: dict[type, Answer] = {}  # `torch.compile` would warn of a `functools.cache`.

    def answer(kind: type) -> Answer:
        if kind not in answers:
            answers[kind] = question(kind)
        return answers[kind]

    return torch.compiler.assume_constant_result(answer)  # type: ignore[no-untyped-call,no-any-return]


def files_of(kind: type) -> list[dict[str, Any]]:
    """The global names of the files that define a class and its bases, without those of the frameworks' own bases."""
    own = [base for base in kind.__mro__ if base not in PreTrainedModel.__mro__]
    return [vars(sys.modules[base.__module__]) for base in own if base.__module__ in sys.modules]


def _supports_fused_attention(kind: Any) -> bool:
    return bool(kind._supports_sdpa or kind._supports_flash_attn)


@_constant
def uses_the_interface(kind: type) -> bool:
    """Whether the file of this model class looks attention functions up, as opposed to having only its own."""
    return any("ALL_ATTENTION_FUNCTIONS" in names for names in files_of(kind))


@_constant
def can_go_without_a_mask(kind: type) -> bool:
    """Whether this model class is right when its mask for plain attention is None.

    Its layers must then say whether they are causal. SDPA relies on that, and so do the servers that use a model with
    an attention backend of their own. The other models may say it wrongly, or add the mask to scores of their own.
    """
    model: Any = kind
    return bool(model._supports_sdpa or model._supports_attention_backend) and uses_the_interface(kind)


@_constant
def is_eager_only(layer: type) -> bool:
    """Whether this attention layer belongs to models that transformers runs with eager attention alone.

    Eager attention reads no `is_causal`, so what such a layer says there means nothing.
    """
    if not layer.__module__.startswith("transformers.models."):
        return False
    classes = [each for each in vars(sys.modules[layer.__module__]).values() if isinstance(each, type)]
    return not any(issubclass(each, PreTrainedModel) and _supports_fused_attention(each) for each in classes)


@_constant
def attends_over_depth(layer: type) -> bool:
    """Whether this layer attends over one token's states from earlier layers, as Inkling 2's residual connections do.

    That is a weighted sum of a few float32 vectors as wide as the model, and no work for an attention kernel.
    """
    return layer.__name__.endswith("AttentionResidual") and eager_function(layer) is not None


@_constant
def eager_function(layer: type) -> Callable[..., Any] | None:
    """The eager attention function in this layer's file, if there is one."""
    return next((names[EAGER] for names in files_of(layer) if EAGER in names), None)


@_constant
def eager_keywords(layer: type) -> tuple[str, ...] | None:
    """The names that this layer's eager attention function may read, or None if it has no such function.

    They are its parameters, and the strings in its code, any of which it may look up in its `**kwargs`.
    """
    function = inspect.unwrap(eager_function(layer))  # type: ignore[arg-type]
    if not inspect.isfunction(function):
        return None
    strings = [each for each in function.__code__.co_consts if isinstance(each, str)]
    return (*inspect.signature(function).parameters, *strings)


@_constant
def parameters_of(kind: type) -> tuple[str, ...]:
    """The parameters of a model class's `forward` that follow `self`. That for other keywords is called "**"."""
    parameters = list(inspect.signature(kind.forward).parameters.values())[1:]  # type: ignore[attr-defined]
    return tuple("**" if each.kind is each.VAR_KEYWORD else each.name for each in parameters)


def passes_keywords_to_attention(model: Any) -> bool:
    """Whether the keywords of a call reach this model's attention function, and no other model."""
    holds_models = any(isinstance(child, PreTrainedModel) for child in model.children())
    return bool(model._supports_attention_backend) and "**" in parameters_of(type(model)) and not holds_models


def why_documents_would_mix(model: Any) -> str | None:
    """What in this model would carry one packed document into another, past the masks of attention. None if nothing.

    The models inside it are left out, since each is asked when it is called.
    """
    config = model.config
    if getattr(config, "is_encoder_decoder", False):
        return "its cross-attention cannot tell which document a token belongs to"
    if getattr(model, "_is_stateful", False):
        return "it has a recurrent state"
    if config.model_type in OTHER_MIXING:
        return OTHER_MIXING[config.model_type]
    for layer_type in getattr(config, "layer_types", None) or ():
        if layer_type not in ATTENTION_LAYERS:
            return f"it has layers of the type {layer_type}"
    modules = list(_own_modules(model))
    if any(isinstance(module, PreTrainedModel) for module in modules):
        return None  # Its own modules are heads, or encoders of images and sound.
    if not uses_the_interface(type(model)):
        return "it does not go through the attention interface of transformers"
    for module in modules:
        if isinstance(module, MIXERS):
            return f"its {type(module).__name__} mixes neighbouring tokens"
    return None


def _own_modules(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """The modules inside this one, down to any model, but not inside that."""
    for child in module.children():
        yield child
        if not isinstance(child, PreTrainedModel):
            yield from _own_modules(child)


def keep_own_attention_classes(kind: type) -> None:
    """Some models pick an attention class from a table, by the implementation's name. Gives ours the eager class."""
    for names in files_of(kind):
        for name, table in names.items():
            if name.endswith("ATTENTION_CLASSES") and isinstance(table, dict) and "eager" in table:
                table.setdefault(IMPLEMENTATION, table["eager"])
