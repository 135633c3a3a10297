"""Builds any model type of transformers at a tiny size, from its default config, with random weights."""

import copy
import dataclasses
import re

import torch
import transformers
from models.sizes import FILLED, SIZES, SPECIAL, VOCABULARY

MOST_PARAMETERS = 40_000_000
LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")


def tiny_configs(kind):
    """Configs for a model type, in the order in which to try them. Each is made by a call, which may raise.

    The first has few layers, with each type of layer among them. The last keeps all the layers, for the models whose
    layers refer to each other by number.
    """
    config_class = transformers.CONFIG_MAPPING[kind]
    return [lambda depth=depth: shrunk(config_class, None, depth) for depth in ("chosen", "first", "all")]


def shrunk(config_class, default, depth):
    """A config of this class with tiny sizes, in its sub-configs too. `default` is one at full size, or None."""
    special = copy.deepcopy(SPECIAL.get(config_class.model_type, {}))
    if default is None:
        default = config_class()
    fields = {field.name for field in dataclasses.fields(config_class)}
    values = {name: value for name, value in vars(default).items() if name in fields}
    changes = {}
    for name, value in values.items():
        if isinstance(value, transformers.PreTrainedConfig):
            changes[name] = shrunk(type(value), value, depth).to_dict()
        elif name in SIZES and type(value) is int and value > 0:
            changes[name] = SIZES[name]
        elif re.search("token_(id|index)$", name) and type(value) is int and value >= VOCABULARY:
            changes[name] = VOCABULARY - 1 - value % 60  # above the tokens that the sweep draws
        elif "dropout" in name and isinstance(value, float):
            changes[name] = 0.0
        elif value is None and name in FILLED.split():
            changes[name] = SIZES[name]
        elif value is None and name == "pad_token_id":
            changes[name] = 0
    heads, kv_heads = values.get("num_attention_heads"), values.get("num_key_value_heads")
    if type(heads) is int and type(kv_heads) is int and kv_heads < heads:
        changes["num_key_value_heads"] = 1  # Heads that share their keys still do.
    changes |= _fewer_layers(values, depth) | _rotary_sections(values)
    return config_class(**changes | special)


def _fewer_layers(values, depth):
    """The changes that cut the number of layers, and with it each list that has an entry for every layer."""
    name = next((name for name in LAYER_COUNTS if type(values.get(name)) is int), None)
    if name is None or depth == "all":
        return {}
    count = values[name]
    if depth == "first":
        return {name: min(count, 4)}
    lists = {key: value for key, value in values.items() if isinstance(value, list | tuple) and len(value) == count}
    types = [tuple(each[n] for each in lists.values() if isinstance(each[n], str)) for n in range(count)]
    kept = sorted({*range(min(count, 2)), *(types.index(each) for each in types)})
    return {name: len(kept)} | {key: [value[n] for n in kept] for key, value in lists.items()}


def _rotary_sections(values):
    """Multimodal rotary embedding splits half of the rotated head among its axes."""
    rope = values.get("rope_parameters")
    if not isinstance(rope, dict) or "rope_theta" not in rope:
        return {}
    rope = dict(rope)
    if "mrope_section" in rope:
        half = int(SIZES["head_dim"] * rope.get("partial_rotary_factor", 1)) // 2
        rope["mrope_section"] = [half // 3, half // 3, half - 2 * (half // 3)]
    return {"rope_parameters": rope}


def build(model_class, config, implementation):
    """A model in float32, in evaluation mode. Its weights depend only on the config."""
    for name in config.sub_configs:  # The language model of a composite type may take only its own part.
        if type(getattr(config, name)) is model_class.config_class:
            config = getattr(config, name)
            break
    with torch.device("meta"):
        size = model_class._from_config(copy.deepcopy(config), attn_implementation=implementation).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = model_class._from_config(copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32)
    randomise(model)
    return model.eval()


@torch.no_grad()
def randomise(model):
    """Each matrix keeps its input's size, so that scores are near 1 and attention is far from an average.

    The stock initialisation is so small that a wrong mask barely shows, and it leaves some gates closed.
    """
    generator = torch.Generator().manual_seed(0)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if parameter.is_floating_point() and parameter.numel():
                noise = torch.randn(parameter.shape, generator=generator)
                if parameter.dim() < 2:
                    parameter += 0.1 * noise
                else:
                    is_convolution = isinstance(module, torch.nn.modules.conv._ConvNd)
                    parameter.copy_(noise * (parameter[0].numel() if is_convolution else parameter.shape[-1]) ** -0.5)
                parameter.copy_(parameter.bfloat16())  # exact in both 16-bit dtypes


def in_dtype(model, dtype):
    """Converts a model as loading it would, which leaves in float32 the weights that its class says must stay so."""
    kept = model._keep_in_fp32_modules_strict or ()
    for name, tensor in (*model.to(dtype).named_parameters(), *model.named_buffers()):
        if tensor.is_floating_point() and any(part in name for part in kept):
            tensor.data = tensor.data.float()
    return model
