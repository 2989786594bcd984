# Each target first sets up what it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
OLD := .venv/triton-3.0
SITE := import site; print(site.getsitepackages()[0])

TORCHES := torch-2.9 torch-2.11 torch-2.14 torch-2.16
TEST := -m pytest -q -n auto --maxprocesses 16

.PHONY: demo test coverage versions lint bench triton-3.0 geometric-2.7 $(TORCHES)

demo: $(READY)
	$(BIN)/restride demo

test: $(READY)
	$(BIN)/python $(TEST)

coverage: $(READY)
	$(BIN)/python $(TEST) --cov --cov-report term --cov-report html

# The suite on each of these, with the Triton that it brings. The last is the newest release.
versions: geometric-2.7 $(TORCHES)

$(TORCHES): torch-%:
	$(PYTHON) -m venv .venv/$@
	.venv/$@/bin/python -m pip install --no-compile 'torch==$*.*' -e '.[dev]'
	.venv/$@/bin/python $(TEST)

# The release of PyTorch Geometric before the newest.
geometric-2.7: $(READY)
	$(BIN)/python -m pip install --upgrade --no-compile --no-deps --target .venv/$@ 'torch_geometric==2.7.*'
	PYTHONPATH=.venv/$@ $(BIN)/python $(TEST) --full tests/geometric

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/restride bench

# The oldest Triton that a vendor ships, for tests/test_compile.py. It needs Python 3.12 or older, and borrows torch.
triton-3.0: $(READY)
	$(BIN)/python -m venv $(OLD)
	$(OLD)/bin/python -m pip install --no-compile --no-deps triton==3.0.0
	$(BIN)/python -c '$(SITE)' > "$$($(OLD)/bin/python -c '$(SITE)')/borrowed.pth"

# Compiling all of torch's modules ahead takes a minute or more, and few are ever imported. Those must then be kept.
unexport PYTHONDONTWRITEBYTECODE
$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --no-compile -e '.[dev]'
	touch $@
