/*
 * The entries of the configuration, in the order of their subsystems, their stages and their age.
 *
 * Each keeps its own lines of the state file, so a change costs the encoding of one object and a
 * copy of the rest.
 */
#include "entry.h"

#include <penstock/take_over.h>
#include <search.h>
#include <string.h>

struct section {
	char *subsystem;
	struct list stages[CONFIG_STAGE_COUNT];
	struct list link;
};

static struct list sections = LIST_INIT(sections);
static struct list changed = LIST_INIT(changed);
static void *tree; /* the entries that have a key */
static bool text_has_changed;

#define for_each_entry(entry, section)                                  \
	for (const struct list *stage_ = (section)->stages;             \
	     stage_ < (section)->stages + CONFIG_STAGE_COUNT; stage_++) \
		list_for_each(entry, stage_, link)

static struct section *section_of(const char *subsystem)
{
	struct section *section;

	list_for_each(section, &sections, link)
		if (!strcmp(section->subsystem, subsystem))
			return section;
	section = zalloc(sizeof(*section));
	section->subsystem = string_copy(subsystem);
	for (enum config_stage stage = 0; stage < CONFIG_STAGE_COUNT; stage++)
		list_init(&section->stages[stage]);
	list_append(&sections, &section->link);
	return section;
}

/* Those that only a state file names come last. */
static void sort_sections(void)
{
	json_auto_t *order = rpc_subsystems_describe();

	for (size_t i = json_array_size(order); i--;) {
		const json_t *name = json_object_get(json_array_get(order, i), "subsystem");
		struct section *section = section_of(json_string_value(name));

		list_remove(&section->link);
		list_insert_after(&sections, &section->link);
	}
}

/* Entries. */

static int compare(const void *a, const void *b)
{
	return strcmp(((const struct config_entry *)a)->key, ((const struct config_entry *)b)->key);
}

static char *key_of(const struct config_kind *kind, const char *name)
{
	return string_printf("%s\n%s", kind->name, name);
}

struct config_entry *entry_find(const struct config_kind *kind, const char *name)
{
	if (!name)
		return NULL;

	AUTO_FREE char *key = key_of(kind, name);
	struct config_entry **found = tfind(&(struct config_entry){.key = key}, &tree, compare);

	return found ? *found : NULL;
}

struct config_entry *entry_create(const char *subsystem, const struct config_kind *kind,
				  const char *name)
{
	struct config_entry *entry = zalloc(sizeof(*entry));

	entry->kind = kind;
	entry->pending = json_array();
	if (name && !entry_find(kind, name)) {
		entry->key = key_of(kind, name);
		if (!tsearch(entry, &tree, compare))
			abort(); /* as zalloc() does */
	}
	list_append(&section_of(subsystem)->stages[kind ? kind->stage : CONFIG_LAST], &entry->link);
	ref_hold(&entry->ref);
	return entry;
}

void entry_release(struct config_entry *entry)
{
	if (!ref_release(&entry->ref))
		return;
	json_decref(entry->pending);
	json_decref(entry->undo);
	rpc_text_free(&entry->text);
	free(entry->key);
	free(entry);
}

void entry_changed(struct config_entry *entry)
{
	if (entry->ref.going)
		return;
	take_over_changed(TAKE_OVER_OBJECTS, "the configuration");
	if (entry->object || json_array_size(entry->pending)) {
		if (!list_is_linked(&entry->changed_link))
			list_append(&changed, &entry->changed_link);
	} else {
		ref_retire(&entry->ref);
		if (entry->key)
			tdelete(entry, &tree, compare);
		list_remove(&entry->link);
		list_remove(&entry->changed_link);
		text_has_changed |= entry->text.length > 0;
		entry_release(entry);
	}
	state_save_soon();
}

/* Pending calls. */

void entry_add_pending(struct config_entry *entry, json_t *call)
{
	rpc_count_guests_disk(call_method(call), call_params(call), 1);
	json_array_append_new(entry->pending, call);
	entry_changed(entry);
}

static void remove_call(struct config_entry *entry, size_t index)
{
	const json_t *call = json_array_get(entry->pending, index);

	rpc_count_guests_disk(call_method(call), call_params(call), -1);
	json_array_remove(entry->pending, index);
}

void entry_drop_call(struct config_entry *entry, const json_t *call)
{
	for (size_t i = 0; i < json_array_size(entry->pending); i++) {
		if (json_array_get(entry->pending, i) == call) {
			remove_call(entry, i);
			entry_changed(entry);
			return;
		}
	}
}

void entry_drop_calls(struct config_entry *entry)
{
	for (size_t i = json_array_size(entry->pending); i--;)
		remove_call(entry, i);
	entry_changed(entry);
}

bool entry_is_unmade(const struct config_entry *entry)
{
	const json_t *first = json_array_get(entry->pending, 0);

	return first && effect_of(call_method(first))->verb == RPC_VERB_MAKE;
}

struct config_entry **entries_with_pending(void)
{
	struct config_entry *entry, **found;
	const struct section *section;
	size_t count = 0;

	sort_sections();
	list_for_each(section, &sections, link)
		for_each_entry(entry, section)
			count += json_array_size(entry->pending) > 0;
	found = zalloc((count + 1) * sizeof(struct config_entry *));
	count = 0;
	list_for_each(section, &sections, link) {
		for_each_entry(entry, section) {
			if (json_array_size(entry->pending)) {
				ref_hold(&entry->ref);
				found[count++] = entry;
			}
		}
	}
	return found;
}

const json_t *config_pending(const struct config_kind *kind, const char *name)
{
	const struct config_entry *entry = entry_find(kind, name);

	return entry && entry_is_unmade(entry) ? call_params(json_array_get(entry->pending, 0))
					       : NULL;
}

void config_drop_pending(const struct config_kind *kind, const char *name)
{
	if (config_pending(kind, name))
		entry_drop_calls(entry_find(kind, name));
}

bool config_is_restoring(const struct config_kind *kind, const char *name)
{
	return config_pending(kind, name) && entry_find(kind, name)->ref.lock.held;
}

/* Objects. */

void config_add(struct config_object *object, const struct config_kind *kind, const char *name)
{
	struct config_entry *entry = entry_find(kind, name);

	ASSERT_CONTROL_THREAD();
	assert(!object->entry);
	/* Unless its own calls have made it, this is another object. */
	if (entry && !entry->object && !entry->ref.lock.held) {
		entry_drop_calls(entry);
		entry = NULL;
	}
	if (!entry || entry->object)
		entry = entry_create(kind->subsystem, kind, name);
	if (entry_is_unmade(entry))
		remove_call(entry, 0);
	entry->kind = kind;
	entry->object = object;
	object->entry = entry;
	entry_changed(entry);
}

void config_changed(const struct config_object *object)
{
	ASSERT_CONTROL_THREAD();
	if (object->entry)
		entry_changed(object->entry);
}

void config_remove(struct config_object *object)
{
	struct config_entry *entry = object->entry;

	if (!entry)
		return;
	object->entry = NULL;
	entry->object = NULL;
	entry_drop_calls(entry);
}

static json_t *calls_of_object(const struct config_entry *entry)
{
	json_t *calls = json_array();

	if (entry->object)
		entry->kind->save(entry->object, calls);
	return calls;
}

void config_suspend(struct config_object *object, const char *why)
{
	struct config_entry *entry = object->entry;

	if (!entry)
		return;

	json_auto_t *calls = calls_of_object(entry);
	json_t *call;
	size_t i;

	json_array_foreach(calls, i, call) {
		json_object_set_new(call, CALL_ERROR, rpc_json_text(why));
		rpc_count_guests_disk(call_method(call), call_params(call), 1);
		json_array_insert(entry->pending, i, call);
	}
	object->entry = NULL;
	entry->object = NULL;
	pending_retry_in_background(entry);
	entry_changed(entry);
}

void config_waiting_call(json_t *calls, const char *method, json_t *params, const char *why)
{
	json_array_append_new(calls, json_pack("{ss so* so*}", "method", method, "params", params,
					       CALL_ERROR, why ? rpc_json_text(why) : NULL));
}

void config_call(json_t *calls, const char *method, json_t *params)
{
	config_waiting_call(calls, method, params, NULL);
}

void config_state_call(json_t *calls, const char *method, json_t *params)
{
	json_array_append_new(calls, json_pack("{ss so* sb}", "method", method, "params", params,
					       CALL_STATE_ONLY, true));
}

/* What is made of them. */

static json_t *all_calls_of(const struct config_entry *entry)
{
	json_t *calls = calls_of_object(entry);

	json_array_extend(calls, entry->pending);
	return calls;
}

/* An identity is left in only where the guest's serial comes from it. */
static void add_effective_calls(const struct config_entry *entry, json_t *to)
{
	json_auto_t *calls = calls_of_object(entry);
	json_t *call;
	size_t i;

	json_array_foreach(calls, i, call) {
		if (json_object_get(call, CALL_ERROR) && i == 0)
			return;
		if (!json_object_get(json_object_get(call_params(call), CONFIG_IDENTITY), "name"))
			json_object_del(call_params(call), CONFIG_IDENTITY);
		if (!json_object_get(call, CALL_ERROR) && !json_object_get(call, CALL_STATE_ONLY))
			json_array_append(to, call);
	}
}

json_t *rpc_subsystem_save(const char *name)
{
	const struct config_entry *entry;

	if (!rpc_subsystem_exists(name))
		return NULL;

	const struct section *section = section_of(name);
	json_t *calls = json_array();

	for_each_entry(entry, section)
		add_effective_calls(entry, calls);
	return calls;
}

static void add_waiting_calls(const struct config_entry *entry, json_t *to)
{
	json_auto_t *calls = all_calls_of(entry);
	json_t *call;
	size_t i;

	json_array_foreach(calls, i, call) {
		if (!json_object_get(call, CALL_ERROR))
			continue;

		json_t *shown = json_deep_copy(call);

		rpc_hide_secrets(call_method(shown), call_params(shown));
		json_array_append_new(to, shown);
	}
}

json_t *rpc_state_pending(void)
{
	const struct config_entry *entry;
	const struct section *section;
	json_t *calls = json_array();

	sort_sections();
	list_for_each(section, &sections, link)
		for_each_entry(entry, section)
			add_waiting_calls(entry, calls);
	return calls;
}

static int add_for_successor(const struct config_entry *entry, json_t *to, struct error *err)
{
	json_auto_t *calls = calls_of_object(entry);
	json_t *call;
	size_t i;

	if (entry->object && !entry->kind->hands_over)
		return error_set(err, -ENOTSUP, "%s%s%s cannot pass to another daemon",
				 entry->kind->name, entry->key ? " " : "",
				 entry->key ? strchr(entry->key, '\n') + 1 : "");
	json_array_foreach(calls, i, call)
		if (!json_object_get(call, CALL_ERROR))
			json_object_set_new(call, CALL_MADE, json_true());
	json_array_extend(to, calls);
	json_array_foreach(entry->pending, i, call) {
		json_t *copy = json_copy(call);

		json_object_set_new(copy, CALL_PENDING, json_true());
		json_array_append_new(to, copy);
	}
	return 0;
}

json_t *entries_hand_over(struct error *err)
{
	json_auto_t *subsystems = json_array();
	const struct config_entry *entry;
	const struct section *section;

	sort_sections();
	list_for_each(section, &sections, link) {
		json_t *calls = json_array();

		json_array_append_new(subsystems, json_pack("{ss so}", "subsystem",
							    section->subsystem, "config", calls));
		for_each_entry(entry, section)
			if (add_for_successor(entry, calls, err))
				return NULL;
	}
	return json_incref(subsystems);
}

/* Each line begins with the comma that ends the one before. */
static void encode(struct config_entry *entry)
{
	json_auto_t *calls = all_calls_of(entry);
	struct rpc_text text = {0};
	json_t *call;
	size_t i;

	json_array_foreach(calls, i, call) {
		json_auto_t *line = json_copy(call);

		json_object_del(line, CALL_ERROR);
		json_object_del(line, CALL_STATE_ONLY);
		rpc_text_add(&text, ",\n    ");
		rpc_text_add_json(&text, line);
	}
	if (text.failed)
		abort(); /* as zalloc() does */
	text_has_changed |=
		text.length != entry->text.length ||
		(text.length && memcmp(text.bytes, entry->text.bytes, text.length) != 0);
	rpc_text_free(&entry->text);
	entry->text = text;
}

bool entries_refresh_text(void)
{
	struct config_entry *entry;

	while ((entry = list_first(&changed, struct config_entry, changed_link))) {
		list_remove(&entry->changed_link);
		encode(entry);
	}

	bool has_changed = text_has_changed;

	text_has_changed = false;
	return has_changed;
}

static void write_section(const struct section *section, struct rpc_text *file)
{
	json_auto_t *name = json_string(section->subsystem);
	const struct config_entry *entry;
	size_t comma = 1;

	rpc_text_add(file, "\n  {\"subsystem\": ");
	rpc_text_add_json(file, name);
	rpc_text_add(file, ", \"config\": [");
	for_each_entry(entry, section) {
		if (entry->text.length) {
			rpc_text_append(entry->text.bytes + comma, entry->text.length - comma,
					file);
			comma = 0;
		}
	}
	rpc_text_add(file, comma ? "]}" : "\n  ]}");
}

void entries_write_text(struct rpc_text *file)
{
	const struct section *section;

	sort_sections();
	rpc_text_add(file, "{\"subsystems\": [");
	list_for_each(section, &sections, link) {
		write_section(section, file);
		rpc_text_add(file, section->link.next == &sections ? "\n" : ",");
	}
	rpc_text_add(file, "]}\n");
}
