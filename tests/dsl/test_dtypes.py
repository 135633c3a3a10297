"""A dtype is its row, and its name in `turnout`."""

import pickle

import pytest

import turnout as tn
from turnout.dsl.dtypes import TENSOR_DTYPES


@pytest.mark.parametrize("dtype", TENSOR_DTYPES, ids=str)
def test_a_tensor_s_dtype_is_public_and_its_row_agrees_with_numpy(dtype):
    assert dtype.name in tn.__all__
    assert getattr(tn, dtype.name) is dtype
    assert pickle.loads(pickle.dumps(dtype)) is dtype
    assert dtype.numpy.itemsize == dtype.bytes
