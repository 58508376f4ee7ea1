"""Checked tables for the Triton kernels of vLLM and SGLang, made with the public interface.

`tables` is the job. It reads a model (`models`) into `layers`, asks the `engine` where its tables go, and
tunes the engine's kernels, which `vllm` and `sglang` declare from the parts in `products`.
"""
