# The targets make .venv first, if it is missing or older than the sources of the build.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
INSTALLED_FOR_DEMO := .venv/.installed-for-demo
BUILD_SOURCES := pyproject.toml setup.py csrc/build.py $(wildcard csrc/*/*.h csrc/*/*.c*)

.PHONY: install demo test-quick test test-full lint format docs bench gpu-check clean

install: $(INSTALLED)

$(INSTALLED): $(BUILD_SOURCES)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -e '.[dev]'
	rm -f $(INSTALLED_FOR_DEMO)
	touch $@

# No development tools, no bytecode for modules that never load, and CUDA kernels only for the GPUs at hand.
GPUS_AT_HAND = $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),\
	TORCH_CUDA_ARCH_LIST="$${TORCH_CUDA_ARCH_LIST:-native}",GRIDLSTM_SKIP="cuda $$GRIDLSTM_SKIP")

$(INSTALLED_FOR_DEMO): $(BUILD_SOURCES)
	@echo "Installing into .venv: pip fetches torch, compiles the kernels, then unpacks for a few minutes."
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(strip $(GPUS_AT_HAND)) $(BIN)/python -m pip install --no-compile -e .
	touch $@

# A full install is kept whole.
demo: $(or $(wildcard $(INSTALLED)),$(INSTALLED_FOR_DEMO))
	$(BIN)/gridlstm demo

PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

# No GPU kernel, no compiler and no command.
test-quick: $(INSTALLED)
	$(PYTEST) tests/ops tests/layers tests/captioners -m 'not (full or on_triton or on_cuda)' \
		-k 'not (compile or opcheck or onnx or papers_sizes or random_cases)'

test: $(INSTALLED)
	$(PYTEST)

# One at a time: some of the slow tests share a build, and one takes 14 GB.
test-full: test
	$(BIN)/python -m pytest -q -m full

# mypy does not follow package-dir, so it reads a copy laid out as the wheel is.
lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/staged
	mkdir -p build/staged
	cp -Rp gridlstm setup.py train.py pyproject.toml csrc/build.py examples/*.py build/staged/
	cp -p docs/conf.py docs/_tools/*.py build/staged/
	cp -Rp triton_kernels models captioning build/staged/gridlstm/
	cd build/staged && ../../$(BIN)/mypy --cache-dir ../../.mypy_cache .
	cd build/staged && ../../$(BIN)/lint-imports --no-cache

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# Any warning, such as one for a broken link, fails the build.
docs: $(INSTALLED)
	$(BIN)/python docs/_tools/command_line.py
	rm -rf build/site
	$(BIN)/python -m sphinx -q -W -E -c docs -d build/doctrees . build/site
	@echo "Open build/site/index.html"

BENCH := $(BIN)/python -m pytest -q --benchmark-quiet

# The vision layer gets a fresh process: after the other benchmarks, its rival LSTM2d is slower.
bench: $(INSTALLED)
	$(BENCH) benchmarks --ignore benchmarks/test_vision.py --benchmark-json=build/bench.json
	$(BENCH) benchmarks/test_vision.py --benchmark-json=build/bench-vision.json
	$(BIN)/python benchmarks/report.py build/bench.json build/bench-vision.json

# Needs no network: it uses .venv if there is one, and otherwise $(PYTHON). Only the .venv of
# `make demo`, which lacks pytest, is completed first. docs/gpu.md explains the variables.
gpu-check: $(if $(wildcard $(INSTALLED_FOR_DEMO)),$(INSTALLED))
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) tests/gpu_check $(PARTS) \
		--out "$(or $(OUT),build/gpu-check)" $(if $(DATA),--data "$(DATA)") $(OPTIONS)

clean:
	rm -rf build dist gridlstm.egg-info gridlstm/*.so gridlstm/_build.json gridlstm/_build_*.log
	rm -f $(INSTALLED) $(INSTALLED_FOR_DEMO)
