PYTHON ?= python3
VENV := .venv
OLDEST := .venv-oldest
SIMULATED_GPUS = log=$$(mktemp) && trap 'rm -f $$log' EXIT && \
	$(VENV)/bin/python tests/fake_gpus/run.py --gpus 8 --busy 0:14,3:10 --log $$log --
CORE_TESTS := tests/unit/test_upstream.py tests/unit/test_arguments.py \
	$(addprefix tests/integration/test_,$(addsuffix .py,strategy evaluation training split_batches sharding trials resume)) \
	tests/libraries/test_optuna.py

.PHONY: demo test test-slow test-oldest lint bench soak

demo: $(VENV)/.demo
	$(VENV)/bin/python examples/quickstart.py

# The second run is on a simulated machine. The simulation needs a CPU build of torch.
test: MARKS = not slow
test-slow: MARKS = slow
test test-slow: $(VENV)/.dev
	$(VENV)/bin/python -m pytest -m '$(MARKS)'
	@if $(VENV)/bin/python -c 'import sys, torch; sys.exit(torch.backends.cuda.is_built())'; then \
		$(SIMULATED_GPUS) $(VENV)/bin/python -m pytest -m '$(MARKS)'; \
	else echo "Skipping tests/simulated: this torch is a CUDA build. See CONTRIBUTING.md."; fi

test-oldest: $(OLDEST)/.dev
	$(OLDEST)/bin/python -m pytest -m 'not slow' $(CORE_TESTS)

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

bench: $(VENV)/.dev
	$(VENV)/bin/python -m benchmarks.run $(ARGS)

soak: $(VENV)/.dev
	$(VENV)/bin/python -m benchmarks.differential
	$(VENV)/bin/python -m benchmarks.soak $(ARGS)

$(VENV)/bin/python $(OLDEST)/bin/python:
	$(PYTHON) -m venv $(patsubst %/bin/python,%,$@)

$(VENV)/.demo: pyproject.toml constraints/current.txt | $(VENV)/bin/python
	$(VENV)/bin/pip install --quiet -c constraints/current.txt -e '.[examples]'
	touch $@

$(VENV)/.dev: pyproject.toml constraints/current.txt | $(VENV)/bin/python
	$(VENV)/bin/pip install --quiet -c constraints/current.txt -e '.[dev]'
	touch $@ $(VENV)/.demo

$(OLDEST)/.dev: pyproject.toml constraints/oldest.txt | $(OLDEST)/bin/python
	$(OLDEST)/bin/pip install --quiet -c constraints/oldest.txt -e . pytest pytest-timeout tensorboard
	touch $@
