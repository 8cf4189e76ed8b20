/* The list of parts, and the gate at which fibers wait while a take-over holds things still. */
#include "internal.h"

#include <string.h>

const char *const step_names[TAKE_OVER_STEP_COUNT] = {"objects", "connections", "requests",
						      "counters"};

static struct list entries = LIST_INIT(entries);
static size_t entry_count;
static unsigned next_age;
static enum take_over_step held_step = TAKE_OVER_STEP_COUNT;
static struct condition let_go;

void take_over_add(struct take_over_part *part, const struct take_over_ops *ops, const char *name)
{
	struct take_over_entry *entry = zalloc(sizeof(*entry));

	assert(!part->entry);
	*entry = (struct take_over_entry){
		.part = part, .ops = ops, .name = string_copy(name), .age = next_age++};
	entry->ref.holders = 1; /* a constructor runs before there is a control thread */
	list_append(&entries, &entry->link);
	entry_count++;
	part->entry = entry;
	take_over_changed(TAKE_OVER_OBJECTS, ops->kind);
}

static void release(struct take_over_entry *entry)
{
	if (!ref_release(&entry->ref))
		return;
	free(entry->name);
	free(entry);
}

void take_over_remove(struct take_over_part *part)
{
	struct take_over_entry *entry = part->entry;

	if (!entry)
		return;
	take_over_changed(TAKE_OVER_OBJECTS, entry->ops->kind);
	list_remove(&entry->link);
	entry_count--;
	part->entry = NULL;
	entry->part = NULL;
	release(entry);
}

static int by_rank_and_age(const void *one, const void *other)
{
	const struct take_over_entry *a = *(void *const *)one, *b = *(void *const *)other;

	if (a->rank != b->rank)
		return a->rank < b->rank ? -1 : 1;
	return (a->age > b->age) - (a->age < b->age);
}

struct roster roster_take(void)
{
	struct roster roster = {.entries = zalloc((entry_count + 1) * sizeof(void *)),
				.next_age = next_age};
	struct take_over_entry *entry;

	list_for_each(entry, &entries, link) {
		entry->rank =
			entry->ops->rank_of ? entry->ops->rank_of(entry->part) : entry->ops->rank;
		ref_hold(&entry->ref);
		roster.entries[roster.count++] = entry;
	}
	qsort(roster.entries, roster.count, sizeof(void *), by_rank_and_age);
	return roster;
}

bool roster_lacks_parts(const struct roster *roster)
{
	return roster->next_age != next_age;
}

void roster_release(struct roster *roster)
{
	for (size_t i = 0; i < roster->count; i++)
		release(roster->entries[i]);
	free(roster->entries);
	*roster = (struct roster){0};
}

struct take_over_entry *entry_named(const char *kind, const char *name)
{
	struct take_over_entry *entry;

	list_for_each(entry, &entries, link)
		if (!strcmp(entry->name, name) && !strcmp(entry->ops->kind, kind))
			return entry;
	return NULL;
}

int entry_error(const struct take_over_entry *entry, struct error *err)
{
	return error_prefix(err, "%s%s%s", entry->ops->kind, *entry->name ? " " : "", entry->name);
}

void parts_hold_from(enum take_over_step step)
{
	held_step = step;
	condition_broadcast(&let_go);
}

bool take_over_holds(enum take_over_step step)
{
	return held_step != TAKE_OVER_STEP_COUNT && held_step >= step;
}

void take_over_yield_wait(enum take_over_step step)
{
	while (take_over_holds(step))
		condition_wait(&let_go, WAIT_FOREVER);
}
