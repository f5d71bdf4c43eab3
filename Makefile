# Each target sets up what it needs in a virtual environment.
PYTHON ?= python3
VENV ?= .venv
RUN := $(VENV)/bin/python

.PHONY: demo test gpu bench

demo: $(VENV)/has-examples
	$(RUN) examples/similarity.py $(ARGS)

# `make test ARGS='-m ""'` adds the slow cases, as CI does.
test: $(VENV)/has-test
	$(RUN) -m pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

# This needs an NVIDIA GPU with a CUDA 13 driver. The fused kernels run on an H100 or H200.
gpu: $(VENV)/has-test $(VENV)/has-gpu
	$(RUN) -c "import jax; print(jax.devices('gpu')[0].device_kind)"
	$(RUN) -m pytest -n 8 tests/gpu/test_kernels.py
	$(RUN) benchmarks/gpu.py $(ARGS)

# Peers that are not installed are skipped. `make peers` installs them.
bench: $(VENV)/has-examples
	$(RUN) benchmarks/overhead.py
	$(RUN) benchmarks/run.py $(ARGS)

.PHONY: peers
peers: $(VENV)/has-compare

$(RUN):
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(RUN)
	$(RUN) -m pip install --quiet --editable ".[$*]"
	touch $@
