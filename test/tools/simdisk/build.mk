# No program: the simulations link its objects.
OWN_RULES := $(OWN_RULES) $(HERE)

# The simulations replace clocks and saves with --wrap, which misses calls that link-time
# optimisation has resolved. So the files that define those functions are compiled without it, and
# those that read the clock are compiled to call for it.
WRAPPED := $(addprefix lib/control/,fiber helper wait) lib/env/eal lib/job/job lib/rpc/state lib/rpc/wait
TIMED := lib/reactor/loop.c $(wildcard $(patsubst %,lib/%/*.c,bdev control job lvstore throttle))
WRAPPED := $(sort $(WRAPPED) $(basename $(shell grep -l 'env_ticks()' $(TIMED))))
$(foreach name,lvsim movesim raidsim,$(BUILD)/test/$(name)): $(WRAPPED:%=$(OBJ)/%.plain.o)
$(OBJ)/%.plain.o: %.c $(OBJ)/%.o
	$(call show,CC,$<) $(CCACHE) $(CC) $(CPPFLAGS) $(CFLAGS) -fno-lto -DENV_NO_INLINE_TICKS -c -o $@ $<
