PYTHON ?= python3
BIN := .venv/bin

# Without cached bytecode, every process would compile PyTorch and Transformers again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-quick browser check-gpu

# Pass flags as: make run ARGS="--config smoke"
run: .venv/installed-run
	$(BIN)/accelerate launch --quiet --num_processes 1 --num_machines 1 --mixed_precision no --dynamo_backend no \
		recipes/sft_then_ppo.py $(ARGS)

test: .venv/installed-test browser
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@# mypy has one thread, so it runs beside the tests. Either one's failure fails the target.
	@# tests/conftest.py puts the slow files first. xdist would put them last, since they have few tests.
	$(BIN)/mypy & $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder && wait $$!

# Every package in under two minutes: it leaves out the type check, the browser and the tests that are marked slow.
test-quick: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow"

# The pages are tested in Chromium: the system's, Debian's where we may install it, or else Playwright's own.
browser: .venv/installed-test
	@if command -v chromium >/dev/null || command -v chromium-browser >/dev/null; then :; \
	elif [ "$$(id -u)" = 0 ] && grep -qsx ID=debian /etc/os-release; then \
		apt-get update -qq && \
		DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends chromium fonts-dejavu-core; \
	else $(BIN)/playwright install chromium; fi

# Tries the presets, a resume and the benchmarks on a GPU. Give it longer as: make check-gpu ARGS="--minutes 20"
check-gpu: .venv/installed-check
	PYTHONPATH=benchmarks $(BIN)/python checks/check_gpu.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed-run: EXTRAS := rapidocr,metrics
.venv/installed-check: EXTRAS := rapidocr,vision,quantization
.venv/installed-test: EXTRAS := dev
.venv/installed-run .venv/installed-check .venv/installed-test: setup.cfg | $(BIN)/python
	$(BIN)/pip install --no-compile --editable ".[$(EXTRAS)]"
	@# The OCR and YOLO packages bring the OpenCV build that needs libGL, which servers lack.
	$(BIN)/python -c "import cv2" || $(BIN)/pip install --force-reinstall --no-deps opencv-python-headless
	touch $@
