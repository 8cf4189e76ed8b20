$(BUILD)/test/movesim: $(OBJ)/test/unit/support/check.o $(OBJ)/test/unit/support/random.o
$(BUILD)/test/movesim: $(call objects,test/tools/simdisk module/bdev/move)
$(BUILD)/test/movesim: private LDFLAGS += \
	-Wl,--wrap=config_save_wait,--wrap=config_rewrite_wait,--wrap=fiber_share_wait \
	-Wl,--wrap=env_ticks_from_us,--wrap=env_ticks_to_ns
