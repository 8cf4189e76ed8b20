$(BUILD)/test/lvsim: $(OBJ)/test/unit/support/check.o $(OBJ)/test/unit/support/random.o
