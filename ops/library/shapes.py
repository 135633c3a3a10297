"""Checks tensors' shapes against named dimensions, in the words of the function that the user called."""

from collections.abc import Mapping

import torch

from turnout.dsl.errors import ArgumentError


def _forms(text: str) -> dict[int, list[str]]:
    """The names of a shape's dimensions, for each rank that it may have."""
    return {len(names): names for names in map(str.split, text.split("|"))}


def check_shapes(function: str, tensors: Mapping[str, torch.Tensor], shapes: Mapping[str, str]) -> dict[str, int]:
    """Checks that dimensions of one name have one size, and returns each name's size.

    A shape is written as names, such as "batch time heads". An argument that may have several ranks has a form for
    each, with `|` between: "heads | heads p".
    """
    sizes: dict[str, int] = {}
    owners: dict[str, str] = {}
    for name, tensor in tensors.items():
        forms = _forms(shapes[name])
        if tensor.dim() not in forms:
            wanted = " or ".join(f"({', '.join(form)})" for form in forms.values())
            raise ArgumentError(f"{function}: {name} has shape {tuple(tensor.shape)}, but must be {wanted}")
        for dimension, size in zip(forms[tensor.dim()], tensor.shape):
            first = owners.setdefault(dimension, name)
            if sizes.setdefault(dimension, size) != size:
                raise ArgumentError(
                    f"{function}: dimension {dimension!r} is {sizes[dimension]} in {first}, of shape "
                    f"{tuple(tensors[first].shape)}, but {size} in {name}, of shape {tuple(tensor.shape)}"
                )
    return sizes
