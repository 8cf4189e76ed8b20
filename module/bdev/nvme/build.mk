$(addprefix $(BUILD)/test/,test_bdev_nvme test_real_drives test_nvme_send test_nvme_bounce): $(call objects,$(HERE) lib/bdev)

.PHONY: install-setup
install: install-setup
install-setup:
	install -D -t $(DATADIR)/penstock/scripts scripts/setup.sh scripts/gen_nvme.sh
	install -D -m 644 -t $(DATADIR)/penstock/scripts/lib scripts/lib/pci.sh scripts/lib/drive_use.sh
