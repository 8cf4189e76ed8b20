# Builds everything under $(BUILD). Sources are found by wildcard, so adding one needs no edit here.
#
#   make                    the programs: app/NAME/*.c gives build/bin/NAME
#   make tests              also test/unit/test_X.c as build/test/test_X,
#                           and test/tools/NAME/*.c as build/test/NAME
#   make install            honours DESTDIR
#   make BUILD=build-asan   a variant made by ./configure --build-dir=build-asan
#
# A folder may hold a build.mk, in which $(HERE) is that folder (use it with := or in a rule's
# first line). It can add to LDLIBS, add prerequisites to `all`, `tests`, `install` or a program,
# set flags with `$(OBJ)/$(HERE)/%: private CPPFLAGS += ...`, and add itself to OWN_RULES where it
# is not to be linked as a program.

BUILD ?= $(or $(firstword $(subst /, ,$(filter build/% build-%,$(MAKECMDGOALS)))),$(PENSTOCK_BUILD),build)
OBJ := $(BUILD)/obj

MAKEFLAGS += --no-builtin-rules
.DELETE_ON_ERROR:
.PHONY: all tests tidy install clean
all:

fragments = $(wildcard $(foreach top,lib module app scripts test,$(top)/$1 $(top)/*/$1 $(top)/*/*/$1))

# Only the probes know what they depend on, so they run each time, with the options of the last run.
ifneq ($(MAKECMDGOALS),clean)
ifeq ($(wildcard $(BUILD)/configured),)
CONFIGURE := ./configure --build-dir=$(BUILD)
else
CONFIGURE := bash -c "$$(cat $(BUILD)/configured) --build-dir=$(BUILD) --recheck"
endif
$(if $(shell $(CONFIGURE) >&2 || echo failed),$(error configure failed))
include $(BUILD)/config.mk
endif

CPPFLAGS := -D_GNU_SOURCE -Iinclude $(DEPENDENCY_CFLAGS)
# Without the checkout's path in them, objects are reproducible and ccache shares them among clones.
CFLAGS := -std=gnu11 -pthread -Wall -Wextra $(WERROR) $(CODE_FLAGS) -ffile-prefix-map=$(CURDIR)=.
# Binding a symbol late would spill the vector registers, with any key in them, onto a stack.
LDFLAGS := -Wl,--as-needed,-z,now $(LINK_FLAGS)
LDLIBS := $(DPDK_LIBS) $(DEPENDENCY_LIBS) -lm
# Not in config.mk: it changes no object, so its coming or going should rebuild none.
CCACHE := $(if $(findstring ccache,$(CC)),,$(shell command -v ccache))
CLANG_TIDY := clang-tidy
BINDIR := $(DESTDIR)$(PREFIX)/bin
DATADIR := $(DESTDIR)$(PREFIX)/share
PAGES := README.md $(wildcard doc/*.md)

$(OBJ)/lib/env/%: private CPPFLAGS += $(DPDK_CFLAGS)
$(OBJ)/test/%: private CPPFLAGS += -I. -Itest/unit $(CUNIT_CFLAGS)

# V=1 shows the commands.
show = $(if $(V),,@printf '  %-5s %s\n' $1 $2;) mkdir -p $(@D);
present = $(filter-out $(addsuffix /%,$(LEFT_OUT)),$(wildcard $1))
objects = $(patsubst %.c,$(OBJ)/%.o,$(call present,$(addsuffix /*.c,$1)))
folders = $(filter-out $(OWN_RULES),$(patsubst %/,%,$(sort $(dir $(call present,$1/*/*.c)))))
link = $(call show,LINK,$@) $(CC) $(CFLAGS) $(LDFLAGS) -o $@ $(filter %.o,$^) $(filter %.a,$^) $(LDLIBS)

SOURCES := $(call present,lib/*/*.c module/*/*.c module/*/*/*.c app/*/*.c test/*/*.c test/*/*/*.c)
LIB_OBJECTS := $(call objects,lib/*)
# Modules and RPC methods register themselves from constructors, and nothing refers to them. So
# programs take every object, while tests take from the archive only what they use.
PRODUCT_OBJECTS := $(LIB_OBJECTS) $(call objects,module/* module/*/*)
LIB_ARCHIVE := $(BUILD)/libpenstock.a

# Changes when a source file comes or goes, so that what held its object is linked again.
SOURCE_LIST := $(BUILD)/sources
ifneq ($(MAKECMDGOALS),clean)
$(shell echo $(SOURCES) | cmp -s - $(SOURCE_LIST) || echo $(SOURCES) > $(SOURCE_LIST))
endif

$(foreach fragment,$(call present,$(call fragments,build.mk)), \
	$(eval HERE := $(patsubst %/build.mk,%,$(fragment)))$(eval include $(fragment)))

PROGRAMS := $(patsubst app/%,$(BUILD)/bin/%,$(call folders,app))
TEST_TOOLS := $(patsubst test/tools/%,$(BUILD)/test/%,$(call folders,test/tools))
UNIT_TESTS := $(patsubst test/unit/%.c,$(BUILD)/test/%,$(wildcard test/unit/test_*.c))

all: $(PROGRAMS)
tests: all $(TEST_TOOLS) $(UNIT_TESTS)
tidy: $(SOURCES:%.c=$(OBJ)/%.tidy)

$(OBJ)/%.o: %.c $(BUILD)/config.mk Makefile
	$(call show,CC,$<) $(CCACHE) $(CC) $(CPPFLAGS) $(CFLAGS) -MMD -MP -c -o $@ $<

# By way of the object, a file is checked again when one of its headers changes.
$(SOURCES:%.c=$(OBJ)/%.tidy): $(OBJ)/%.tidy: %.c $(OBJ)/%.o .clang-tidy
	$(call show,TIDY,$<) $(CLANG_TIDY) --quiet $< -- $(CPPFLAGS) -std=gnu11 -fno-caret-diagnostics && touch $@

$(LIB_ARCHIVE): $(LIB_OBJECTS) $(SOURCE_LIST)
	$(call show,AR,$@) rm -f $@ && $(AR) rcsT $@ $(LIB_OBJECTS)

$(UNIT_TESTS): private LDLIBS += $(CUNIT_LIBS)
$(UNIT_TESTS): $(BUILD)/test/%: $(OBJ)/test/unit/%.o $(call objects,test/unit/support) $(LIB_ARCHIVE)
	$(link)

install: all
	install -D -t $(BINDIR) $(PROGRAMS)
	install -D -m 644 -t $(DATADIR)/doc/penstock LICENSE $(PAGES)
	cd $(DATADIR)/doc/penstock && sed -i -f $(CURDIR)/scripts/installed_pages.sed $(notdir $(PAGES))
	install -D -m 644 -t $(DATADIR)/doc/penstock/plots doc/plots/*.svg

clean:
	rm -rf $(OBJ) $(BUILD)/bin $(BUILD)/test $(LIB_ARCHIVE)

-include $(SOURCES:%.c=$(OBJ)/%.d)

.SECONDEXPANSION:
$(PROGRAMS): $(BUILD)/bin/%: $$(call objects,app/$$*) $(PRODUCT_OBJECTS) $(SOURCE_LIST)
	$(link)

$(TEST_TOOLS): $(BUILD)/test/%: $$(call objects,test/tools/$$*) $(LIB_ARCHIVE)
	$(link)
