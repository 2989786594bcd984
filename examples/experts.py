"""Direct calls in a mixture of experts: compiled whole, summed in fp32, and with a bad index caught by name.

Without a GPU it runs a few tokens under Triton's interpreter.
"""

import os

import torch
from torch import Tensor

import restride

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
DEVICE, TOKENS, WIDTH = ("cuda", 8192, 2048) if ON_GPU else ("cpu", 16, 32)
EXPERTS, CHOSEN = 32, 8


def mix(tokens: Tensor, scales: Tensor, owners: Tensor, experts: Tensor) -> Tensor:
    """Send each token to its experts, which here only scale it, and add up what they return."""
    outputs = restride.index_select(tokens, 0, owners) * restride.index_select(scales, 0, experts)
    return restride.index_add(torch.zeros_like(tokens), 0, owners, outputs)


tokens = torch.randn(TOKENS, WIDTH, device=DEVICE, dtype=torch.bfloat16)
scales = torch.rand(EXPERTS, WIDTH, device=DEVICE, dtype=torch.bfloat16)
experts, order = torch.rand(TOKENS, EXPERTS, device=DEVICE).topk(CHOSEN).indices.flatten().sort()
owners = order // CHOSEN

mixed = torch.compile(mix, fullgraph=True, backend="inductor" if ON_GPU else "aot_eager")(
    tokens, scales, owners, experts
)
outputs = tokens[owners] * scales[experts]
exact = torch.zeros_like(tokens).double().index_add_(0, owners, outputs.double())
for name, result in (("restride", mixed), ("PyTorch", torch.zeros_like(tokens).index_add_(0, owners, outputs))):
    print(f"{name}: {(result - exact).norm() / exact.norm():.2%} from float64")

experts[5] = EXPERTS
with restride.use(check="raise"):
    try:
        mix(tokens, scales, owners, experts)
    except IndexError as error:
        print(f"caught, and the device still works: {error}")
