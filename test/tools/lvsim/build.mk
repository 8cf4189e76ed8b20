$(BUILD)/test/lvsim: $(OBJ)/test/unit/support/check.o $(OBJ)/test/unit/support/random.o
$(BUILD)/test/lvsim: $(call objects,test/tools/simdisk)
$(BUILD)/test/lvsim: private LDFLAGS += -Wl,--wrap=fiber_share_wait,--wrap=job_sleep_wait
$(BUILD)/test/lvsim: private LDFLAGS += -Wl,--wrap=blocking_call_wait
$(BUILD)/test/lvsim: private LDFLAGS += \
	-Wl,--wrap=env_ticks_from_eal,--wrap=env_ticks_from_us,--wrap=env_ticks_to_ns
