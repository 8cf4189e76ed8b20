/*
 * The maps: root, leaf, and a table where a cluster is mixed. Snapshots share leaves and tables,
 * which are copied before they are changed.
 *
 * Reactors read while this writes. So a node is filled and counted before a slot names it, and one
 * that a reactor may still be looking at stays as it is until the next release.
 */
#include "feed.h"

#include <string.h>

#define REAP_SLICE_WORK 16384 /* entries, and the clusters that they lead to */

uint64_t node_slots_with(const struct node *node, uint32_t value)
{
	uint64_t slots = 0;

	for (unsigned i = 0; i < NODE_SLOTS; i++)
		slots |= (uint64_t)(load_acquire(node->slots[i]) == value) << i;
	return slots;
}

static void add_part(const struct lvol *volume, uint32_t cluster, struct layout *layout,
		     struct part part)
{
	layout->parts[layout->count++] = part;
	if (is_cluster(part.source))
		layout->stored |= part.granules;
	if (is_zeros(volume, cluster, part.source))
		layout->zeros |= part.granules;
	if (place_owns(volume->store->arena, layout->place, part.source)) {
		layout->owned |= part.granules;
		layout->own_cluster = part.source;
	}
}

static void read_layout(const struct lvol *volume, uint32_t cluster, struct layout *layout)
{
	const struct arena *arena = volume->store->arena;
	struct place place = place_of(arena, volume, cluster);

	layout->place = place;
	layout->count = layout->own_cluster = 0;
	layout->stored = layout->owned = layout->zeros = 0;
	for (uint64_t left = volume->store->all_granules; left;) {
		struct part part = {source_at(arena, place.entry, lowest_bit(left)), left};

		/* The lowest goes in whatever its slot says by now. */
		if (is_table(place.entry))
			part.granules &= BIT(lowest_bit(left)) |
					 node_slots_with(&arena->nodes[place.entry & ~ENTRY_TABLE],
							 part.source);
		add_part(volume, cluster, layout, part);
		left &= ~part.granules;
	}
}

void map_layout(const struct lvol *volume, uint32_t cluster, struct layout *layout)
{
	do
		read_layout(volume, cluster, layout);
	while (has_left_table(volume, cluster, layout->place.entry));
}

uint64_t layout_granules_in(const struct layout *layout, uint32_t source)
{
	uint64_t granules = 0;

	for (unsigned i = 0; i < layout->count; i++)
		if (layout->parts[i].source == source)
			granules |= layout->parts[i].granules;
	return granules;
}

/* Nodes. */

void map_init(struct lvstore *store)
{
	struct arena *arena = store->arena;

	for (unsigned i = 0; i < NODE_SLOTS; i++)
		arena->nodes[LEAF_LOST].slots[i] = SOURCE_LOST;
	arena->node_refs[LEAF_EMPTY] = arena->node_refs[LEAF_LOST] = 2; /* shared for ever */
	store->node_end = store->lowest_free_node = FIRST_NODE;
}

void map_adopt_node(struct lvstore *store, uint32_t id, enum node_kind kind)
{
	picture_keep_node(store, id);
	bit_set(store->arena->nodes_taken, id);
	store_release(store->arena->node_kinds[id], kind);
	store_once(store->node_end, MAX(store->node_end, id + 1));
	store_once(store->node_count, store->node_count + 1);
}

bool map_is_overgrown(const struct lvstore *store)
{
	return store->pending_count > MAX_PENDING - 2 * MAX_VOLUMES ||
	       store->node_count + store->pending_count > MAX_NODES - 4 * NODE_SLOTS;
}

static uint32_t new_node(struct lvstore *store, enum node_kind kind, unsigned weight)
{
	uint32_t id = bit_find(store->arena->nodes_taken, store->lowest_free_node, false);

	store->lowest_free_node = id + 1;
	map_adopt_node(store, id, kind);
	store_once(store->arena->node_refs[id], 1);
	store_once(store->arena->node_weights[id], weight);
	return id;
}

static void retire_node(struct lvstore *store, uint32_t id)
{
	picture_keep_node(store, id);
	store_release(store->arena->node_refs[id], 0);
	store_release(store->arena->node_kinds[id], NODE_UNUSED);
	store_once(store->node_count, store->node_count - 1);
}

static void recycle_node(struct lvstore *store, uint32_t id)
{
	bit_clear(store->arena->nodes_taken, id);
	store->lowest_free_node = MIN(store->lowest_free_node, id);
}

void map_forget_node(struct lvstore *store, uint32_t id)
{
	retire_node(store, id);
	recycle_node(store, id);
}

unsigned map_weigh(const struct lvstore *store, uint32_t id)
{
	const struct node *node = &store->arena->nodes[id];
	unsigned weight = 0;

	if (store->arena->node_kinds[id] == NODE_LEAF) {
		for (unsigned i = 0; i < NODE_SLOTS; i++)
			weight += entry_weight(store->arena, node->slots[i]) != 0;
		return weight;
	}
	for (uint64_t left = store->all_granules; left;) {
		uint32_t source = node->slots[lowest_bit(left)];

		weight += is_cluster(source);
		left &= ~node_slots_with(node, source);
	}
	return weight;
}

static void add_weight(struct arena *arena, const struct node *node, int change)
{
	uint8_t *weight = &arena->node_weights[node - arena->nodes];

	store_once(*weight, *weight + change);
}

/* References. An entry may name a cluster, a table or neither. */

static void count(uint32_t *refs, int change)
{
	store_release(*refs, *refs + change);
}

static void refer(struct lvstore *store, uint32_t entry)
{
	struct arena *arena = store->arena;

	if (is_table(entry)) {
		count(&arena->node_refs[entry & ~ENTRY_TABLE], 1);
	} else if (is_cluster(entry)) {
		if (!bit_is_set(arena->clusters_taken, entry))
			space_take_this(store, entry); /* in a replay */
		count(&arena->cluster_refs[entry], 1);
	}
}

static void release_later(struct lvstore *store, uint32_t entry)
{
	if (!is_table(entry) && !is_cluster(entry))
		return;
	assert(store->pending_count < MAX_PENDING);
	store->arena->pending[store->pending_count++] = entry;
	store_once(store->pending_cluster_count, store->pending_cluster_count + is_cluster(entry));
	if (is_cluster(entry))
		feed_add(store, (struct feed_entry){.type = FEED_PENDING, .id = entry});
}

static void release_source(struct lvstore *store, uint32_t source)
{
	if (!is_cluster(source))
		return;
	count(&store->arena->cluster_refs[source], -1);
	if (store->arena->cluster_refs[source])
		space_soil(store, source);
	else
		space_give_back(store, source, true);
}

static void for_each_source(struct lvstore *store, const struct node *table,
			    void (*act)(struct lvstore *store, uint32_t source))
{
	for (uint64_t left = store->all_granules; left;) {
		uint32_t source = table->slots[lowest_bit(left)];

		act(store, source);
		left &= ~node_slots_with(table, source);
	}
}

uint32_t map_make_node(struct lvstore *store, enum node_kind kind, const struct node *slots)
{
	struct arena *arena = store->arena;
	uint32_t id = new_node(store, kind, 0);

	arena->nodes[id] = *slots;
	store_once(arena->node_refs[id], 0);
	store_once(arena->node_weights[id], map_weigh(store, id));
	if (kind == NODE_TABLE)
		for_each_source(store, slots, refer);
	for (unsigned i = 0; kind == NODE_LEAF && i < NODE_SLOTS; i++)
		refer(store, slots->slots[i]);
	return id;
}

static void release_entry(struct lvstore *store, uint32_t entry)
{
	uint32_t id = entry & ~ENTRY_TABLE;

	if (!is_table(entry)) {
		release_source(store, entry);
	} else if (store->arena->node_refs[id] > 1) {
		count(&store->arena->node_refs[id], -1);
	} else {
		for_each_source(store, &store->arena->nodes[id], release_source);
		map_forget_node(store, id);
	}
}

/* Returns a measure of the work that it took. */
static unsigned free_leaf(struct lvstore *store, uint32_t id)
{
	unsigned work = NODE_SLOTS;

	for (unsigned i = 0; i < NODE_SLOTS; i++) {
		uint32_t entry = store->arena->nodes[id].slots[i];

		if (is_table(entry))
			work += 8 * (1 + entry_weight(store->arena, entry));
		release_entry(store, entry);
	}
	map_forget_node(store, id);
	return work;
}

void map_replace_leaf(struct lvol *volume, uint32_t index, uint32_t leaf)
{
	struct lvstore *store = volume->store;
	struct arena *arena = store->arena;
	uint32_t old = volume->root[index];

	if (old == leaf)
		return;
	if (leaf >= FIRST_NODE)
		count(&arena->node_refs[leaf], 1);
	picture_keep_root(volume, index);
	store_release(volume->root[index], leaf);
	if (old < FIRST_NODE)
		return;
	if (arena->node_refs[old] > 1)
		count(&arena->node_refs[old], -1);
	else
		arena->dropped_leaves[store->dropped_leaf_count++] = old;
}

static void reap_slice(struct lvstore *store)
{
	for (unsigned work = 0; store->dropped_leaf_count && work < REAP_SLICE_WORK;)
		work += free_leaf(store, store->arena->dropped_leaves[--store->dropped_leaf_count]);
}

/* While a store is being loaded, the loader is the writer and the mapper must not be woken. */
void map_reap_wait(struct lvstore *store)
{
	while (store->dropped_leaf_count) {
		if (store->is_loaded) {
			mapper_hold_wait(store);
			reap_slice(store);
			mapper_release_wait(store);
		} else {
			reap_slice(store);
			fiber_share_wait();
		}
	}
}

void map_pin(struct lvstore *store, uint32_t cluster)
{
	refer(store, cluster);
}

void map_unpin(struct lvstore *store, uint32_t cluster)
{
	release_source(store, cluster);
}

void map_add_pending(struct lvstore *store, uint32_t cluster)
{
	refer(store, cluster);
	release_later(store, cluster);
}

void map_hold_back(struct lvstore *store, uint32_t source)
{
	if (is_cluster(source) && !store->arena->cluster_refs[source])
		map_add_pending(store, source);
}

/* Returns how many of them were clusters. */
static uint32_t release_entries(struct lvstore *store, const uint32_t *entries, uint32_t count)
{
	uint32_t before = store->pending_cluster_count;

	for (uint32_t i = 0; i < count; i++) {
		uint32_t entry = entries[i];

		store_once(store->pending_cluster_count,
			   store->pending_cluster_count - is_cluster(entry));
		if (is_table(entry))
			recycle_node(store, entry & ~ENTRY_TABLE);
		else
			release_source(store, entry);
	}
	store->pending_count -= count;
	return before - store->pending_cluster_count;
}

void map_release_oldest(struct lvstore *store, uint32_t count)
{
	uint32_t *pending = store->arena->pending;
	uint32_t cluster_count = release_entries(store, pending, count);

	store->released_count += count;
	memmove(pending, pending + count, store->pending_count * sizeof(*pending));
	feed_add(store, (struct feed_entry){.type = FEED_RELEASE, .id = cluster_count});
}

void map_release_newest(struct lvstore *store, uint32_t count)
{
	release_entries(store, store->arena->pending + store->pending_count - count, count);
}

void map_release_pending(struct lvstore *store)
{
	map_release_oldest(store, store->pending_count);
}

/* Changes. */

static struct node *node_to_change(struct lvstore *store, uint32_t id)
{
	picture_keep_node(store, id);
	return &store->arena->nodes[id];
}

static struct node *private_leaf(struct lvol *volume, uint32_t index)
{
	struct lvstore *store = volume->store;
	struct arena *arena = store->arena;
	uint32_t old = volume->root[index];

	if (arena->node_refs[old] == 1)
		return node_to_change(store, old);

	uint32_t id = new_node(store, NODE_LEAF, arena->node_weights[old]);

	arena->nodes[id] = arena->nodes[old];
	for (unsigned i = 0; i < NODE_SLOTS; i++)
		refer(store, arena->nodes[id].slots[i]);
	picture_keep_root(volume, index);
	store_release(volume->root[index], id);
	if (old >= FIRST_NODE)
		count(&arena->node_refs[old], -1);
	return &arena->nodes[id];
}

static struct node *private_table(struct lvstore *store, uint32_t *slot)
{
	struct arena *arena = store->arena;
	uint32_t entry = *slot, old = entry & ~ENTRY_TABLE;

	if (is_table(entry) && arena->node_refs[old] == 1)
		return node_to_change(store, old);

	uint32_t id = new_node(store, NODE_TABLE, entry_weight(arena, entry));
	struct node *table = &arena->nodes[id];

	if (is_table(entry)) {
		*table = arena->nodes[old];
		for_each_source(store, table, refer);
	} else { /* the table takes over the leaf's reference */
		for (unsigned i = 0; i < NODE_SLOTS; i++)
			table->slots[i] = store->all_granules & BIT(i) ? entry : SOURCE_NONE;
	}
	store_release(*slot, id | ENTRY_TABLE);
	if (is_table(entry))
		count(&arena->node_refs[old], -1);
	return table;
}

static void set_in_table(struct lvstore *store, struct node *table, uint64_t granules,
			 uint32_t source)
{
	uint64_t already = node_slots_with(table, source);

	if (!already) {
		refer(store, source);
		add_weight(store->arena, table, is_cluster(source));
	}
	for (uint64_t left = granules & ~already; left;) {
		uint32_t old = table->slots[lowest_bit(left)];
		uint64_t with_old = is_cluster(old) ? node_slots_with(table, old) : left & -left;

		for (uint64_t slots = with_old & left; slots; slots &= slots - 1)
			store_release(table->slots[lowest_bit(slots)], source);
		if (!(with_old & ~left)) {
			release_later(store, old);
			add_weight(store->arena, table, -is_cluster(old));
		} else if (is_cluster(old)) {
			space_soil(store, old);
		}
		left &= ~with_old;
	}
}

/* Does without the table in a leaf's slot, if that has come down to one source. */
static void collapse(struct lvstore *store, uint32_t *slot)
{
	struct arena *arena = store->arena;
	uint32_t entry = *slot, id = entry & ~ENTRY_TABLE, source = arena->nodes[id].slots[0];

	for (unsigned i = store->cluster_size >> store->granule_shift; --i;)
		if (arena->nodes[id].slots[i] != source)
			return;
	if (arena->node_refs[id] > 1) {
		refer(store, source);
		store_release(*slot, source);
		count(&arena->node_refs[id], -1);
	} else { /* the leaf takes over the table's reference */
		store_release(*slot, source);
		retire_node(store, id);
		release_later(store, entry);
	}
}

static void set_in_leaf(struct lvstore *store, uint32_t *slot, uint64_t granules, uint32_t source)
{
	uint32_t entry = *slot;

	if (is_table(entry) || granules != store->all_granules) {
		set_in_table(store, private_table(store, slot), granules, source);
		collapse(store, slot);
	} else {
		refer(store, source);
		store_release(*slot, source);
		release_later(store, entry);
	}
}

void map_set(struct lvol *volume, uint32_t cluster, uint64_t granules, uint32_t source)
{
	struct lvstore *store = volume->store;
	uint32_t entry = place_of(store->arena, volume, cluster).entry;

	if (entry == source)
		return;

	struct node *leaf = private_leaf(volume, cluster / NODE_SLOTS);
	uint32_t *slot = &leaf->slots[cluster % NODE_SLOTS];
	bool held_data = entry_weight(store->arena, entry);

	set_in_leaf(store, slot, granules, source);

	int filled = (entry_weight(store->arena, *slot) != 0) - held_data;

	add_weight(store->arena, leaf, filled);
	if (is_promised_space(&volume->state)) {
		store_once(volume->promised_count, volume->promised_count - filled);
		store_once(store->promised_count, store->promised_count - filled);
	}
	feed_add(store, (struct feed_entry){FEED_MAP, volume->state.head.id,
					    .map = {cluster, source, granules}});
}

/* The data is the same for all who share a table, so here that is changed in place. */
void map_merge(struct lvstore *store, uint32_t cluster, uint32_t from, uint32_t to)
{
	struct arena *arena = store->arena;

	for (size_t i = 0; i < store->volume_count; i++) {
		const struct lvol *volume = store->volumes[i];

		if (cluster >= volume->state.cluster_count)
			continue;

		struct place place = place_of(arena, volume, cluster);

		if (!is_table(place.entry))
			continue;

		struct node *table = node_to_change(store, place.entry & ~ENTRY_TABLE);
		uint64_t granules = node_slots_with(table, from);

		if (granules)
			set_in_table(store, table, granules, to);
		collapse(store, &node_to_change(store, place.leaf)->slots[cluster % NODE_SLOTS]);
	}
}
