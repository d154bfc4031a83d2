# Every target sets up what it needs, in .venv and build/.

PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)
# With one compiler and ccache, the Python module and the C++ tests compile their code once.
export CXX
export CCACHE_BASEDIR := $(CURDIR)
export CMAKE_CXX_COMPILER_LAUNCHER ?= $(shell command -v ccache)
# With it, every process of the tests would compile PyTorch and transformers again.
unexport PYTHONDONTWRITEBYTECODE
# Else PyTorch's threads spin between the small ops of a test's model.
test-python test-webgpu test-cuda test-cluster: export OMP_WAIT_POLICY := passive

NATIVE := $(shell find include src bindings cmake -type f) CMakeLists.txt
FORMATTED = $(shell find include src bindings tests examples cmake -name '*.[ch]' -o -name '*.[ch]pp' -o -name '*.cu*')
CXX_TEST_PACKAGES := libgtest-dev nlohmann-json3-dev
STUB := python/foveal/_native.pyi
EDITABLE := .venv/bin/uv pip install --python .venv/bin/python --no-build-isolation --editable . \
  --reinstall-package foveal
INSTALL := $(EDITABLE) -Cbuild-dir=build/python -Ccmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON
# As the preset `native`. It has no WebGPU.
INSTALL_NATIVE := $(EDITABLE) -Cbuild-dir=build/python-native $(addprefix -Ccmake.define., \
  CMAKE_UNITY_BUILD_BATCH_SIZE=0 FOVEAL_NATIVE=ON FOVEAL_WEBGPU=OFF)
FUZZ_SECONDS ?= 600
# CI has an hour on two cores. THOROUGH=1 adds what does not fit in that.
export THOROUGH ?=
BRIEF := $(if $(THOROUGH),OFF,ON)
# Each compiles shaders of its own, for which a software adapter takes two seconds.
WEBGPU_SEEDS ?= $(if $(THOROUGH),400,30)
EMULATED_SEEDS ?= $(if $(THOROUGH),400,40)

.PHONY: run test test-cpp test-python test-webgpu test-cuda test-cluster test-sanitize test-arm test-windows test-wheel test-agents soak fuzz lint format bench bench-engine bench-server bench-embeddings bench-images bench-cluster with-mpi
.PHONY: attention-on-cuda models-on-stand-in build-cuda-kernels build-sanitize build-arm build-windows build-macos build-wheel wheel

run: .venv/installed$(if $(findstring webgpu,$(ARGS)),,-native)
	foveal run $(ARGS)

test: test-cpp test-python

test-cpp: .venv/group-build
	tools/require $(CXX_TEST_PACKAGES)
	$(call build,release)
	ctest --preset release --parallel 2

test-python: .venv/installed .venv/group-test
	tools/require abigail-tools chromium
	pytest -m "not webgpu and not cuda and not cluster" $(ARGS)

# With no GPU, Mesa gives a software adapter. `nopt` saves it from optimizing shaders that run once.
test-webgpu: .venv/installed .venv/group-test
	tools/require $(CXX_TEST_PACKAGES) mesa-vulkan-drivers
	$(call build,release)
	GALLIVM_PERF=nopt FOVEAL_TEST_SEEDS=$(WEBGPU_SEEDS) ctest --preset webgpu --parallel 2
	$(MAKE) --jobs 2 models-on-webgpu-full models-on-webgpu-baseline

models-on-webgpu-full: HALF := 0
models-on-webgpu-baseline: HALF := 1
models-on-webgpu-%:
	FOVEAL_WEBGPU=$* pytest -q -m "webgpu or any_device" --device=webgpu \
	  $(if $(THOROUGH),,--sample=$(HALF)) $(ARGS)

# On a stand-in for the device, and then on any GPU.
test-cuda: .venv/installed .venv/group-test
	tools/require $(CXX_TEST_PACKAGES)
	$(call build,cuda)
	tools/count_cuda.py
	$(MAKE) --jobs 2 attention-on-cuda models-on-stand-in
	pytest -q -m "cuda or any_device" --device=cuda $(ARGS)

attention-on-cuda:
	ctest --preset cuda
models-on-stand-in:
	pytest -q -p stand_in -m cuda $(ARGS)

build-cuda-kernels: .venv/group-build
	$(call build,cuda) --target foveal_cuda

test-cluster: with-mpi .venv/group-test
	tools/require iproute2
	pytest -m cluster $(ARGS)

# Until the next change to the C++.
with-mpi: .venv/installed
	tools/require openmpi-bin libopenmpi-dev
	FOVEAL_MPI=ON $(INSTALL)

test-sanitize: build-sanitize
	ctest --preset sanitize --parallel 2
	ctest --preset threads --parallel 2

build-sanitize: .venv/group-build
	tools/require $(CXX_TEST_PACKAGES) clang-19 libclang-rt-19-dev
	$(call build,sanitize,-DFOVEAL_NATIVE=$(BRIEF))
	$(call build,threads)

# Emulation is slow, and x86 runs the portable kernels and the other random cases.
test-arm: build-arm
	FOVEAL_TEST_SEEDS=$(EMULATED_SEEDS) ctest --preset arm --parallel 2 $(if $(THOROUGH),,-E portable)

build-arm: .venv/group-build
	tools/require $(CXX_TEST_PACKAGES) g++-aarch64-linux-gnu qemu-user
	$(call build,arm,-DFOVEAL_BRIEF_TESTS=$(BRIEF))

# Wine would otherwise claim to be Windows 7, and read file names as ASCII.
test-windows build-windows: export WINEPREFIX := $(CURDIR)/build/wine
test-windows build-windows: export WINEDEBUG := -all
test-windows build-windows: export LC_ALL := C.UTF-8
test-windows: build-windows .venv/installed
	FOVEAL_TEST_SEEDS=$(EMULATED_SEEDS) ctest --preset windows --parallel 2
	tests/wine.sh build/windows

build-windows: .venv/group-build .venv/group-cross
	tools/require $(CXX_TEST_PACKAGES) wine wine64
	wine winecfg -v win10
	$(call build,windows,-Wno-deprecated -DFOVEAL_NATIVE=$(BRIEF))

build-macos: .venv/group-build .venv/group-cross
	tools/require $(CXX_TEST_PACKAGES)
	$(call build,macos,-Wno-deprecated)

wheel: .venv/group-wheel
	tools/build-wheel dist

# With one instruction set it is not fit to publish, so it stays out of dist/.
TESTED := build/wheel-native-$(BRIEF)
build-wheel: $(TESTED)
$(TESTED): .venv/group-wheel $(NATIVE) $(shell find python -type f -not -name '*.pyc')
	rm -rf $@
	tools/build-wheel $@ -Ccmake.define.FOVEAL_NATIVE=$(BRIEF)

test-wheel: $(TESTED) .venv/group-build
	tests/wheel/install.sh build/manylinux/bin/python $(TESTED)/*.whl
	$(if $(THOROUGH),tests/wheel/install.sh $(PYTHON) $(TESTED)/*.tar.gz)
	build/manylinux/bin/actionlint
	for system in linux macos windows; do \
	  cibuildwheel --platform $$system --print-build-identifiers || exit; \
	done

# Other people's agents, and transformers, beside models of 1.7B and 3B parameters.
test-agents: .venv/installed .venv/group-test .venv/group-agents
	pytest -s tests/agents $(ARGS)

soak: .venv/installed .venv/group-test
	FOVEAL_SOAK_REQUESTS=100000 pytest -s tests/python/server/test_soak.py

fuzz: .venv/group-build .venv/group-test
	tools/require $(CXX_TEST_PACKAGES) clang-19 libclang-rt-19-dev
	cmake --preset sanitize && cmake --build --preset sanitize --target fuzz_gguf fuzz_safetensors
	PYTHONPATH=tests/python python tests/fuzz/seeds.py build/corpus
	for reader in gguf safetensors; do \
	  build/sanitize/tests/fuzz/fuzz_$$reader build/corpus/$$reader -artifact_prefix=build/ \
	    -max_total_time=$(FUZZ_SECONDS) -timeout=5 -malloc_limit_mb=256 || exit; \
	done

lint: .venv/installed .venv/group-test .venv/group-bench .venv/group-lint .venv/group-cross
	tools/require $(CXX_TEST_PACKAGES)
	clang-format --dry-run --Werror $(FORMATTED)
	ruff format --check
	ruff check
	mypy
	python -m nanobind.stubgen -q -m foveal._native -o build/_native.pyi && diff build/_native.pyi $(STUB)
	for preset in release windows macos; do cmake --preset $$preset -Wno-deprecated >/dev/null || exit; done
	if command -v nvcc >/dev/null; then cmake --preset cuda >/dev/null; fi
	tools/tidy.py

format: .venv/installed .venv/group-lint
	clang-format -i $(FORMATTED)
	ruff format
	python -m nanobind.stubgen -q -m foveal._native -o $(STUB)

# make bench ARGS="prefill decode --ggml .../libggml-cpu.so --ik .../libggml.so"
bench: .venv/installed .venv/group-bench
	python -m bench.peers $(ARGS)

# make bench-engine ARGS="model.gguf --llama .../bin --ik .../bin"; with no file, on SmolLM2-360M
bench-engine: .venv/installed .venv/group-bench .venv/group-openvino
	python -m bench.engine $(ARGS)

# make bench-server ARGS="model.gguf --llama .../bin"
bench-server: .venv/installed .venv/group-bench
	python -m bench.server $(ARGS)

# make bench-embeddings ARGS="--llama .../llama-server all-MiniLM-L6-v2-f32.gguf"
bench-embeddings: .venv/installed .venv/group-bench .venv/group-encoders
	python -m bench.embeddings $(ARGS)

# make bench-images ARGS="--llama .../llama-server model.gguf mmproj.gguf"
bench-images: .venv/installed .venv/group-bench .venv/group-test
	python -m bench.images $(ARGS)

# make bench-cluster ARGS="model.gguf"
bench-cluster: with-mpi .venv/group-bench
	python -m bench.cluster $(ARGS)

build = cmake --preset $(1) $(2) && cmake --build --preset $(1)

.venv/bin/uv:
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet uv

.venv/group-%: pyproject.toml | .venv/bin/uv
	.venv/bin/uv pip install --quiet --python .venv/bin/python --group $*
	touch $@

.venv/installed: .venv/group-build $(NATIVE)
	$(INSTALL)
	touch $@ $@-native

.venv/installed-native: .venv/group-build $(NATIVE)
	rm -f .venv/installed
	$(INSTALL_NATIVE)
	touch $@
