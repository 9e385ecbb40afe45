# Every target makes its own virtual environment in .venv on first use.
PYTHON_VERSION := $(shell cat .python-version)
VENV_PYTHON := $(or $(PYTHON),python$(PYTHON_VERSION))
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
# Two processes on two cores, whose idle threads must not spin.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist worksteal

MODEL ?= demo
IMAGE ?= weights/demo.jpg
SYSTEMS ?= aarch64 windows

.PHONY: demo test test-all test-light test-emulated lint format docs weights bench gpu-check demo-model clean

demo: $(VENV)/.run  ## detect objects in an image; MODEL= and IMAGE= choose others
	$(BIN)/darknet-py detect "$(MODEL)" "$(IMAGE)"
ifeq ($(MODEL),demo)
	@echo "That was the embedded model, which knows only shapes. For the real YOLOv3 (a 248 MB download):"
	@echo "  make demo MODEL=yolov3 IMAGE=photo.jpg"
endif

test: lint  ## ruff, mypy and the quick tests
	$(PYTEST) -m "not slow"

test-all: lint $(VENV)/.examples $(VENV)/opencv4  ## the same with the slow tests and the manual's examples
	OPENCV4=$(abspath $(VENV)/opencv4) $(PYTEST)

test-light:  ## make the light installation and test it, on Python 3.15 if that is installed
	$(or $(PYTHON),$(shell python3.15 -c "import sys; print(sys.executable)" 2>/dev/null),$(VENV_PYTHON)) \
		tests/platforms/check_light_installation.py

test-emulated: | $(BIN)/python  ## compare detections with C's under QEMU and Wine; SYSTEMS= chooses one
	for system in $(SYSTEMS); do \
		PYTHON=$(BIN)/python tests/platforms/emulate.sh $$system tests/platforms/check_detections.py yolo-fastest-1.1 \
			|| exit; \
	done

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(VENV)/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

docs: $(VENV)/.run  ## regenerate the reference in docs/api.md from the docstrings
	$(BIN)/python docs/generate_api.py

weights: $(VENV)/.run  ## download the official YOLOv3 files into weights/
	$(BIN)/darknet-py download yolov3 yolov3-tiny darknet53.conv.74 --to weights

bench: $(VENV)/.bench  ## time us beside OpenVINO, ONNX Runtime, OpenCV and C Darknet
	$(BIN)/python benchmarks/peers.py $(ARGS)

gpu-check:  ## check a GPU against the CPU and time it, with the torch of PYTHON (default: python3)
	$(or $(PYTHON),python3) benchmarks/gpu_check.py $(ARGS)

demo-model: $(VENV)/.run  ## train the embedded model again
	rm -rf build/scenes build/demo
	$(BIN)/darknet-py scenes build/scenes --count 5000
	$(BIN)/darknet-py detector train build/scenes/scenes.data weights/demo.cfg -map --backup build/demo
	cp build/demo/demo_final.weights weights/demo.weights
	@echo "Now record OpenCV 4's output for it again: see tests/compat/opencv4/recipe.py"

clean:
	rm -rf $(VENV) build dist *.egg-info .mypy_cache .pytest_cache .ruff_cache

$(BIN)/python:
	@$(VENV_PYTHON) -c "" 2>/dev/null || { \
		echo "$(VENV_PYTHON) was not found. Install it with 'uv python install $(PYTHON_VERSION)' or from python.org,"; \
		echo "or give its path: make PYTHON=/path/to/python"; exit 1; } >&2
	$(VENV_PYTHON) -m venv $(VENV)

$(VENV)/.run: setup.cfg constraints.txt | $(BIN)/python
	$(INSTALL) .
	@touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: setup.cfg constraints.txt | $(BIN)/python
	$(INSTALL) ".[$*]"
	@touch $@ $(VENV)/.run

# Albumentations' own dependencies would write opencv-python-headless over our OpenCV.
$(VENV)/.examples: $(VENV)/.dev
	$(INSTALL) ".[examples]"
	$(BIN)/python -m pip install --quiet --no-deps albumentations==2.0.8 albucore==0.0.24
	@touch $@

# OpenCV 4 is the last version that reads Darknet files. Tests run it in a child process, as a reference.
$(VENV)/opencv4: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --target $@ "opencv-python-headless<5"
