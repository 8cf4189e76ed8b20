$(OBJ)/$(HERE)/%: private CPPFLAGS += $(DPDK_CFLAGS)
