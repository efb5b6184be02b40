PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
RESTARTS ?= 100000
# Many containers set it, and then every run of pytest spends 10 s compiling the tests again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-c test-pump test-arm test-slow test-faults lint test-vcan test-controllers test-oldest test-install test-compose coverage bench soak soak-simulated soak-live fuzz mutate prove prove-spin bytecode

demo: $(VENV)/.base
	$(BIN)/secoc demo

test: $(VENV)/.test bytecode
	$(BIN)/pytest -q -n 3 --dist worksteal

# One of these installs the released commit, so it needs git and pip's index.
test-slow: $(VENV)/.test bytecode
	$(BIN)/pytest -q -n 4 --dist worksteal -m "slow and not vcan and not alone"
	$(BIN)/pytest -q -m alone

test-faults: $(VENV)/.test bytecode
	$(BIN)/pytest -q -n 3 --dist worksteal -m faults

# On Debian, this and `lint` need the packages in tests/c/packages.txt. It also fetches Mbed TLS and CBMC.
test-c: $(VENV)/.test bytecode
	counts=$$(mktemp -d) && trap 'rm -rf "$$counts"' EXIT && \
	    SECOC_C_COVERAGE=$$counts $(BIN)/pytest -q -n 2 --dist worksteal -m c && \
	    $(BIN)/python -m tests.c.coverage $$counts

# These need the same packages. The second also fetches Debian's arm64 Python.
test-pump: $(VENV)/.test
	tools/test-pump $(BIN)/python address
	tools/test-pump $(BIN)/python thread

test-arm: $(VENV)/.test
	tools/test-pump $(BIN)/python aarch64

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	tools/lint-c

# On a real kernel: this host's if it has vcan0 to vcan3, else Debian's in QEMU.
# The guest would take minutes to collect the files that have no such test.
test-vcan: $(VENV)/.test bytecode
	SECOC_TEST_SLOWDOWN=10 WITH_VCAN_TIMEOUT=1500 tools/with-vcan $(BIN)/pytest -q -m vcan -p no:cacheprovider \
	    $$(grep -rl --include='test_*.py' 'mark\.vcan' tests)

# In QEMU, on SJA1000 controllers and a TPM, under systemd. It needs swtpm, softhsm2, can-utils and systemd.
test-controllers: $(VENV)/.test bytecode
	tools/test-controllers $(BIN)/pytest

test-oldest: bytecode
	$(PYTHON) -m venv $(VENV)-oldest
	$(VENV)-oldest/bin/pip install -q -e '.[test]' python-can==4.6.0 can-isotp==2.0.6 cantools==44.0.0 tomlkit==0.15.1
	$(VENV)-oldest/bin/pytest -q -n 3 --dist worksteal tests/dbc tests/secoc tests/gateway tests/secoc_tools

test-install: $(VENV)/.base
	tools/test-install $(BIN)/python

test-compose: $(VENV)/.base
	tools/test-compose $(BIN)/python

coverage: $(VENV)/.dev
	$(BIN)/coverage run --branch -m pytest -q $$($(BIN)/python -m tools.mutation.targets tests)
	$(BIN)/coverage report -m --fail-under 100 $$($(BIN)/python -m tools.mutation.targets sources)

mutate: $(VENV)/.dev
	$(BIN)/python -m tools.mutation

fuzz: $(VENV)/.test
	$(BIN)/pip install -q atheris
	for target in $$($(BIN)/python -m tests.fuzzing); do \
	    $(BIN)/python -m tests.fuzzing $$target -max_total_time=$${FUZZ_SECONDS:-60} || exit; done
	FUZZ_SECONDS=$${FUZZ_SECONDS:-60} $(BIN)/pytest -q -m c tests/c/test_fuzzing.py

# These need spin and a C compiler. Verifpal is built with cargo unless it is on PATH.
prove: export PATH := $(PATH):$(abspath $(VENV))/verifpal/bin
prove:
	command -v verifpal >/dev/null || \
	    cargo install --locked --debug --ignore-rust-version --root $(VENV)/verifpal verifpal@1.6.7
	$(PYTHON) proofs/prove.py

prove-spin:
	$(PYTHON) proofs/prove.py proofs/*.pml

bench: bytecode
	$(BIN)/python -m benchmarks.host
	$(BIN)/python -m benchmarks.firmware
	SECOC_TEST_SLOWDOWN=10 WITH_VCAN_TIMEOUT=1800 tools/with-vcan $(BIN)/python -m benchmarks.vcan

# The two halves can run side by side, with `make -j2 soak`. `restarts` needs the corpus; set SECOC_CORPUS.
soak: soak-simulated soak-live

soak-simulated: $(VENV)/.test bytecode
	$(BIN)/secoc simulate dbc/truck/vehicle.toml --seeds 1000
	$(BIN)/python -m tests.soak restarts $(RESTARTS)
	$(BIN)/secoc simulate tests/vehicles/mixed.toml --seeds 10000 --seconds 5

soak-live: $(VENV)/.test bytecode
	$(BIN)/python -m tests.soak kills 500
	$(BIN)/python -m tests.soak gateway_restarts 20
	$(BIN)/python -m tests.soak rotations 100
	$(BIN)/python -m tests.soak flood 300
	$(BIN)/python -m tests.soak endurance 1800
	$(BIN)/python -m tests.soak four_buses 600

# The emulated guests would take minutes to compile the modules.
bytecode: $(VENV)/.base
	$(BIN)/python -m compileall -q dbc keymgmt secoc gateway secoc_tools

$(VENV)/.base: pyproject.toml setup.py $(wildcard secoc/native/c/* secoc/c/*/*.[ch])
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.test $(VENV)/.dev: $(VENV)/.%: $(VENV)/.base
	$(BIN)/pip install -q -e '.[$*]'
	touch $@
