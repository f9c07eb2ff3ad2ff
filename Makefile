PYTHON ?= python3
VENV := .venv
# An interpreter that has the wanted torch already, as one from conda-forge, saves a download of several GB.
OLDEST_PYTHON ?= python3.10
NEWEST_PYTHON ?= python3.13
PYTEST = $(VENV)/bin/python -m pytest
MARKS = not slow and not broad
LADDER = $(VENV)/bin/python -m tests.gpu
CORE_TESTS := $(addprefix tests/unit/test_,$(addsuffix .py,upstream arguments pickling channel module_globals tripwires flags)) \
	$(addprefix tests/integration/test_,$(addsuffix .py,strategy evaluation training split_batches sharding trials resume \
		step collected loaders regrouping one_model differential failures functions names turned_off new_metrics packing \
		hidden_differences late_differences evaluation_noise guarded_evaluation resumed_programs mutations sharded_writes \
		any_step counts divided_calls unseen_values optimizer_use)) \
	tests/libraries/test_optuna.py tests/libraries/test_optimize.py
STEP_TESTS := $(addprefix tests/integration/test_,$(addsuffix .py,any_step hidden_differences late_differences differential collected pieces \
	evaluation_noise guarded_evaluation counts placement divided_calls unseen_values optimizer_use))
FOR_CORE_TESTS := -e . cmaes hydra-core optuna-integration pytest pytest-timeout tensorboard torchdata 'jsonargparse[signatures]<5'

# Runs the command $(2) on the simulated machine $(1). The simulation needs a CPU build of torch.
define on_simulated_gpus
	@if $(VENV)/bin/python -c 'import sys, torch; sys.exit(torch.backends.cuda.is_built())'; then \
		log=$$(mktemp) && trap 'rm -rf $$log $$log.use' EXIT && \
		$(VENV)/bin/python tests/fake_gpus/run.py $(1) --log $$log -- $(2); \
	else echo "Skipping the simulated GPUs: this torch is a CUDA build. See CONTRIBUTING.md."; fi
endef
EIGHT_CARDS := --gpus 8 --busy 0:14,3:10

.PHONY: demo test test-slow test-steps-on-cards test-steps-on-gpu test-ladder test-gpu test-oldest test-newest lint bench soak

demo: $(VENV)/.demo
	@$(VENV)/bin/python -m lightning_tune_dp._cli.machine
	$(VENV)/bin/python examples/quickstart.py

test: $(VENV)/.dev
	@$(VENV)/bin/python -m compileall -q lightning_tune_dp  # once, for hundreds of processes that may not write bytecode
	$(PYTEST) -m '$(MARKS)'
	$(call on_simulated_gpus,$(EIGHT_CARDS),$(PYTEST) -m '$(MARKS)')

test-slow: $(VENV)/.dev
	$(PYTEST) -m slow
	$(call on_simulated_gpus,$(EIGHT_CARDS),$(PYTEST) -m slow)

test-steps-on-cards: export TEST_ACCELERATOR = gpu
test-steps-on-cards: $(VENV)/.dev
	$(call on_simulated_gpus,--gpus 4,$(PYTEST) $(STEP_TESTS) $(ARGS))

test-steps-on-gpu: $(VENV)/.dev
	TEST_ACCELERATOR=gpu TEST_ONE_CARD=1 $(PYTEST) $(STEP_TESTS) $(ARGS)

test-ladder: $(VENV)/.dev
	$(call on_simulated_gpus,--gpus 1,$(LADDER) --stretch 3)

test-gpu: $(VENV)/.dev
	$(LADDER) $(ARGS)

test-oldest test-newest: test-%: .venv-%/.dev
	.venv-$*/bin/python -m pytest -m 'not slow' $(CORE_TESTS)

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

bench: $(VENV)/.dev
	$(VENV)/bin/python -m benchmarks.run $(ARGS)

soak: $(VENV)/.dev
	$(VENV)/bin/python -m benchmarks.differential
	$(VENV)/bin/python -m benchmarks.soak $(ARGS)

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

.venv-oldest/bin/python:
	$(OLDEST_PYTHON) -m venv --system-site-packages .venv-oldest

.venv-newest/bin/python:
	$(NEWEST_PYTHON) -m venv --system-site-packages .venv-newest

$(VENV)/.demo: pyproject.toml constraints/current.txt | $(VENV)/bin/python
	$(VENV)/bin/pip install --quiet -c constraints/current.txt -e '.[examples]'
	touch $@

$(VENV)/.dev: pyproject.toml constraints/current.txt | $(VENV)/bin/python
	$(VENV)/bin/pip install --quiet -c constraints/current.txt -e '.[dev]'
	touch $@ $(VENV)/.demo

.venv-oldest/.dev: pyproject.toml constraints/oldest.txt | .venv-oldest/bin/python
	.venv-oldest/bin/python -m pip install --quiet -c constraints/oldest.txt $(FOR_CORE_TESTS)
	touch $@

.venv-newest/.dev: pyproject.toml | .venv-newest/bin/python
	.venv-newest/bin/python -m pip install --quiet $(FOR_CORE_TESTS)
	touch $@
