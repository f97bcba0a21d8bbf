import os

import jax
import pytest

# Several pytest workers share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_num_cpu_devices", 8)
pytest.register_assert_rewrite("harness")
