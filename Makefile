PYTHON ?= python3
# The GPU wheel exists only for Linux on x86-64. It needs no GPU, and builds the programs that a GPU job gets.
EXTRA ?= $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),gpu,cpu)
BIN := .venv/bin
RELEASES ?= 3.0.0 3.1.1 3.2.2
BENCHMARKS ?= speed shapes matching oracle faults many_ranks matrix watching eager planted sound copies files interfaces docstrings sizes large cost tui
# Runs the command after it on progdiff as users get it: a wheel, installed outside the checkout.
INSTALLED = folder=$$(mktemp -d) && trap 'rm -rf "$$folder"' EXIT && \
	$(BIN)/uv build --quiet --wheel --out-dir "$$folder" && \
	$(BIN)/uv pip install --quiet --no-deps --compile-bytecode --python .venv --target "$$folder/site-packages" "$$folder"/*.whl && \
	PYTHONPATH="$$folder/site-packages"

.PHONY: demo test test-quick test-lowest test-suites test-releases lint benchmarks fixtures picture

demo: .venv/.ready
	$(BIN)/progdiff run gm gm+recompute --steps 12 --out runs/demo --overwrite -- examples/train.py

test: .venv/.ready .venv-paddle3/.ready
	$(INSTALLED) $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

test-quick: .venv-quick/.ready
	PROGDIFF_CORPUS=none .venv-quick/bin/pytest --quick --numprocesses 2 $(ARGS)

# The quick tests of the code that has dependencies, on the lowest release of each that pyproject.toml allows.
test-lowest: .venv/.ready
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-lowest
	$(BIN)/uv pip install --quiet --python .venv-lowest --resolution lowest-direct --editable .
	$(BIN)/uv pip install --quiet --python .venv-lowest hypothesis pytest pytest-timeout pytest-xdist
	PROGDIFF_CORPUS=none .venv-lowest/bin/pytest --quick --numprocesses 2 $(addprefix tests/,artifacts cli judge protocol readers report runner) $(ARGS)

test-suites: .venv/.ready .venv-suites/.ready
	$(INSTALLED) PROGDIFF_SUITES=$(CURDIR)/.venv-suites $(BIN)/pytest tests/suites $(ARGS)

test-releases: .venv/.ready $(RELEASES:%=.venv-paddle-%/.ready)
	PROGDIFF_RELEASES="$(RELEASES:%=$(CURDIR)/.venv-paddle-%)" $(BIN)/pytest tests/releases $(ARGS)

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: .venv/.ready
	@status=0; for name in $(BENCHMARKS); do echo "== $$name"; $(BIN)/python -m tests.benchmarks.$$name || status=1; done; exit $$status

fixtures: .venv/.ready .venv-paddle3/.ready
	$(BIN)/progdiff run gm gm+recompute --model mlp --build-only --out runs/fixtures --overwrite
	cp runs/fixtures/gm/main_program.txt.0 fixtures/gm.txt
	cp runs/fixtures/gm+recompute/main_program.txt.0 fixtures/gm_recompute.txt
	$(BIN)/python -c 'import tests.support.jobs as jobs; jobs.commit_sound_jobs()'
	$(BIN)/python -c 'import tests.support.recorded as recorded; recorded.record_all()'

picture: .venv/.ready
	$(BIN)/python docs/make_picture.py

.venv/.ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[$(EXTRA),dev]'
	touch $@

.venv-paddle3/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-paddle3
	.venv-paddle3/bin/pip install --quiet --editable '.[paddle3]'
	.venv-paddle3/bin/pip install --quiet --upgrade --target .venv-paddle3/newest-numpy numpy
	touch $@

.venv-suites/.ready: tests/suites/requirements.txt .venv/.ready
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-suites
	$(BIN)/uv pip install --quiet --compile-bytecode --python .venv-suites --requirement $<
	touch $@

.venv-paddle-%/.ready: .venv/.ready
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(@D) paddlepaddle==$* 'numpy<2.4' 'protobuf<7' setuptools
	touch $@

.venv-quick/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-quick
	.venv-quick/bin/pip install --quiet --editable '.[dev]'
	touch $@
