# `make fuzzers` links test/fuzz/NAME.c as $(BUILD)/fuzz/NAME. It needs the build that
# scripts/stages/70-fuzz.sh configures.
FUZZERS := $(patsubst $(HERE)/%.c,$(BUILD)/fuzz/%,$(wildcard $(HERE)/*.c))

.PHONY: fuzzers
fuzzers: $(FUZZERS)

# support/main.c runs libFuzzer's main() in a fiber.
$(FUZZERS): private LDFLAGS += -fsanitize=fuzzer -Wl,--wrap=main
$(FUZZERS): $(BUILD)/fuzz/%: $(OBJ)/$(HERE)/%.o $(call objects,$(HERE)/support) $(PRODUCT_OBJECTS) $(SOURCE_LIST)
	$(link)
