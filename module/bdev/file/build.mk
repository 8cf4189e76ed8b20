$(BUILD)/test/test_bdev_file: $(call objects,$(HERE))
