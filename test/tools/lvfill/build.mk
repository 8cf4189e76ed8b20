$(BUILD)/test/lvfill: $(PRODUCT_OBJECTS)
