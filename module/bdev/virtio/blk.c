/* The virtio-blk driver (virtio 1.2, 5.2). */
#include "initiator.h"

#include <inttypes.h>
#include <linux/virtio_blk.h>
#include <linux/virtio_ids.h>
#include <string.h>

#define SECTOR UINT64_C(512)

static void encode(const struct initiator_disk *disk, const struct bdev_io *io,
		   struct exchange *exchange)
{
	static const uint32_t types[BDEV_OP_COUNT] = {
		[BDEV_READ] = VIRTIO_BLK_T_IN,
		[BDEV_WRITE] = VIRTIO_BLK_T_OUT,
		[BDEV_FLUSH] = VIRTIO_BLK_T_FLUSH,
		[BDEV_UNMAP] = VIRTIO_BLK_T_DISCARD,
		[BDEV_WRITE_ZEROES] = VIRTIO_BLK_T_WRITE_ZEROES,
	};
	struct virtio_blk_outhdr header = {.type = types[io->op], .sector = io->offset / SECTOR};

	(void)disk;
	if (io->op == BDEV_UNMAP || io->op == BDEV_WRITE_ZEROES) {
		struct virtio_blk_discard_write_zeroes range = {header.sector, io->length / SECTOR,
								0};

		if (io->op == BDEV_WRITE_ZEROES && io->flags & BDEV_IO_MAY_UNMAP)
			range.flags = VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP;
		memcpy(exchange->data, &range, sizeof(range));
		exchange->data_bytes = sizeof(range);
		header.sector = 0;
	}
	memcpy(exchange->request, &header, sizeof(header));
}

static int decode(struct initiator_disk *disk, const struct bdev_io *io, const void *response)
{
	uint8_t status = *(const uint8_t *)response;

	if (likely(status == VIRTIO_BLK_S_OK) ||
	    (status == VIRTIO_BLK_S_UNSUPP && io->op == BDEV_UNMAP))
		return 0;
	log_limited(&disk->log_limit, LOG_LEVEL_ERROR,
		    "bdev %s: the device failed a request at byte %" PRIu64 " with status %u",
		    disk->bdev.name, io->offset, status);
	return -EIO;
}

static bool has(const struct initiator *initiator, unsigned feature)
{
	return initiator->link->features & BIT(feature);
}

/* Some back ends refuse to be asked for more than their features define. */
static int read_config_wait(struct initiator *initiator, struct virtio_blk_config *config,
			    struct error *err)
{
	static const struct {
		unsigned feature;
		size_t end;
	} parts[] = {
		{VIRTIO_BLK_F_SIZE_MAX, offsetof(struct virtio_blk_config, seg_max)},
		{VIRTIO_BLK_F_BLK_SIZE, offsetof(struct virtio_blk_config, physical_block_exp)},
		{VIRTIO_BLK_F_TOPOLOGY, offsetof(struct virtio_blk_config, wce)},
		{VIRTIO_BLK_F_MQ, offsetof(struct virtio_blk_config, max_discard_sectors)},
		{VIRTIO_BLK_F_DISCARD,
		 offsetof(struct virtio_blk_config, max_write_zeroes_sectors)},
		{VIRTIO_BLK_F_WRITE_ZEROES, offsetof(struct virtio_blk_config, unused1)},
	};
	size_t size = sizeof(config->capacity);

	for (size_t i = 0; i < ARRAY_SIZE(parts); i++)
		if (has(initiator, parts[i].feature))
			size = parts[i].end;
	*config = (struct virtio_blk_config){0};

	int rc = virtio_link_read_config_wait(initiator->link, config, size, err);

	if (!rc && config->capacity > INT64_MAX / SECTOR)
		rc = error_set(err, -EPROTO, "it claims to have %llu sectors", config->capacity);
	return rc ? virtio_link_lose(initiator->link, rc, err->message) : 0;
}

static int configure_wait(struct initiator *initiator, unsigned *queues, struct error *err)
{
	struct virtio_blk_config config;

	if (read_config_wait(initiator, &config, err))
		return err->code;
	*queues = MIN(*queues, has(initiator, VIRTIO_BLK_F_MQ) ? config.num_queues : 1U);
	initiator->target_count = 1;
	return 0;
}

/* A device need not have one. */
static int read_serial_wait(struct initiator *initiator, struct disk_facts *facts,
			    struct error *err)
{
	struct virtio_blk_outhdr header = {.type = VIRTIO_BLK_T_GET_ID};
	char serial[VIRTIO_BLK_ID_BYTES];
	uint8_t status;
	struct initiator_command command = {&header, &status, serial, sizeof(serial), false};

	if (initiator_command_wait(initiator, &command, err))
		return err->code;
	if (status == VIRTIO_BLK_S_OK)
		memcpy(facts->serial, serial, strnlen(serial, sizeof(serial)));
	return 0;
}

/* Zero in the configuration means no limit. */
static uint64_t limit_bytes(uint32_t sectors)
{
	return MIN((sectors ?: UINT32_MAX) * SECTOR, GiB);
}

static int probe_wait(struct initiator *initiator, unsigned target, struct disk_facts *facts,
		      struct error *err)
{
	struct virtio_blk_config config;

	(void)target;
	if (read_config_wait(initiator, &config, err))
		return err->code;
	facts->size = config.capacity * SECTOR;
	facts->block_size = has(initiator, VIRTIO_BLK_F_BLK_SIZE) ? config.blk_size : SECTOR;
	facts->read_only = has(initiator, VIRTIO_BLK_F_RO);
	facts->max_transfer = UINT32_MAX;
	if (has(initiator, VIRTIO_BLK_F_SIZE_MAX) && config.size_max)
		facts->max_transfer = config.size_max;
	if (has(initiator, VIRTIO_BLK_F_TOPOLOGY) && config.physical_block_exp < 16)
		facts->physical_block_size = facts->block_size << config.physical_block_exp;
	if (has(initiator, VIRTIO_BLK_F_FLUSH))
		facts->native_ops = BIT(BDEV_FLUSH);
	if (has(initiator, VIRTIO_BLK_F_DISCARD)) {
		facts->max_unmap = limit_bytes(config.max_discard_sectors);
		facts->unmap_granularity = MIN(config.discard_sector_alignment * SECTOR, GiB);
	}
	if (has(initiator, VIRTIO_BLK_F_WRITE_ZEROES))
		facts->max_write_zeroes = limit_bytes(config.max_write_zeroes_sectors);
	return read_serial_wait(initiator, facts, err);
}

static void tend_wait(struct initiator *initiator)
{
	struct virtio_blk_config config;
	struct error err;

	while (initiator->link->config_changed && !initiator->ref.going) {
		initiator->link->config_changed = false;
		if (read_config_wait(initiator, &config, &err))
			return;

		struct initiator_disk *disk = initiator_find_disk(initiator, 0);

		if (disk)
			initiator_disk_set_size(disk, config.capacity * SECTOR);
	}
}

const struct initiator_driver initiator_blk = {
	.product_name = "VirtioBlk Disk",
	.device_id = VIRTIO_ID_BLOCK,
	.features = BIT(VIRTIO_BLK_F_SIZE_MAX) | BIT(VIRTIO_BLK_F_RO) | BIT(VIRTIO_BLK_F_BLK_SIZE) |
		    BIT(VIRTIO_BLK_F_FLUSH) | BIT(VIRTIO_BLK_F_TOPOLOGY) | BIT(VIRTIO_BLK_F_MQ) |
		    BIT(VIRTIO_BLK_F_DISCARD) | BIT(VIRTIO_BLK_F_WRITE_ZEROES),
	.dialect = {.request_bytes = sizeof(struct virtio_blk_outhdr),
		    .response_bytes = 1,
		    .encode = encode,
		    .decode = decode},
	.configure_wait = configure_wait,
	.probe_wait = probe_wait,
	.tend_wait = tend_wait,
};
