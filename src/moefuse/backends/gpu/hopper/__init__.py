"""The Hopper backend: CUDA kernels in device/, compiled by NVRTC when a layer first runs."""
