"""What a call does, as typed nodes over strided views, and their simplification. No torch, no Triton."""
