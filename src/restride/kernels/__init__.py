"""From a planned launch to Triton source: one template per kernel, one emitter, shared jit helpers."""
