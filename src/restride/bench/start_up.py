"""What the first steps of a training cost in a new process, with empty caches and with warm ones."""

import json
import os
import subprocess
import sys
import tempfile

from restride.bench import trainer
from restride.bench.report import StartUpResult
from restride.bench.trainings import TRAININGS
from restride.runtime import fast_path, settings

CACHES = ("RESTRIDE_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")


def compare(name: str, min_bytes: int | None, tiny: bool = False) -> StartUpResult:
    """restride goes first, so whatever the first process reads from a cold disk counts against it."""
    cold, warm = _cold_and_warm(name, True, min_bytes, tiny)
    stock_cold, stock_warm = _cold_and_warm(name, False, min_bytes, tiny)
    seconds = (sum(stock_cold), sum(cold), sum(stock_warm), sum(warm), max(cold))
    return StartUpResult(name, *(round(value, 2) for value in seconds))


def _cold_and_warm(*arguments: object) -> list[list[float]]:
    with tempfile.TemporaryDirectory() as folder:
        variables = os.environ | {cache: f"{folder}/{cache}" for cache in CACHES} | {"RESTRIDE_WAIT": "0"}
        command = [sys.executable, "-m", __name__, json.dumps(arguments)]
        outputs = [subprocess.check_output(command, env=variables) for _ in range(2)]
    return [json.loads(output.splitlines()[-1]) for output in outputs]


def _first_steps(name: str, is_ours: bool, min_bytes: int | None, tiny: bool) -> list[float]:
    with trainer.trainers(TRAININGS[name], min_bytes, tiny) as contenders:
        seconds = contenders[is_ours].first_steps(2 if tiny else trainer.FIRST_STEPS)
    if is_ours:  # so that the next process finds the caches whole
        with settings.waiting():
            fast_path.is_open()
    return seconds


if __name__ == "__main__":
    print(json.dumps(_first_steps(*json.loads(sys.argv[1]))))
