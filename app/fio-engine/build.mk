# The engine is a shared object with the whole product in it. It gets objects of its own, so that
# the programs do not pay for position-independent code and its slower thread-local variables.
OWN_RULES := $(OWN_RULES) $(HERE)
FIO_ENGINE := $(BUILD)/fio/spdk_bdev
FIO_OBJECTS := $(patsubst $(OBJ)/%,$(OBJ)/pic/%,$(call objects,$(HERE)) $(PRODUCT_OBJECTS))

$(OBJ)/pic/lib/env/%: private CPPFLAGS += $(DPDK_CFLAGS)
$(OBJ)/$(HERE)/engine.% $(OBJ)/pic/$(HERE)/engine.%: private CPPFLAGS += \
	-isystem $(FIO_SOURCE) -include $(FIO_SOURCE)/config-host.h

$(OBJ)/pic/%.o: %.c $(BUILD)/config.mk Makefile
	$(call show,CC,$@) $(CCACHE) $(CC) $(CPPFLAGS) $(CFLAGS) -fPIC -fno-semantic-interposition -MMD -MP -c -o $@ $<

# fio has functions with the same names as some of ours, so only the engine's table is exported. Our
# threads outlive fio's jobs, so its dlclose() must not unload their code.
$(FIO_ENGINE): private LDFLAGS += -shared -fPIC -Wl,-z,nodelete,-z,lazy,--version-script=$(filter %.map,$^)
$(FIO_ENGINE): $(FIO_OBJECTS) $(HERE)/exports.map $(SOURCE_LIST)
	$(link)

.PHONY: install-fio
all: $(FIO_ENGINE)
install: install-fio
install-fio: $(FIO_ENGINE)
	install -D -m 644 -t $(DESTDIR)$(PREFIX)/lib/penstock/fio $<

-include $(FIO_OBJECTS:.o=.d)
