BUNDLE_PINS := infra/gpufleet_infra/pins
BUNDLES := $(basename $(wildcard functions/gpufleet/clouds/*/bundle.in $(BUNDLE_PINS)/*/bundle.in))

.PHONY: deploy-pins test-deployed

deploy-pins: $(INSTALLED)
	for bundle in $(BUNDLES); do \
		$(COMPILE) --no-annotate $(BUNDLE_PINS)/common.in $$bundle.in --excludes $(BUNDLE_PINS)/unused.in \
			--constraint requirements/dev.txt -o $$bundle.txt || exit; \
	done
	for tool in runtime ministack; do \
		$(COMPILE) --no-annotate tests/deployed/$$tool.in -o tests/deployed/$$tool.txt || exit; \
	done

# Both run on the Python that Lambda does; ministack's botocore conflicts with ours.
.tools/%/installed: tests/deployed/%.txt | $(INSTALLED)
	python="$$($(BIN)/python -m gpufleet_infra.runtime)" && \
		$(BIN)/uv venv --quiet --clear --python "$$python" $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --require-hashes -r $<
	touch $@

.tools/cdk/installed: package.json
	@command -v npm >/dev/null || { echo "Node.js and npm are needed for the CDK command line." >&2; exit 1; }
	mkdir -p $(@D)
	cp package.json $(@D)
	npm install --prefix $(@D) --no-package-lock --ignore-scripts --no-audit --no-fund --no-update-notifier
	touch $@

test-deployed: $(INSTALLED) .tools/runtime/installed .tools/ministack/installed .tools/cdk/installed
	$(BIN)/pytest -q -n 2 --dist loadfile tests/deployed
