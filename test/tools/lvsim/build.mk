$(BUILD)/test/lvsim: $(OBJ)/test/unit/support/check.o $(OBJ)/test/unit/support/random.o
$(BUILD)/test/lvsim: $(call objects,test/tools/simdisk)
$(BUILD)/test/lvsim: private LDFLAGS += -Wl,--wrap=fiber_share_wait,--wrap=env_ticks_to_ns,--wrap=job_sleep_wait
