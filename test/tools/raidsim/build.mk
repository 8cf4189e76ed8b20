$(BUILD)/test/raidsim: $(OBJ)/test/unit/support/check.o $(OBJ)/test/unit/support/random.o
$(BUILD)/test/raidsim: $(call objects,test/tools/simdisk module/bdev/raid) $(OBJ)/lib/bdev/rpc.o
$(BUILD)/test/raidsim: private LDFLAGS += -Wl,--wrap=fiber_share_wait,--wrap=config_save_wait
$(BUILD)/test/raidsim: private LDFLAGS += -Wl,--wrap=fiber_yield_wait,--wrap=rpc_condition_wait
$(BUILD)/test/raidsim: private LDFLAGS += -Wl,--wrap=fiber_sleep_wait
