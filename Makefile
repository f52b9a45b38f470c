# Each target builds as much of .venv as it needs, at the tested versions. PYTHON must be 3.11 or newer.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
RUNTIME := torch==2.13.0 transformers==5.27.1 numpy==2.4.6 tqdm==4.70.2
SERVER := openai==3.76.1 fastapi==0.170.1 starlette==1.11.2 uvicorn==0.58.0 pydantic==2.14.4
PLUG_INS := peft==0.22.0 accelerate==1.16.0 bitsandbytes==0.51.0 compressed-tensors==0.21.0 apache-tvm-ffi==0.1.16

.PHONY: sample demo test lint gpu

# Decode with the bundled drafter.
sample: .venv/.runtime
	$(BIN)/python sample.py --drafter=pretrained/smollm2-135m

# Train a drafter on this machine, decode with it and measure it. A second call carries on where the first stopped.
demo: .venv/.runtime
	$(BIN)/python train.py config/cpu.py --out_dir=out-demo $(if $(wildcard out-demo/state/progress.json),--init_from=resume)
	$(BIN)/python sample.py --out_dir=out-demo --prompt="Write a Python function that reverses a string."
	$(BIN)/python bench.py --out_dir=out-demo --max_new_tokens=64 --tree_budget=auto --methods=plain,lookup,all --baselines=False

test: .venv/.test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -rs -n auto --maxprocesses=4 --dist=worksteal

# On a GPU: the CUDA tests and, even if one fails, tables of times at real shapes. No model is downloaded.
gpu: .venv/.gpu
	-$(BIN)/python -m pytest -q tests/test_cuda.py
	$(BIN)/python -m tools.timing

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy .

.venv/.runtime: Makefile
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11+ is needed: make PYTHON=python3.11")'
	$(BIN)/python -m pip --version >/dev/null 2>&1 || $(PYTHON) -m venv .venv
	@echo "Installing PyTorch and transformers into .venv, which can take a few minutes"
	$(INSTALL) $(RUNTIME)
	@touch $@

# dflash and trl are oracles: the tests read the one's model and the other's chat templates, and need nothing they pin.
.venv/.test: .venv/.runtime
	$(INSTALL) $(RUNTIME) pytest==9.2.0 pytest-xdist==3.9.0 datasets==5.2.0 matplotlib==3.11.2
	$(INSTALL) $(RUNTIME) $(SERVER)
	$(INSTALL) --only-binary=:all: $(RUNTIME) $(PLUG_INS) || echo "No wheels of adapters or quantisers: some tests will be skipped"
	$(INSTALL) --only-binary=:all: $(RUNTIME) MNN==3.6.1 onnx==1.24.0 || echo "No MNN wheel: its tests will be skipped"
	$(INSTALL) --no-deps dflash==0.1.0 trl==1.20.0 xgrammar==0.2.9
	@touch $@

# What pyproject.toml's gpu extra holds.
.venv/.gpu: .venv/.test
	$(INSTALL) $(RUNTIME) flash-linear-attention
	@touch $@

.venv/.lint: .venv/.runtime
	$(INSTALL) ruff==0.17.8 mypy==2.5.0
	@touch $@
