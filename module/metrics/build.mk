.PHONY: install-alerts
install: install-alerts
install-alerts:
	install -D -m 644 -t $(DATADIR)/penstock module/metrics/alerts.yml
