.PHONY: interop-pins systemd-analyze test-interop

interop-pins: $(INSTALLED)
	$(COMPILE) --no-annotate tests/interop/ansible.in -o tests/interop/ansible.txt

.tools/ansible/installed: tests/interop/ansible.txt | $(INSTALLED)
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --require-hashes -r $<
	touch $@

# Debian's packages are unpacked, not installed, so that no service starts.
.tools/debian/%/unpacked:
	rm -rf $(@D) && mkdir -p $(@D)
	[ "$$(id -u)" != 0 ] || apt-get update -qq
	cd $(@D) && apt-get download -qq -o APT::Sandbox::User="$$(id -un)" $* && dpkg --extract *.deb .
	touch $@

# A machine that lacks this does not boot with systemd, so installing it starts nothing.
systemd-analyze:
	@command -v systemd-analyze >/dev/null || { apt-get update -qq && DEBIAN_FRONTEND=noninteractive \
		apt-get install -qq --yes --no-install-recommends systemd >/dev/null; }

# Debian's Alertmanager looks for its templates only here.
TEMPLATES := /usr/share/prometheus/alertmanager

$(TEMPLATES)/default.tmpl: | .tools/debian/prometheus-alertmanager/unpacked
	install -D -m 644 -t $(@D) .tools/debian/prometheus-alertmanager$(@D)/*.tmpl

PEERS := $(foreach package,prometheus prometheus-alertmanager,.tools/debian/$(package)/unpacked)

test-interop: $(INSTALLED) .tools/ansible/installed $(PEERS) $(TEMPLATES)/default.tmpl systemd-analyze
	$(BIN)/pytest -q -n 2 tests/interop
