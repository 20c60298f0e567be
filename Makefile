# Targets set up what they need in .venv, and are safe to run again.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

# Python compiles the modules that are used, once. Having pip compile all would take minutes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test bench gpu-check lint setup

demo: $(READY)
	$(BIN)/python tools/demo.py $(if $(DATA),--data "$(DATA)")

test: $(READY)
	@tools/install-seaweedfs.sh
	@tools/install-azurite.sh
	$(BIN)/python -m pytest -n 3 --dist loadgroup -q $(ARGS)

bench: $(READY)
	@tools/install-seaweedfs.sh
	AWS_EC2_METADATA_DISABLED=true PYTHONPATH=tools $(BIN)/python -m bench $(ARGS)

# This one sets nothing up: it checks the torch, TorchRec and FBGEMM that PYTHON trains with.
gpu-check:
	@$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no GPU.")'
	$(PYTHON) -m pytest -m cuda -q -rsf $(ARGS) \
		$$(grep -rlE 'mark\.cuda|@on_each_device' tests --include='test_*.py')
	PYTHONPATH=.:tools:$$PYTHONPATH $(PYTHON) -m bench --only gpu

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: $(READY)

# torchrec goes in without its dependencies: they name the CUDA build of FBGEMM, which would
# overwrite the CPU build. Without the compat mode, a script beside the clone would import the
# clone's folder as an empty package.
$(READY): pyproject.toml Makefile
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile -e ".[dev,s3,azure,gcs,dask,lightning,transformers,parquet]" \
		torch==2.13.0 fbgemm-gpu-cpu==1.8.0 tensordict torchmetrics==1.0.3 pyre-extensions \
		--config-settings editable_mode=compat
	$(BIN)/pip install -q --no-compile --no-deps torchrec==1.8.0
	touch $@
