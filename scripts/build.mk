# The client looks for its package in ../share/penstock.
.PHONY: install-client
install: install-client
install-client:
	install -D scripts/rpc.py $(BINDIR)/penstock-rpc
	cd scripts && find penstock_rpc -name '*.py' -exec install -D -m 644 {} $(abspath $(DATADIR))/penstock/{} \;
