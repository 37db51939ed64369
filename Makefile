PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
NATIVE := $(shell find funcrnn -name '*.cc' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
BUILD_FILES := pyproject.toml CMakeLists.txt $(shell find cmake -type f) $(shell find funcrnn -name CMakeLists.txt)
LIBRARIES := .venv-libraries
DEMO_STEPS ?= 400
NOTEBOOKS ?= notebooks/*.ipynb
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal
OLDEST_TESTS ?= tests/data tests/storage tests/train tests/cli tests/plot tests/optim/test_rmsprop_in_optax.py \
	tests/interop/files tests/interop/onnx tests/interop/keras tests/interop/test_export.py
GENERATED_TESTS := $(addprefix tests/engine/,targets/c/test_programs.py targets/c/test_arithmetic.py \
	targets/c/test_maths.py targets/c/test_changing_products.py lower/test_tensor_rules.py autodiff/test_replay.py)
EMULATED_TESTS ?= $(addprefix tests/engine/,runtime/test_instruction_sets.py targets/c targets/time lower autodiff)
EMULATED = $(BIN)/python -m pytest -q -p tests.other_systems.plugin $(EMULATED_TESTS)
SANITIZED = LD_PRELOAD="$(foreach name,asan ubsan stdc++,$(shell $(CXX) -print-file-name=lib$(name).so))" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
	FUNCRNN_CPU_LIBRARY=build/sanitize/funcrnn/engine/runtime/libfuncrnn_cpu.so $(BIN)/python
# `make test JAX=0.10.0 VENV=.venv-oldest` tests on one version of JAX.
INSTALL := $(BIN)/python -m pip install -q --no-compile $(if $(JAX),jax==$(JAX) jaxlib==$(JAX))
# Python byte-compiles the few modules that it imports, and keeps them: all of PyTorch's would take a minute.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all oldest fuzz lint docs notebooks package-check gpu-check in-place bench sanitize clean \
	libraries-check bench-libraries other-systems cross-build arm-check windows-check cortex-m export-check

demo: $(VENV)/.package
	@echo "Training an LSTM for $(DEMO_STEPS) steps to guess the next character of Python's help pages. A lower loss is better."
	$(BIN)/funcrnn train --steps $(DEMO_STEPS) --out demo.safetensors
	@echo "The model now continues 'The ' by itself. After so few steps, expect words but little sense."
	$(BIN)/funcrnn sample demo.safetensors --prompt 'The ' --length 300

# The engine's tests have a run of their own, in which XLA compiles exactly as it does for users.
test: SAMPLE := --quick
test test-all: $(VENV)/.group-test
	$(PYTEST) $(SAMPLE) --ignore tests/engine
	$(PYTEST) $(SAMPLE) tests/engine

# Every dependency and extra at its lower bound, with the peers that the tests of those need.
oldest:
	$(PYTHON) -m venv --clear build/oldest
	build/oldest/bin/python -m pip install -q pytest pytest-xdist hypothesis
	build/oldest/bin/python -m tests.test_dependencies >build/oldest/pins.txt
	build/oldest/bin/python -m pip install -q --no-compile --requirement build/oldest/pins.txt --editable . \
		torch==2.13.0 keras onnxruntime pandas
	build/oldest/bin/python -m pytest -q -n auto $(OLDEST_TESTS)

# `make fuzz FUZZ_FLAGS='--start 5000 --count 1000 --optimise'` runs other steps.
fuzz: $(VENV)/.group-test
	$(BIN)/python -m tests.engine.fuzz --count 5000 $(FUZZ_FLAGS)
	$(BIN)/python -m tests.engine.targets.cuda.tensors.fuzz

lint: $(VENV)/.group-test $(VENV)/.group-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/clang-format --dry-run --Werror $(NATIVE) $(shell find tests cmake -name '*.cc' -o -name '*.h')

docs: $(VENV)/.group-docs
	$(BIN)/mkdocs build --strict

# `make notebooks NOTEBOOK_FLAGS=--inplace` also saves their outputs.
notebooks: $(VENV)/.group-notebooks
	$(BIN)/jupyter-execute --timeout=600 $(NOTEBOOK_FLAGS) $(NOTEBOOKS)

package-check:
	tests/package_check.sh $(PYTHON)

# `make gpu-check GPU_PYTHON=python3` uses an environment that already has JAX, PyTorch, Flax, pytest-xdist and CMake.
gpu-check: $(if $(GPU_PYTHON),in-place,$(VENV)/.group-gpu)
	export PYTHONPATH=. XLA_PYTHON_CLIENT_PREALLOCATE=false JAX_PLATFORMS=cuda,cpu; \
	$(or $(GPU_PYTHON),$(BIN)/python) -m pytest -q -n auto --maxprocesses 12 --dist worksteal \
		--ignore tests/engine/targets/c tests/sequence tests/engine tests/cells/test_contract.py && \
	$(or $(GPU_PYTHON),$(BIN)/python) benchmarks/gpu_targets.py && \
	$(or $(GPU_PYTHON),$(BIN)/python) benchmarks/gpu.py

in-place:
	cmake -S . -B build/native -DPython_EXECUTABLE="$$(command -v $(GPU_PYTHON))"
	cmake --build build/native --parallel
	cmake --install build/native --prefix .

bench: $(VENV)/.group-bench
	$(BIN)/python benchmarks/cpu.py --chart docs/performance.svg

# Other people's libraries under `fr.accelerate`. Their versions are pinned, so they have an environment of their own.
libraries-check: $(LIBRARIES)/.installed
	$(LIBRARIES)/bin/python -m pytest -q --fail-on-skip tests/libraries_check.py

bench-libraries: $(LIBRARIES)/.installed
	$(LIBRARIES)/bin/python benchmarks/libraries.py --chart docs/libraries.svg

$(LIBRARIES)/.installed: $(BUILD_FILES) $(NATIVE)
	$(MAKE) VENV=$(LIBRARIES) JAX=0.10.2 $(LIBRARIES)/.group-test $(LIBRARIES)/.group-bench
	$(LIBRARIES)/bin/python -m pip install -q --no-compile --no-deps --group libraries
	@touch $@

# Python is not built with the sanitizers, so their libraries are loaded ahead of it. Needs Linux, GCC, Clang, CMake.
# Clang's generated code calls GCC's libraries, which have the same interface as its own. Optimising instrumented code
# can take it many minutes. The compilers themselves run without those libraries, which would slow them down.
sanitize: $(VENV)/.group-test
	cmake -S . -B build/sanitize -DFUNCRNN_SANITIZE=ON -DPython_EXECUTABLE=$(abspath $(BIN)/python)
	cmake --build build/sanitize --target funcrnn_cpu --parallel 4
	$(SANITIZED) -m pytest -q -s --fail-on-skip tests/engine/targets/c/test_products.py
	set -e; for compiler in 'gcc -O1' 'clang -O0'; do \
		export CC="env LD_PRELOAD= $$compiler -fsanitize=address,undefined -fno-sanitize-recover=all"; \
		$(SANITIZED) -m pytest -q -s --fail-on-skip $(GENERATED_TESTS) -k 'not (avx2 or sse2 or clang)'; \
		$(SANITIZED) -m tests.engine.fuzz --backend compiled --count 100; \
	done

# What can be tested of Arm, Windows and macOS on Linux x86-64. Each needs CMake.
other-systems: cross-build arm-check windows-check

cross-build: $(VENV)/.group-test
	$(BIN)/python -m pytest -q --fail-on-skip tests/other_systems/cross_build.py

# Needs Debian's qemu-user and libc6-arm64-cross, or their like.
arm-check: $(VENV)/.group-test
	$(EMULATED) --system arm
	$(EMULATED) --system old-arm --quick

# Needs Debian's wine and wine64, or their like.
windows-check: $(VENV)/.group-test
	$(EMULATED) --system windows

# Needs Debian's gcc-arm-none-eabi, libnewlib-arm-none-eabi and qemu-system-arm or their like, and ../shared/data.
cortex-m: $(VENV)/.group-test
	$(BIN)/python -m pytest -q --fail-on-skip tests/interop/c/cortex_m_check.py

# Exports every cell and random steps to C. Needs GCC and Clang.
export-check: $(VENV)/.group-test
	$(BIN)/python -m tests.interop.c.thorough $(EXPORT_FLAGS)

clean:
	rm -rf $(VENV) $(LIBRARIES) build dist site demo.safetensors

$(VENV)/.created:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "funcrnn needs Python 3.11 or later: run make PYTHON=/path/to/python3.11")'
	@echo "Making a Python environment in $(VENV). Nothing is installed anywhere else."
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q 'pip>=25.1'
	@touch $@

$(VENV)/.package: $(VENV)/.created $(BUILD_FILES) $(NATIVE)
	@echo "Installing JAX, and compiling funcrnn's native loop. This is quiet, and takes a few minutes the first time."
	$(INSTALL) --editable .
	@touch $@

# One of pyproject.toml's dependency groups.
$(VENV)/.group-%: pyproject.toml | $(VENV)/.package
	@echo "Installing the $* dependencies."
	$(INSTALL) --group $*
	@touch $@
