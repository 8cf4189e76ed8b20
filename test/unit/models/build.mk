# Unlike support/, a model is linked only into the tests that use it.
$(addprefix $(BUILD)/test/,test_virtq test_virtq_recovery test_wake_up_vhost): $(OBJ)/$(HERE)/ring_driver.o
$(addprefix $(BUILD)/test/,test_bdev_barrier test_bdev_cache test_bdev_io test_bdev_life test_bdev_qos test_mirror test_threads): $(OBJ)/$(HERE)/disk.o
$(addprefix $(BUILD)/test/,test_nvme test_bdev_nvme test_real_drives test_nvme_send test_nvme_bounce): $(OBJ)/$(HERE)/nvme_model.o
$(addprefix $(BUILD)/test/,test_bdev_children test_bdev_replace): $(addprefix $(OBJ)/$(HERE)/,disk.o filter.o load.o)
$(BUILD)/test/test_bdev_replace: $(call objects,module/bdev/split)
$(addprefix $(BUILD)/test/,test_wake_up_nvme test_wake_up_vhost): $(OBJ)/$(HERE)/restless_guest.o
$(BUILD)/test/test_bdev_512e: $(OBJ)/$(HERE)/disk.o $(call objects,module/bdev/512e)
