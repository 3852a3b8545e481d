.PHONY: test-apiserver

KUBERNETES_VERSION := 1.34.3

.tools/kubernetes/installed:
	@command -v micromamba >/dev/null || { \
		echo "micromamba is not on PATH. It is needed to install Kubernetes from conda-forge." >&2; exit 1; }
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix $(abspath $(@D)) --override-channels --channel conda-forge \
		kubernetes-server=$(KUBERNETES_VERSION) kubernetes-client=$(KUBERNETES_VERSION) etcd=3.4.16
	touch $@

test-apiserver: $(INSTALLED) .tools/kubernetes/installed
	$(BIN)/pytest -q tests/apiserver
