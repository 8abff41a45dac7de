BIN := .venv/bin
PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)

# Without cached bytecode, each subprocess of the tests would compile JAX's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install quickstart test lint lock

install: .venv/.product

quickstart: .venv/.product
	$(BIN)/awr quickstart --overwrite

test: .venv/.development
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

lint: .venv/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The lock omits PyTorch's CUDA libraries, which depend on the build that pip selects.
lock: .uv/bin/uv
	.uv/bin/uv pip compile pyproject.toml --extra dev --universal --upgrade --no-annotate --quiet \
		--python-version $(PYTHON_VERSION) --custom-compile-command "make lock" -o requirements.txt
	sed -i -E '/^(nvidia-|cuda-|triton)/d' requirements.txt

.uv/bin/uv:
	python3 -m venv .uv
	.uv/bin/pip install --quiet uv

# If $(PYTHON) is not on the PATH, uv locates or downloads that version.
.venv/.python: .python-version
	$(PYTHON) -m venv --clear .venv 2>/dev/null || \
		{ $(MAKE) .uv/bin/uv && .uv/bin/uv venv --clear --seed --python $(PYTHON_VERSION) .venv; }
	touch $@

.venv/.product: pyproject.toml requirements.txt .venv/.python
	$(BIN)/pip install --quiet --no-compile --constraint requirements.txt --editable .
	touch $@

.venv/.development: pyproject.toml requirements.txt .venv/.python
	$(BIN)/pip install --quiet --no-compile --requirement requirements.txt --editable .
	touch $@ .venv/.product
