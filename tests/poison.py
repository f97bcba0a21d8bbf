"""Fills every custom call's results and scratch beforehand, as a busy process's memory would be."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

# NaN and -1 in every type; huge and positive; and a count that looks plausible.
BYTES = (0xFF, 0x7B, 0x01)


def filled(like, byte):
    value = np.full(like.dtype.itemsize, byte, np.uint8).view(like.dtype)[0]
    return jnp.full(like.shape, value, like.dtype)


@contextlib.contextmanager
def poisoned(byte):
    """Each result of a call lowered inside takes the buffer of a further, unread operand.

    Not for `grouped_gemm`, whose handler counts its operands.
    """
    original = jax.ffi.ffi_call

    def ffi_call(target, results):
        def call(*operands, **attributes):
            aliases = {len(operands) + i: i for i in range(len(results))}
            handler = original(target, results, input_output_aliases=aliases)
            return handler(*operands, *(filled(result, byte) for result in results), **attributes)

        return call

    with mock.patch.object(jax.ffi, "ffi_call", side_effect=ffi_call) as patched:
        yield
    assert patched.called, "nothing was lowered"
