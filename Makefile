PYTHON ?= python3
BIN := .venv/bin

.PHONY: swagger-ui demo test lint fuzz soak bench bench-gpu bench-features lm-eval proto

demo: .venv/installed
	$(BIN)/tartlet run chat --prompt "In three sentences: why is the sky blue?"

test: .venv/installed-dev $(if $(shell command -v npm),tests/node_modules/.package-lock.json)
	GOMP_SPINCOUNT=3000 $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

fuzz: .venv/installed-dev
	FUZZ=20 $(BIN)/pytest --timeout 0 tests/hardening tests/backend/test_state_machine.py \
		tests/backend/test_gguf.py tests/backend/test_starvation.py

# FLAGS="--quick --json" go to the script.
soak: .venv/installed-dev
	$(BIN)/python tests/soak.py $(FLAGS)

bench: .venv/installed-dev
	$(BIN)/python benchmarks/cpu.py $(FLAGS)
	$(BIN)/python benchmarks/quantized.py $(FLAGS)
	$(BIN)/python benchmarks/hybrid.py

bench-gpu: .venv/installed-dev
	$(BIN)/python benchmarks/gpu.py $(FLAGS)

bench-features: .venv/installed-dev
	$(BIN)/python benchmarks/serving.py
	$(BIN)/python benchmarks/host.py
	$(BIN)/python benchmarks/techniques.py
	$(BIN)/python benchmarks/neighbours.py
	$(BIN)/python benchmarks/fair.py
	$(BIN)/python benchmarks/hooks.py
	$(BIN)/python benchmarks/kv.py
	$(BIN)/python benchmarks/long_text.py
	$(BIN)/python benchmarks/openai_route.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/packages.py
	$(BIN)/python benchmarks/replicas.py
	$(BIN)/python benchmarks/agents.py
	$(BIN)/python benchmarks/arrays.py
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/page.py

lm-eval: .venv/installed-dev
	$(BIN)/pip install -c constraints.txt -e '.[dev,lm-eval]'
	$(BIN)/python benchmarks/lm_eval_check.py

proto: .venv/installed-dev
	$(BIN)/python -m grpc_tools.protoc -Ibackend --python_out=backend --pyi_out=backend \
		--grpc_python_out=backend backend/tartlet_backend/protocol/backend.proto

tests/node_modules/.package-lock.json: tests/package.json
	cd tests && npm install --no-audit --no-fund --no-save --loglevel=error
	touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Tartlet needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	touch $@ .venv/installed

SWAGGER_UI = runtime/tartlet/daemon/api/reference/viewer/swagger-ui

# Renews the viewer of /docs with the unchanged files of its newest release.
swagger-ui:
	cd $(SWAGGER_UI) && archive=$$(npm pack --silent swagger-ui-dist) && \
	tar xzf $$archive --strip-components=1 $(addprefix package/,LICENSE NOTICE package.json \
		swagger-ui.css swagger-ui-bundle.js swagger-ui-bundle.js.LICENSE.txt) && rm $$archive
