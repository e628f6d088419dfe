"""An op set on a workbench: NumPy in, NumPy out, in fp64."""

import numpy as np

from sluice.kernels.runtime.base import NUMPY_TYPES, numpy_type
from sluice.shared.protocol.messages import Admit, ChoiceParams


class Bench:
    def __init__(self, runtime, ops, dtype, heads=None):
        self.runtime, self.ops, self.dtype = runtime, ops, dtype
        self.heads, self.mixer = heads, heads and ops.mixer(heads)
        self.rng = np.random.default_rng(0)

    def rounded(self, values):
        return np.asarray(values).astype(NUMPY_TYPES[self.dtype]).astype(np.float64)

    def random(self, *shape):
        return self.rounded(self.rng.standard_normal(shape))

    def tensor(self, values):
        self._last_tensor = self.runtime.tensor(values, self.dtype)  # extras read logits later
        return self._last_tensor

    def wide(self, values):
        return self.runtime.tensor(values, "float32")

    def pinned(self, values):
        values = np.asarray(values, np.int32)
        array = self.runtime.device.pinned(values.nbytes).host_view(np.int32).reshape(values.shape)
        array[:] = values
        return array

    def assert_close(self, tensor, expected, tokens=slice(None), tolerance=2e-5):
        """Compare token by token, so that a wrong one cannot hide among many right ones."""
        actual = self.runtime.download(tensor).astype(np.float64)[tokens].reshape(len(expected), -1)
        expected = expected.reshape(actual.shape)
        error = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
        assert error.max() < (tolerance if self.dtype == "float32" else 2e-2)

    def poison_outputs(self):
        on_triton = hasattr(self.ops, "launch")
        buffers = self.ops.buffer.made if on_triton else getattr(self.ops, "_buffers", {})
        for buffer in buffers.values():
            poison = 1 << 30 if numpy_type(buffer) == np.int32 else np.nan
            self.runtime.upload(buffer, np.full(tuple(buffer.shape), poison, numpy_type(buffer)))

    def admit(self, row, tokens, blocks, cached=0, limit=None, grammar=None, **params):
        prompt_length = params.pop("prompt_length", len(tokens))
        limit = limit or self.ops.rows.bounds.context
        params = ChoiceParams(limit - prompt_length, **params)
        self.ops.rows.admit(
            Admit(row, 0, tokens, cached, limit, blocks, params, prompt_length, grammar)
        )

    def stage(self, counts):
        """Stage a step of {row: tokens}."""
        return self.ops.stage(self.ops.rows.advance(list(counts), list(counts.values())))

    def read(self, address, shape, dtype):
        values = np.empty(shape, dtype)
        self.runtime.device.copy(values.ctypes.data, address, values.nbytes)
        self.runtime.device.synchronize()
        return values

    def table(self, name):
        table = self.ops.rows.tables[name]
        return self.read(table.pointer.address, table.shape, np.int32)
