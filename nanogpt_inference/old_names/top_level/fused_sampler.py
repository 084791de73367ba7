from nanogpt_inference.old_names import alias

alias(__name__, "kernels.sampler")
