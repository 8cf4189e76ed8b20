$(BUILD)/test/raidsim: $(OBJ)/test/unit/support/check.o $(OBJ)/test/unit/support/random.o
$(BUILD)/test/raidsim: $(call objects,test/tools/simdisk) $(OBJ)/lib/bdev/rpc.o
$(BUILD)/test/raidsim: $(filter-out %/record.o,$(call objects,module/bdev/raid))
$(BUILD)/test/raidsim: private LDFLAGS += -Wl,--wrap=fiber_share_wait,--wrap=fiber_yield_wait
$(BUILD)/test/raidsim: private LDFLAGS += -Wl,--wrap=fiber_sleep_wait,--wrap=rpc_condition_wait
