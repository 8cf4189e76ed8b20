# No program: the simulations link its objects.
OWN_RULES := $(OWN_RULES) $(HERE)
