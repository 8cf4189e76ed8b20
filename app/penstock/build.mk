# The service and the manual page, whose flags are the daemon's own help.
UNITDIR := $(DESTDIR)$(PREFIX)/lib/systemd/system
MANDIR := $(DATADIR)/man/man8

.PHONY: install-service
install: install-service
install-service: $(BUILD)/bin/penstock
	install -d $(UNITDIR) $(MANDIR)
	sed 's|@BINDIR@|$(PREFIX)/bin|' app/penstock/penstock.service.in > $(UNITDIR)/penstock.service
	sed 's|@DATADIR@|$(PREFIX)/share|' app/penstock/penstock-drives.service.in \
		> $(UNITDIR)/penstock-drives.service
	install -D -m 644 app/penstock/sysusers.conf $(DESTDIR)$(PREFIX)/lib/sysusers.d/penstock.conf
	$< --help | sed '1,3d; s/-/\\-/g' | sed -e 's|@DOCDIR@|$(PREFIX)/share/doc/penstock|' \
		-e '/@FLAGS@/{r /dev/stdin' -e 'd}' app/penstock/penstock.8.in > $(MANDIR)/penstock.8
	for name in rpc top store perf qualify; do ln -sf penstock.8 $(MANDIR)/penstock-$$name.8; done
