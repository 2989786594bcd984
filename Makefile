# Each target first sets up what it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
OLD := .venv/triton-3.0
SITE := import site; print(site.getsitepackages()[0])

.PHONY: demo test lint bench triton-3.0

demo: $(READY)
	$(BIN)/restride demo

test: $(READY)
	$(BIN)/pytest -q -n auto --maxprocesses 16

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
