# Every target sets up .venv by itself, from the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
export PATH := $(CURDIR)/$(BIN):$(PATH)
# uv compiles nothing, so without this every process would compile the libraries again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test quick lint floors floors-short frameworks install-check gpu gpu-contract gpu-quick gpu-tests gpu-1b gpu-8b-lora bench compare-bench resume-bench memory-scaling-bench forgetting-bench retention-bench attack-bench judge-bench prompt-bench context-bench audit-bench ppo-bench ppo-fixture

demo: .venv/base
	$(BIN)/hfplugins demo

QUICK := -m "not launches" --numprocesses 2 --dist loadfile

test: .venv/dev
ifdef ARGS
	$(BIN)/pytest $(ARGS)
else
	$(BIN)/pytest $(QUICK)
	$(BIN)/pytest -m launches --numprocesses 2 --dist loadgroup
endif

quick: .venv/dev
	$(BIN)/pytest $(QUICK)

# The oldest TRL ships no chat templates, so the tests take those of the newest.
OLD_PYTEST = CHAT_TEMPLATES="$$(echo $(CURDIR)/.venv/lib/python*/site-packages/trl/chat_templates)" $(<D)/bin/pytest
SHORT := tests/contract/test_maths.py \
	tests/contract/test_resume.py \
	tests/contract/test_any_host.py::test_the_methods_match_their_oracles_with_trls_default_checkpointing_and_lora \
	tests/contract/test_retain.py::test_it_matches_a_plain_loop_that_holds_the_starting_model \
	tests/methods/test_lisa_epochs.py::test_it_resumes_exactly_from_every_step \
	"tests/comparison/test_verdicts.py::test_the_right_check_fires[loops]" \
	tests/comparison/test_verdicts.py::test_drift_and_loss_are_those_of_a_plain_loop

# The quick tests on the oldest versions that setup.cfg allows.
floors: .venv/floors/ready
	$(OLD_PYTEST) $(or $(ARGS),$(QUICK))

# A part of them for CI, with the torch of constraints.txt.
floors-short: .venv/floors-short/ready
	$(OLD_PYTEST) $(QUICK) $(SHORT)

# The real frameworks, each in an environment of its own. Axolotl needs Python 3.12, which uv finds or fetches.
PYTHON312 ?= 3.12
FRAMEWORKS := $(patsubst %,.venv/%/ready,axolotl llamafactory swift unsloth)

frameworks: $(FRAMEWORKS)
	$(BIN)/pytest tests/frameworks/real --numprocesses 2 --dist loadgroup $(ARGS)

install-check:
	PYTHON=$(PYTHON) tests/install.sh

# On the first visible GPU, offline. Each part can be made alone.
HAS_GPU := $(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'
FIRST_GPU := CUDA_VISIBLE_DEVICES=$$(echo $${CUDA_VISIBLE_DEVICES:-0} | cut -d, -f1) USE_HUB_KERNELS=NO HF_HUB_OFFLINE=1
on_gpu = @if $(HAS_GPU); then $(FIRST_GPU) $(1); else echo "$@: skipped, as torch finds no GPU."; fi

gpu: gpu-contract gpu-quick gpu-tests gpu-1b gpu-8b-lora

gpu-contract: .venv/dev
	$(call on_gpu,$(BIN)/pytest tests/contract -m "not launches" --numprocesses 8)

gpu-quick: .venv/dev
	$(call on_gpu,$(BIN)/pytest --ignore tests/contract --ignore tests/gpu -m "not launches" --numprocesses 8 --dist loadfile)

gpu-tests: .venv/dev
	$(call on_gpu,$(BIN)/pytest tests/gpu --numprocesses 8 --dist worksteal)

gpu-1b gpu-8b-lora: .venv/dev
	$(call on_gpu,$(BIN)/python -m benchmarks.gpu $(@:gpu-%=%))

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

# glibc then reuses freed memory, as a GPU's allocator does. Page faults otherwise swamp small differences in time.
KEEP_MEMORY := MALLOC_MMAP_THRESHOLD_=4000000000 MALLOC_TRIM_THRESHOLD_=4000000000 MALLOC_TOP_PAD_=200000000

bench: .venv/dev
	$(KEEP_MEMORY) $(BIN)/python -m benchmarks.step_time
	$(KEEP_MEMORY) $(BIN)/python -m benchmarks.step_time_booster_constrained_sft
	$(KEEP_MEMORY) $(BIN)/python -m benchmarks.watch_overhead
	$(KEEP_MEMORY) $(BIN)/python -m benchmarks.retain_cost
	$(BIN)/python -m benchmarks.gpu.flops
	$(BIN)/python -m benchmarks.fisher_speed
	$(BIN)/python -m benchmarks.memory_overhead
	$(BIN)/python -m benchmarks.anchor_rollback

compare-bench: .venv/dev
	$(BIN)/python -m benchmarks.compare.speed
	$(KEEP_MEMORY) $(BIN)/python -m benchmarks.compare.alarms

resume-bench: .venv/dev
	$(BIN)/python -m benchmarks.resume_after_kill

memory-scaling-bench: .venv/dev
	$(BIN)/python -m benchmarks.memory_scaling

forgetting-bench: .venv/dev
	$(KEEP_MEMORY) $(BIN)/python -m benchmarks.forgetting --data "$(DATA)"

retention-bench: .venv/dev
	$(KEEP_MEMORY) $(BIN)/python -m benchmarks.refusal_retention --data "$(DATA)"

attack-bench: .venv/dev
	$(KEEP_MEMORY) $(BIN)/python -m benchmarks.attack_strength --data "$(DATA)"

judge-bench: .venv/dev
	$(BIN)/python -m benchmarks.judge.accuracy --data "$(DATA)"

prompt-bench: .venv/dev
	$(KEEP_MEMORY) $(BIN)/python -m benchmarks.prompts.speed
	$(if $(DATA),$(BIN)/python -m pip install --quiet gepa==0.1.4)
	$(if $(DATA),$(KEEP_MEMORY) $(BIN)/python -m benchmarks.prompts.tasks --data "$(DATA)")

context-bench: .venv/dev
	$(KEEP_MEMORY) $(BIN)/python -m benchmarks.context.speed --data "$(DATA)"
	$(KEEP_MEMORY) $(BIN)/python -m benchmarks.context.tasks --data "$(DATA)"

audit-bench: .venv/dev
	$(KEEP_MEMORY) $(BIN)/python -m benchmarks.audit.speed --data "$(DATA)"
	$(KEEP_MEMORY) $(BIN)/python -m benchmarks.audit.rare
	$(KEEP_MEMORY) $(BIN)/python -m benchmarks.audit.loop

OLD := .venv/trl011/bin/python

ppo-bench: .venv/dev $(OLD)
	$(BIN)/python -m benchmarks.ppo.speed --old-python $(OLD)
	$(if $(DATA),$(BIN)/python -m benchmarks.ppo.sentiment --old-python $(OLD) --data "$(DATA)")

ppo-fixture: $(OLD)
	$(OLD) -m tests.ppo.trl011.record

# The last TRL with `PPOTrainer.step`, as an oracle and a baseline.
$(OLD):
	$(PYTHON) -m venv .venv/trl011
	$@ -m pip install --quiet torch==2.13.0 || (rm -r .venv/trl011; false)
	$@ -m pip install --quiet trl==0.11.4 transformers==4.45.2 accelerate==1.0.1 peft==0.13.2 rich || (rm -r .venv/trl011; false)

FLOORS := sed -n 's/^ *\([a-z-]*\)>=\([^,]*\).*/\1==\2/p' setup.cfg
UV := $(BIN)/uv --quiet --system-certs

# The image processors of transformers 5.6 need torchvision.
.venv/floors/ready: setup.cfg | .venv/dev
	$(UV) venv --clear --python $(BIN)/python $(@D)
	$(FLOORS) > $(@D)/floors.txt
	$(UV) pip install --python $(@D) --constraint $(@D)/floors.txt --editable '.[deepspeed,harness,metrics,plots,dev]' torchvision
	touch $@

.venv/floors-short/ready: setup.cfg constraints.txt | .venv/dev
	$(UV) venv --clear --python $(BIN)/python $(@D)
	$(BIN)/pip --python $(@D) install --quiet --no-compile --no-deps --constraint constraints.txt torch==2.13.0
	$(FLOORS) | grep -v ^torch= > $(@D)/floors.txt
	$(UV) pip install --python $(@D) --constraint $(@D)/floors.txt --editable . pytest pytest-timeout pytest-xdist
	touch $@

.venv/axolotl/ready: PACKAGES := $(PYTHON312) axolotl==0.21.0 torch==2.13.0
.venv/llamafactory/ready: PACKAGES := $(BIN)/python llamafactory==0.9.5 torch==2.8.0 torchaudio==2.8.0
.venv/swift/ready: PACKAGES := $(BIN)/python ms-swift==4.6.0 torch==2.8.0 torchvision
.venv/unsloth/ready: PACKAGES := $(PYTHON312) unsloth==2026.10.9 torch==2.13.0
$(FRAMEWORKS): setup.cfg | .venv/dev
	tests/frameworks/real/install.sh $(@D) $(PACKAGES)
	touch $@

# torch goes first: DeepSpeed's build looks for it, and other packages would pull in a release of their own choice.
.venv/base: setup.cfg constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) torch==2.13.0
	$(PIP) --editable .
	touch $@

.venv/dev: .venv/base
	$(PIP) --editable '.[deepspeed,harness,metrics,plots,dev]'
	touch $@
