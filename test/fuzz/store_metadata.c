/*
 * A volume store's superblocks, checkpoint and journal. The input damages the image of a store that
 * was killed at work, mostly with checksums to match. The store is then opened and used.
 */
#include "lib/lvstore/format.h"
#include "support/fuzz.h"

#include <penstock/bdev_module.h>
#include <penstock/env.h>
#include <penstock/job.h>
#include <string.h>

#define IMAGE_BLOCKS 192
#define CLUSTER_SIZE (16 * KiB)
#define VOLUME_SIZE (66 * CLUSTER_SIZE) /* two leaves */
#define MAX_EDITS 8

union block {
	struct superblock super;
	struct meta_block meta;
	uint32_t words[META_BLOCK_SIZE / sizeof(uint32_t)];
};

static union block image[IMAGE_BLOCKS], pristine[IMAGE_BLOCKS];
static unsigned metadata[IMAGE_BLOCKS], metadata_count; /* the numbers of the blocks in use */
static struct bdev base, external;

static void submit(struct bdev_channel *channel, struct bdev_io *io)
{
	char *place = (char *)image + io->offset;

	if (channel->bdev == &external)
		iov_zero(io->iov, io->iov_count, 0, io->length);
	else if (io->op == BDEV_READ)
		iov_scatter(io->iov, io->iov_count, 0, place, io->length);
	else if (io->op == BDEV_WRITE)
		iov_gather(io->iov, io->iov_count, 0, place, io->length);
	bdev_complete(io, 0);
}

/* Any outcome will do where the store is damaged. Returns that of the write. */
static int use_wait(struct lvol *volume, uint64_t offset)
{
	static char data[2 * META_BLOCK_SIZE];
	struct bdev_open_options options = {.access = BDEV_ACCESS_WRITE};
	struct bdev_desc *desc;
	struct error err;

	if (!lvol_bdev(volume) || bdev_open_wait(lvol_bdev(volume), &options, &desc, &err))
		return -ENODEV;
	bdev_io_wait(desc, BDEV_READ, 0, data, offset, sizeof(data));

	int rc = bdev_io_wait(desc, BDEV_WRITE, BDEV_IO_FUA, data, offset, sizeof(data));

	bdev_close_wait(desc);
	return rc;
}

/* Leaves records of every kind. */
static void work_wait(struct lvstore *store, const char *name, const char *snapshot_name)
{
	struct lvol *volume, *snapshot, *passing;
	struct error err;

	FUZZ_CHECK(!lvol_create_wait(store, name, VOLUME_SIZE, true, &volume, &err));
	FUZZ_CHECK(!use_wait(volume, 0) && !use_wait(volume, VOLUME_SIZE - CLUSTER_SIZE));
	FUZZ_CHECK(!lvol_snapshot_wait(volume, snapshot_name, &snapshot, &err));
	FUZZ_CHECK(!use_wait(volume, 12 * KiB));
	FUZZ_CHECK(!lvol_snapshot_wait(volume, "passing", &passing, &err));
	FUZZ_CHECK(!use_wait(volume, 20 * KiB) && !lvol_delete_wait(passing, &err));
}

/* And those about parents and images. */
static void rearrange_wait(struct lvstore *store)
{
	struct lvol *clone, *snapshot;
	struct error err;

	FUZZ_CHECK(!lvol_clone_image_wait(store, &external, "clone", &clone, &err));
	FUZZ_CHECK(!lvol_snapshot_wait(clone, "streamed", &snapshot, &err));
	FUZZ_CHECK(!lvol_start_stream_wait(clone, 0, &err));
	while (lvol_stream_job(clone)) {
		lvstore_unlock(store);
		jobs_change_wait();
		FUZZ_CHECK(!lvstore_lock_wait(store, &err));
	}
	FUZZ_CHECK(!lvol_set_parent_wait(lvol_find("store/d"), lvol_find("store/b"), &err));
	FUZZ_CHECK(!lvol_set_image_wait(lvol_find("store/a"), &external, &err));
}

static void close_wait(struct lvstore *store)
{
	lvstore_close_wait(store);
	lvstore_unlock(store);
}

static bool is_superblock(unsigned number)
{
	return (uint64_t)number * META_BLOCK_SIZE < JOURNAL_OFFSET;
}

void fuzz_setup_wait(void)
{
	static const struct bdev_ops ops = {.submit = submit};
	struct lvstore_options options = {.name = "store", .cluster_size = CLUSTER_SIZE};
	struct lvstore *store;
	struct error err;

	base = (struct bdev){.ops = &ops,
			     .product_name = "Image",
			     .name = string_copy("base"),
			     .size = sizeof(image),
			     .block_size = 512,
			     .native_ops = BIT(BDEV_READ) | BIT(BDEV_WRITE) | BIT(BDEV_FLUSH),
			     .numa_node = ENV_ANY_NODE};
	external = base;
	external.name = string_copy("external");
	external.size = CLUSTER_SIZE + 512;
	FUZZ_CHECK(!bdev_register_wait(&base, &err) && !bdev_register_wait(&external, &err));
	bdev_auto_examine = false;
	FUZZ_CHECK(!lvstore_create_wait(&base, &options, &store, &err));
	work_wait(store, "a", "b");
	close_wait(store);
	FUZZ_CHECK(!lvstore_open_wait(&base, LVSTORE_SERVE, &store, &err));
	work_wait(store, "c", "d");
	rearrange_wait(store);
	FUZZ_CHECK(!lvstore_settle_wait(store, &err));
	memcpy(pristine, image, sizeof(image));
	close_wait(store);

	const struct superblock *first = &pristine[0].super;
	const struct superblock *second = &pristine[SUPERBLOCK_SPACING / META_BLOCK_SIZE].super;
	uint64_t epoch = (first->generation > second->generation ? first : second)->epoch;

	for (unsigned i = 0; i < IMAGE_BLOCKS; i++)
		if (is_superblock(i) ? !superblock_check(&pristine[i].super)
				     : pristine[i].meta.epoch == epoch)
			metadata[metadata_count++] = i;
	FUZZ_CHECK(metadata_count > 3);
}

/* Repeats a record from any block, so that records come in any order and in the wrong place. */
static void borrow_record(struct fuzz_input *input, struct meta_block *to)
{
	unsigned from = metadata[fuzz_below(input, metadata_count)];
	const struct meta_block *block = &pristine[from].meta;
	const struct record *record = is_superblock(from) ? NULL : block_next(block, NULL);

	for (unsigned skip = fuzz_below(input, 32); record && skip; skip--)
		record = block_next(block, record) ?: block_next(block, NULL);
	if (record && block_is_well_formed(to))
		block_add(to, record);
}

static void damage(struct fuzz_input *input)
{
	unsigned number = metadata[fuzz_below(input, metadata_count)], how = fuzz_below(input, 8);
	union block *block = &image[number];
	size_t used = is_superblock(number)
			      ? offsetof(struct superblock, base_name)
			      : offsetof(struct meta_block, records) + block->meta.length;
	uint32_t *word =
		&block->words[fuzz_below(input, MIN(used, sizeof(*block)) / sizeof(*word))];

	if (how == 0 && !is_superblock(number))
		borrow_record(input, &block->meta);
	else if (how < 3)
		*word = fuzz_number(input, sizeof(*word));
	else if (how < 5)
		*word = fuzz_below(input, 48) | fuzz_below(input, 2) * ENTRY_TABLE;
	else
		*word ^= BIT(fuzz_below(input, 32));

	if (how == 7)
		return; /* as a failing medium would leave it */
	if (is_superblock(number))
		superblock_seal(&block->super);
	else
		block_seal(&block->meta, block->meta.magic, block->meta.epoch, block->meta.index);
}

static void exercise_wait(struct lvstore *store, uint8_t choice)
{
	struct lvol *volume;
	struct lvol_range range;
	struct error err;
	size_t count = 0;

	for (; (volume = lvstore_volume_at(store, count)); count++) {
		if (lvol_info(volume).size)
			lvol_own_clusters(volume, 0);
		if (lvol_is_read_only(volume))
			lvol_next_change_wait(NULL, volume, 0, &range);
	}
	if (!count)
		return;
	volume = lvstore_volume_at(store, choice % 8 % count);
	use_wait(volume, choice & 8 ? VOLUME_SIZE - CLUSTER_SIZE : 12 * KiB);
	if (choice & 16)
		lvol_delete_wait(volume, &err);
	else if (choice & 32)
		lvol_snapshot_wait(volume, "late", &volume, &err);
}

void fuzz_one_wait(struct fuzz_input *input)
{
	uint8_t choice = fuzz_number(input, 1);
	unsigned edits = 0;
	struct lvstore *store;
	struct error err = {0};

	memcpy(image, pristine, sizeof(image));
	for (; edits < MAX_EDITS && input->size; edits++)
		damage(input);
	if (lvstore_open_wait(&base, choice & 64 ? LVSTORE_INSPECT : LVSTORE_SERVE, &store, &err)) {
		FUZZ_CHECK(edits && *err.message);
		return;
	}
	FUZZ_CHECK(edits || !lvstore_info(store).damage_count);

	/* A store that is served for writing must be sound, and stay so. */
	bool sound = !lvstore_info(store).read_only;

	if (!(choice & 64))
		exercise_wait(store, choice);
	if (sound && lvstore_audit_wait(store, &err))
		fuzz_fail(__FILE__, __LINE__, err.message);
	close_wait(store);
}
