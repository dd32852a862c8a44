"""These tests need vLLM, which has an environment of its own: `.ci/vllm` makes it and runs them."""

import os

if not os.environ.get("MOEFUSE_TEST_VLLM"):
    collect_ignore_glob = ["test_*.py"]
else:
    # vLLM reads these when it is imported. By default it reports usage and probes the network.
    os.environ.update(
        VLLM_NO_USAGE_STATS="1",
        DO_NOT_TRACK="1",
        HF_HUB_OFFLINE="1",
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_CPU_OMP_THREADS_BIND="nobind",
        VLLM_ALLOW_INSECURE_SERIALIZATION="1",  # lets a test send a function to its own workers
        OMP_NUM_THREADS="1",
    )
    if os.environ["MOEFUSE_TEST_VLLM"] == "official":  # which needs Triton, even on a CPU
        collect_ignore = ["test_documented.py", "test_serve.py"]  # its server needs other packages
    else:
        os.environ.pop("TRITON_INTERPRET", None)
