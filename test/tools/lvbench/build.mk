$(BUILD)/test/lvbench: $(PRODUCT_OBJECTS) $(OBJ)/test/unit/support/check.o $(OBJ)/test/unit/support/random.o
