"""Operators work until the last line of Python."""

import pytest
from harness import DEVICE, python

# `joined` has a name because of Note [Tensors at exit], from which only an enabled restride saves a program.
SCRIPT = """
import atexit, sys, weakref

def save(when):
    torch, restride, x, index = kept
    joined = torch.cat([x, x])
    turned = joined.t()
    leaf = x.bfloat16().requires_grad_({tracked})
    padded = torch.nn.functional.pad(leaf, (1, 1), "circular")
    results = [turned.contiguous(), x[index], x.clone().index_add_(0, index, x), padded]
    results += restride.index_select(x, 0, index), restride.gather_reduce(x, index, index, 2)
    print(when, [int(result.sum()) for result in results], flush=True)
    del results, turned, padded
    if restride.runtime.settings.active:
        torch.cat([x, x]).t().contiguous()

class Writer:
    def __del__(self, save=save):
        save("destructor")

atexit.register(save, "handler")
weakref.finalize(sys, save, "finalizer")
import torch, restride
kept = torch, restride, torch.tensor([[1.0, 2], [3, 4]], device="{device}"), torch.tensor([1, 1], device="{device}")
writer = Writer()
restride.enable(min_bytes=0)
save("program")
{last}
"""


@pytest.mark.parametrize(("compiler", "last"), [(None, ""), ("no-such-compiler", ""), (None, "restride.disable()")])
def test_a_checkpoint_is_put_together_at_exit(compiler, last, tmp_path):
    unbuilt = {"CXX": compiler, "RESTRIDE_CACHE_DIR": tmp_path} if compiler else {}
    done = python("-c", SCRIPT.format(device=DEVICE, last=last, tracked=not compiler), **unbuilt)
    moments = ("program", "finalizer", "handler", "destructor")
    assert done.stdout.splitlines() == [f"{when} [20, 14, 20, 20, 14, 14]" for when in moments], done.stderr
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr


def test_no_kernel_is_unloaded_after_tritons_modules_are_gone():
    script = """
import os
from restride.runtime import code_cache, loader, fast_path
kernel = type("Kernel", (), {"__del__": lambda self, end=os._exit: end(3)})
loader.LOADED[()], code_cache._loaded[""], fast_path._owners[0] = kernel(), kernel(), kernel()
"""
    assert python("-c", script).returncode == 0
