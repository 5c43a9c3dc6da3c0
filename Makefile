# Needs only Python 3.15+ and make. Where uv is missing, it is installed into .uv/.
UV := $(or $(shell command -v uv),.uv/bin/uv)
# Use the system's CA store, as pip does, so that uv works behind a TLS-intercepting proxy.
export UV_TLS_CA_STORE ?= system
# The tests start many processes, and without cached bytecode each recompiles every library.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: chaos docs demo test lint format wheel-check constraints bench

demo: $(UV)
	$(UV) run --no-dev wakeline demo $(ARGS)

test: $(UV) $(if $(shell command -v npm),tests/interop/node_modules)
	$(UV) run pytest -n 4 --dist worksteal $(ARGS)

docs: $(UV)
	$(UV) run python -m docs.generate_reference

lint: $(UV)
	$(UV) run ruff check
	$(UV) run ruff format --check
	$(UV) run mypy
	$(UV) run lint-imports --no-cache

format: $(UV)
	$(UV) run ruff format
	$(UV) run ruff check --fix

wheel-check: $(UV)
	UV=$(abspath $(UV)) bash .ci/wheel-check

# The versions that the image installs: the newest that pyproject.toml allows.
constraints: $(UV)
	$(UV) export --quiet --upgrade --no-dev --no-emit-project --no-hashes --no-header --no-annotate \
		--output-file constraints.txt

chaos: $(UV)
	$(UV) run python -m tests.chaos $(ARGS)

bench: $(UV)
	$(UV) run --group bench python -m bench $(ARGS)

tests/interop/node_modules: tests/interop/package.json
	cd tests/interop && npm install --no-audit --no-fund --no-package-lock && touch node_modules

.uv/bin/uv:
	python3 -m pip install --quiet --target .uv uv || (python3 -m venv .uv && .uv/bin/pip install --quiet uv)
