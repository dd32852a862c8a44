"""The same examples on every run. MOEFUSE_TEST_EXAMPLES asks for more of them."""

import importlib.util
import os
import warnings

import torch

# Only a GPU machine may lack Hypothesis. Anywhere else that is an error.
if torch.cuda.is_available() and not importlib.util.find_spec("hypothesis"):
    collect_ignore = ["test_layers.py", "test_packing.py", "test_routes.py"]
    warnings.warn("the property tests are left out, as hypothesis is missing", stacklevel=1)
else:
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "moefuse",
        max_examples=int(os.environ.get("MOEFUSE_TEST_EXAMPLES", 150)),
        derandomize=True,
        database=None,
        deadline=None,
        # The one fixture in use only picks the backend.
        suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
    )
    settings.load_profile("moefuse")
