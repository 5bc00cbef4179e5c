PYTHON ?= python3
STORE ?= memory
VENV := .venv

.PHONY: demo test bench soak simulate

demo: $(VENV)/.installed
	@scripts/install-servers $(STORE) $(if $(filter zookeeper,$(STORE)),redis)
	@PYTHONPATH=tests $(VENV)/bin/python examples/demo.py --store $(STORE) $(ARGS)

test: $(VENV)/.installed
	scripts/install-servers redis zookeeper rabbitmq postgresql
	$(VENV)/bin/pip install --quiet tox tox-uv
	scripts/with-pythons 3.10 3.14 -- $(VENV)/bin/tox $(ARGS)

bench: $(VENV)/.installed
	scripts/install-servers redis zookeeper
	$(VENV)/bin/pip install --quiet --requirement benchmarks/requirements.txt
	PYTHONPATH=tests $(VENV)/bin/python -m benchmarks $(ARGS)

soak: $(VENV)/.installed
	scripts/install-servers redis zookeeper rabbitmq
	$(VENV)/bin/pip install --quiet psutil
	PYTHONPATH=tests $(VENV)/bin/python -m soak $(ARGS)

simulate: $(VENV)/.installed
	$(VENV)/bin/pip install --quiet greenlet
	PYTHONPATH=tests $(VENV)/bin/python -m simulator $(ARGS)

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --editable '.[zookeeper]'
	@touch $@
