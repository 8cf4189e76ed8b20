# The Python programs look for their packages in ../share/penstock.
.PHONY: install-client
install: install-client
install-client:
	install -D scripts/rpc.py $(BINDIR)/penstock-rpc
	install -D scripts/top.py $(BINDIR)/penstock-top
	install -D scripts/qualify.py $(BINDIR)/penstock-qualify
	cd scripts && find penstock_rpc penstock_top penstock_qualify -name '*.py' -exec install -D -m 644 {} $(abspath $(DATADIR))/penstock/{} \;
	install -D -m 644 scripts/completion.sh $(DATADIR)/bash-completion/completions/penstock-rpc
