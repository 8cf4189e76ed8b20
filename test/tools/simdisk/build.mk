# No program: the simulations link its objects.
OWN_RULES := $(OWN_RULES) $(HERE)

# The simulations replace clocks and saves with --wrap, which misses calls that link-time
# optimisation has resolved. So the files that define those functions are compiled without it.
WRAPPED := lib/control/fiber lib/control/wait lib/env/eal lib/job/job lib/rpc/state lib/rpc/wait
$(foreach name,lvsim movesim raidsim,$(BUILD)/test/$(name)): $(WRAPPED:%=$(OBJ)/%.plain.o)
$(OBJ)/%.plain.o: %.c $(OBJ)/%.o
	$(call show,CC,$<) $(CCACHE) $(CC) $(CPPFLAGS) $(CFLAGS) -fno-lto -c -o $@ $<
