/*
 * An array's superblocks. The input changes words of those on two legs, mostly with checksums to
 * match. The legs are then examined, and whatever array comes of that is used.
 */
#include "module/bdev/raid/raid.h"
#include "support/fuzz.h"

#include <penstock/env.h>
#include <string.h>

#define LEGS 2
#define LEG_BYTES (SUPERBLOCK_AREA + 64 * KiB)
#define MAX_EDITS 8
#define FIELD_WORDS (offsetof(struct superblock, members[4]) / sizeof(uint32_t))

static struct disk {
	struct bdev bdev;
	_Alignas(struct superblock) char data[LEG_BYTES];
} disks[LEGS];

static struct superblock pristine[RAID_LEVEL_COUNT][LEGS][SUPERBLOCK_COPIES];

static struct superblock *copy_on(unsigned leg, unsigned copy)
{
	return (struct superblock *)(disks[leg].data + copy * SUPERBLOCK_SPACING);
}

static void submit(struct bdev_channel *channel, struct bdev_io *io)
{
	char *place = container_of(channel->bdev, struct disk, bdev)->data + io->offset;

	if (io->op == BDEV_READ)
		iov_scatter(io->iov, io->iov_count, 0, place, io->length);
	else
		iov_gather(io->iov, io->iov_count, 0, place, io->length);
	bdev_complete(io, 0);
}

static void destroy_wait(struct bdev *bdev)
{
	(void)bdev;
}

static void plug_wait(void)
{
	static const struct bdev_ops ops = {.submit = submit, .destroy_wait = destroy_wait};

	for (unsigned i = 0; i < LEGS; i++) {
		disks[i].bdev = (struct bdev){.ops = &ops,
					      .product_name = "Image",
					      .name = string_printf("leg%u", i),
					      .size = LEG_BYTES,
					      .block_size = 512,
					      .native_ops = BIT(BDEV_READ) | BIT(BDEV_WRITE)};
		FUZZ_CHECK(!bdev_register_wait(&disks[i].bdev, NULL));
	}
}

static void unplug_wait(void)
{
	for (struct array *array; (array = array_next(NULL));) {
		array_lock_wait(array);
		array_delete_wait(array);
		array_unlock(array);
	}
	for (unsigned i = 0; i < LEGS; i++) {
		AUTO_FREE char *name = string_copy(disks[i].bdev.name);

		bdev_unregister_wait(&disks[i].bdev);
		bdev_settings_forget(name, 0);
	}
}

void fuzz_setup_wait(void)
{
	for (enum raid_level level = 0; level < RAID_LEVEL_COUNT; level++) {
		AUTO_FREE char *params = string_printf(
			"{\"name\": \"r\", \"raid_level\": \"%s\", \"strip_size_kb\": %d, "
			"\"base_bdevs\": [\"leg0\", \"leg1\"], \"superblock\": true}",
			level_names[level], level == RAID_1 ? 0 : 4);

		memset(disks, 0, sizeof(disks));
		plug_wait();
		fuzz_rpc_wait("bdev_raid_create", params);
		unplug_wait();
		for (unsigned i = 0; i < LEGS * SUPERBLOCK_COPIES; i++)
			pristine[level][i % LEGS][i / LEGS] = *copy_on(i % LEGS, i / LEGS);
	}
}

/* A word is changed in any of the four copies, so that they can agree on what is wrong. */
static void edit(struct fuzz_input *input)
{
	unsigned copies = fuzz_below(input, BIT(LEGS * SUPERBLOCK_COPIES));
	size_t index = fuzz_below(input, FIELD_WORDS);
	uint32_t value = fuzz_mostly(input, ((uint32_t *)copy_on(0, 0))[index]);
	bool seals = fuzz_below(input, 16);

	for_each_leg(i, copies) {
		struct superblock *super = copy_on(i % LEGS, i / LEGS);

		memcpy((uint32_t *)super + index, &value, sizeof(value));
		if (seals)
			super->crc =
				env_crc32c(0, &super->version,
					   sizeof(*super) - offsetof(struct superblock, version));
	}
}

/* An array that has been accepted must work, to its last block. */
static void use_wait(struct bdev *bdev)
{
	static char data[4 * KiB];
	struct bdev_desc *desc;
	uint64_t last = bdev->size - bdev->block_size;

	FUZZ_CHECK(!bdev_open_wait(bdev, &(struct bdev_open_options){.access = BDEV_ACCESS_WRITE},
				   &desc, NULL));
	FUZZ_CHECK(!bdev_io_wait(desc, BDEV_WRITE, 0, data, last, bdev->block_size));
	FUZZ_CHECK(!bdev_io_wait(desc, BDEV_READ, 0, data, 0, MIN(bdev->size, sizeof(data))));
	bdev_close_wait(desc);
}

void fuzz_one_wait(struct fuzz_input *input)
{
	enum raid_level level = fuzz_below(input, RAID_LEVEL_COUNT);
	unsigned edits = fuzz_below(input, MAX_EDITS + 1);

	for (unsigned i = 0; i < LEGS * SUPERBLOCK_COPIES; i++)
		*copy_on(i % LEGS, i / LEGS) = pristine[level][i % LEGS][i / LEGS];
	for (unsigned i = 0; i < edits; i++)
		edit(input);
	plug_wait();
	FUZZ_CHECK(edits || bdev_find("r"));
	for (const struct array *array = NULL; (array = array_next(array));) {
		json_auto_t *description = array_describe(array);

		FUZZ_CHECK(json_object_get(description, "health"));
		if (array->bdev)
			use_wait(array->bdev);
	}
	unplug_wait();
}
