# Each target sets up what it needs in an environment of its own. PYTHON must be 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench-accuracy bench-speed bench-chart bench-onnx bench-evidence bench-gpu

demo: .venv/has-transformers
	$(BIN)/python -m qpass.demo

test: .venv/has-dev
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadgroup

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# DATA is a folder with wikitext2-valid.txt and wikitext2-test.txt. ARGS goes to the benchmark; try ARGS=--help.
bench-accuracy: .venv/peers .venv-llm-compressor/peers
	$(BIN)/python -m bench.accuracy --data "$(DATA)" --llm-compressor .venv-llm-compressor/bin/python $(ARGS)

bench-speed: .venv/peers
	$(BIN)/python -m bench.speed $(if $(DATA),--data "$(DATA)") $(ARGS)

# ARGS names the JSON files of bench-speed, and the --output.
bench-chart: .venv/peers
	$(BIN)/python -m bench.chart $(ARGS)

# DATA also has sst2-calibration.tsv and sst2-dev.tsv.
bench-onnx: .venv/peers
	$(BIN)/python -m bench.onnx_decoder --data "$(DATA)" $(ARGS)
	$(BIN)/python -m bench.onnx_encoder --data "$(DATA)" $(ARGS)
	$(BIN)/python -m bench.onnx_images $(ARGS)

# ARGS starts with budget, sensitivity or failures.
bench-evidence: .venv/has-dev
	$(BIN)/python -m bench.evidence --data "$(DATA)" $(ARGS)

bench-gpu: .venv/has-dev
	$(BIN)/python -m bench.gpu $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

.venv/peers: bench/requirements.txt .venv/has-dev
	$(BIN)/python -m pip install --quiet --requirement $<
	touch $@

.venv-llm-compressor/peers: bench/requirements-llm-compressor.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	touch $@
