/*
 * A picture of the volumes and their maps at one moment, which a fiber reads while they go on
 * changing. Taking it copies only the volumes' attributes. The writer then keeps a copy of each
 * node, and of each 64 slots of a root, just before it first changes them.
 *
 * The reader looks for that copy after it has read the original. So if it has seen any part of a
 * change, it finds the copy too.
 */
#include "internal.h"

#include <string.h>

struct kept {
	struct node node;
	enum node_kind kind;
};

struct pictured_volume {
	struct volume_record state;
	uint32_t first_item;
};

/* One lazy mapping. The items are the nodes, by their numbers, and then the roots' records. */
struct picture {
	struct lvstore *store;
	enum picture_use use;
	size_t mapped_size, item_room;
	uint32_t node_end, item_count;
	size_t volume_count;
	struct kept **kept; /* by item */
	struct kept *unused;

	/* The reader's. */
	_Alignas(CACHE_LINE) size_t volumes_read;
	uint32_t roots_left, next_root; /* of the last of those */
	uint32_t next_node, items_read;
	union {
		struct volume_record volume;
		struct root_record root;
		struct node_record node;
	} record;

	struct pictured_volume volumes[];
};

size_t picture_items_expected(const struct lvstore *store)
{
	size_t items = load_once(store->node_end) + store->volume_records;

	return items + items / 8 + 4096;
}

struct picture *picture_new(struct lvstore *store, enum picture_use use, size_t item_room)
{
	size_t volume_room = MIN(item_room, MAX_VOLUMES);
	size_t size =
		round_up(sizeof(struct picture) + volume_room * sizeof(struct pictured_volume) +
				 item_room * (sizeof(struct kept *) + sizeof(struct kept)),
			 CACHE_LINE);
	struct picture *picture = lazy_map(size);

	if (!picture)
		return NULL;
	/* Spares the reactor that takes the picture the page faults. */
	memset(picture->volumes, 0, store->volume_count * sizeof(struct pictured_volume));
	picture->store = store;
	picture->use = use;
	picture->next_node = FIRST_NODE;
	picture->mapped_size = size;
	picture->item_room = item_room;
	picture->kept = (struct kept **)((char *)picture + size) - item_room;
	picture->unused = (struct kept *)picture->kept - item_room;
	return picture;
}

void picture_free(struct picture *picture)
{
	lazy_unmap(picture, picture->mapped_size);
}

/* The writer's side. */

bool picture_take(struct picture *picture)
{
	struct lvstore *store = picture->store;

	if (store->node_end + store->volume_records > picture->item_room)
		return false;
	picture->item_count = picture->node_end = store->node_end;
	picture->volume_count = store->volume_count;
	for (size_t i = 0; i < store->volume_count; i++) {
		struct lvol *volume = store->volumes[i];

		picture->volumes[i] = (struct pictured_volume){volume->state, picture->item_count};
		volume->pictured[picture->use].first = picture->item_count;
		picture->item_count += root_records_for(volume->state.cluster_count);
		volume->pictured[picture->use].end = picture->item_count;
	}
	store->pictures[picture->use] = picture;
	return true;
}

void picture_leave(struct picture *picture)
{
	picture->store->pictures[picture->use] = NULL;
}

static void keep(struct picture *picture, uint32_t item, const struct node *node,
		 enum node_kind kind)
{
	if (picture->kept[item])
		return;
	*picture->unused = (struct kept){*node, kind};
	store_release(picture->kept[item], picture->unused++);
}

void picture_keep_node(const struct lvstore *store, uint32_t id)
{
	for (unsigned use = 0; use < PICTURE_USE_COUNT; use++) {
		struct picture *picture = store->pictures[use];

		if (picture && id < picture->node_end)
			keep(picture, id, &store->arena->nodes[id], store->arena->node_kinds[id]);
	}
}

static const struct node *root_record_of(const struct lvol *volume, uint32_t record)
{
	return (const struct node *)volume->root + record;
}

void picture_keep_root(const struct lvol *volume, uint32_t leaf_index)
{
	uint32_t record = leaf_index / NODE_SLOTS;

	for (unsigned use = 0; use < PICTURE_USE_COUNT; use++) {
		struct picture *picture = volume->store->pictures[use];
		uint32_t item = volume->pictured[use].first + record;

		if (picture && item < volume->pictured[use].end)
			keep(picture, item, root_record_of(volume, record), NODE_UNUSED);
	}
}

/* The reader's side. */

static void read_slots(const struct node *from, struct node *to)
{
	for (unsigned i = 0; i < NODE_SLOTS; i++)
		to->slots[i] = load_acquire(from->slots[i]);
}

uint32_t picture_item_count(const struct picture *picture)
{
	return picture->item_count;
}

uint32_t picture_items_read(const struct picture *picture)
{
	return picture->items_read;
}

static enum node_kind read_node(const struct picture *picture, uint32_t id, struct node *node)
{
	const struct arena *arena = picture->store->arena;
	enum node_kind kind = load_acquire(arena->node_kinds[id]);

	/* A number that has been given out again may be in the middle of being filled. */
	if (kind != NODE_UNUSED && !load_acquire(picture->kept[id]))
		read_slots(&arena->nodes[id], node);

	const struct kept *kept = load_acquire(picture->kept[id]);

	if (!kept)
		return kind;
	*node = kept->node;
	return kept->kind;
}

/*
 * False where it is empty. What a volume has lost by shrinking or by its deletion has been kept,
 * unless it was empty.
 */
static bool read_root(const struct picture *picture, const struct pictured_volume *pictured,
		      uint32_t record, struct node *leaves)
{
	const struct lvol *volume = volume_by_id(picture->store, pictured->state.head.id);

	if (volume && record < root_records_for(volume->state.cluster_count))
		read_slots(root_record_of(volume, record), leaves);
	else
		*leaves = (struct node){0};

	const struct kept *kept = load_acquire(picture->kept[pictured->first_item + record]);

	if (kept)
		*leaves = kept->node;
	return node_slots_with(leaves, LEAF_EMPTY) != UINT64_MAX;
}

static void share_thread_wait(uint32_t step)
{
	if (step % 256 == 0)
		fiber_share_wait();
}

static const struct record *next_volume_wait(struct picture *picture)
{
	const struct pictured_volume *pictured = &picture->volumes[picture->volumes_read++];
	uint32_t count = root_records_for(pictured->state.cluster_count);
	struct node leaves;

	for (uint32_t i = 0; i < count; i++) {
		picture->roots_left += read_root(picture, pictured, i, &leaves);
		share_thread_wait(i);
	}
	picture->next_root = 0;
	picture->items_read += count;
	picture->record.volume = pictured->state;
	picture->record.volume.root_records = picture->roots_left;
	return &picture->record.volume.head;
}

static const struct record *next_root_wait(struct picture *picture)
{
	const struct pictured_volume *pictured = &picture->volumes[picture->volumes_read - 1];
	struct root_record *root = &picture->record.root;

	*root = (struct root_record){.head = {.type = RECORD_ROOT, .id = pictured->state.head.id}};
	do {
		assert(picture->next_root < root_records_for(pictured->state.cluster_count));
		share_thread_wait(picture->next_root);
		root->first_leaf = picture->next_root * NODE_SLOTS;
	} while (!read_root(picture, pictured, picture->next_root++, &root->leaves));
	picture->roots_left--;
	return &root->head;
}

static const struct record *next_node_wait(struct picture *picture)
{
	struct node_record *record = &picture->record.node;

	while (picture->next_node < picture->node_end) {
		uint32_t id = picture->next_node++;
		enum node_kind kind = read_node(picture, id, &record->node);

		picture->items_read++;
		share_thread_wait(id);
		record->head = (struct record){
			.type = kind == NODE_LEAF ? RECORD_LEAF : RECORD_TABLE, .id = id};
		if (kind != NODE_UNUSED)
			return &record->head;
	}
	return NULL;
}

const struct record *picture_next_wait(struct picture *picture)
{
	if (picture->roots_left)
		return next_root_wait(picture);
	if (picture->volumes_read < picture->volume_count)
		return next_volume_wait(picture);
	return next_node_wait(picture);
}
