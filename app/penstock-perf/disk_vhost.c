/*
 * A vhost-user-blk device, or target 0 of a vhost-user-scsi one, driven as a polling guest would.
 * Unlike the virtio bdev, this keeps its buffers in the shared memory and copies no payload, so the
 * back end is what is measured.
 */
#include "perf.h"

#include <linux/virtio_blk.h>
#include <linux/virtio_config.h>
#include <linux/virtio_ids.h>
#include <linux/virtio_scsi.h>
#include <penstock/env.h>
#include <penstock/scsi_wire.h>
#include <penstock/virtio.h>
#include <sys/eventfd.h>

#define REAP_BATCH 32 /* less than a deep queue, so that both sides have work */
#define MIN_RING_SIZE 16
#define SECTOR_BYTES 512
#define SCSI_OTHER_RINGS 2 /* for task management and events, and never used */
#define CAPACITY_BYTES 32
#define PROBE_TRIES 16 /* each unit attention fails one */
#define PROBE_PAUSE_US 1000
#define NO_ANSWER 0xff

/* What a request keeps in the shared memory, beside its data. */
union header {
	_Alignas(CACHE_LINE) struct {
		struct virtio_blk_outhdr request;
		uint8_t status;
	} blk;
	struct {
		struct virtio_scsi_cmd_req request;
		struct virtio_scsi_cmd_resp response;
	} scsi;
};

struct lane {
	struct virtio_link *link;
	struct virtio_ring *ring;
	union header *headers;
};

struct device {
	struct virtio_link *link;
	int news_fd;
	struct lane lanes[];
};

static struct virtio_buffer buffer_at(const struct lane *lane, const void *start, size_t length,
				      bool device_writes)
{
	return (struct virtio_buffer){virtio_link_address_of(lane->link, start), length,
				      device_writes};
}

static ALWAYS_INLINE void reap(struct job *job, bool (*succeeded)(const union header *header))
{
	const struct lane *lane = job->queue;
	int tags[REAP_BATCH], tag = 0;
	unsigned count = 0;

	for (; count < REAP_BATCH && (tag = virtio_ring_take(lane->ring)) >= 0; count++) {
		tags[count] = tag;
		prefetch_for_write(&lane->headers[tag]);
	}
	for (unsigned i = 0; i < count; i++)
		job_finish(job, &job->requests[tags[i]],
			   succeeded(&lane->headers[tags[i]]) ? 0 : -EIO);
	if (unlikely(tag == -EPROTO)) {
		job_fail(job, tag, "the back end returned a request that it did not have");
		store_once(job->disk->abandoned, true);
	}
}

/* virtio-blk */

static void blk_submit(struct job *job, struct request *const *requests, unsigned count)
{
	static const uint32_t types[] = {[BDEV_READ] = VIRTIO_BLK_T_IN,
					 [BDEV_WRITE] = VIRTIO_BLK_T_OUT,
					 [BDEV_FLUSH] = VIRTIO_BLK_T_FLUSH};
	const struct lane *lane = job->queue;

	for (unsigned i = 0; i < count; i++) {
		const struct request *request = requests[i];
		union header *header = &lane->headers[request->index];
		struct virtio_buffer chain[VIRTIO_CHAIN_MAX];
		unsigned length = 0;

		header->blk.request = (struct virtio_blk_outhdr){
			.type = types[request->io.op], .sector = request->offset / SECTOR_BYTES};
		header->blk.status = NO_ANSWER;
		chain[length++] =
			buffer_at(lane, &header->blk.request, sizeof(header->blk.request), false);
		if (request->io.iov_count)
			chain[length++] =
				buffer_at(lane, request->iov.iov_base, request->iov.iov_len,
					  request->io.op == BDEV_READ);
		chain[length++] = buffer_at(lane, &header->blk.status, 1, true);
		virtio_ring_add(lane->ring, request->index, chain, length);
	}
	virtio_ring_publish(lane->ring);
}

static bool blk_succeeded(const union header *header)
{
	return header->blk.status == VIRTIO_BLK_S_OK;
}

static void blk_reap(struct job *job)
{
	reap(job, blk_succeeded);
}

/* virtio-scsi */

static uint8_t *scsi_begin(const struct lane *lane, unsigned tag, uint8_t opcode)
{
	union header *header = &lane->headers[tag];

	header->scsi.request = (struct virtio_scsi_cmd_req){.lun = {1, 0, 0x40, 0},
							    .tag = (uintptr_t)header -
								   (uintptr_t)lane->link->memory,
							    .cdb = {opcode}};
	header->scsi.response.response = NO_ANSWER;
	return header->scsi.request.cdb;
}

static void scsi_add(const struct lane *lane, unsigned tag, struct iovec data, bool device_writes)
{
	union header *header = &lane->headers[tag];
	struct virtio_buffer chain[VIRTIO_CHAIN_MAX];
	unsigned length = 0;

	chain[length++] =
		buffer_at(lane, &header->scsi.request, sizeof(header->scsi.request), false);
	if (data.iov_len && !device_writes)
		chain[length++] = buffer_at(lane, data.iov_base, data.iov_len, false);
	chain[length++] =
		buffer_at(lane, &header->scsi.response, sizeof(header->scsi.response), true);
	if (data.iov_len && device_writes)
		chain[length++] = buffer_at(lane, data.iov_base, data.iov_len, true);
	virtio_ring_add(lane->ring, tag, chain, length);
}

static void scsi_submit(struct job *job, struct request *const *requests, unsigned count)
{
	static const uint8_t opcodes[] = {[BDEV_READ] = SCSI_READ_16,
					  [BDEV_WRITE] = SCSI_WRITE_16,
					  [BDEV_FLUSH] = SCSI_SYNCHRONIZE_CACHE_16};
	const struct lane *lane = job->queue;
	unsigned shift = __builtin_ctz(job->disk->block_size);

	for (unsigned i = 0; i < count; i++) {
		const struct request *request = requests[i];
		uint8_t *cdb = scsi_begin(lane, request->index, opcodes[request->io.op]);

		scsi_put64(cdb + 2, request->offset >> shift);
		scsi_put32(cdb + 10, request->io.length >> shift);
		scsi_add(lane, request->index, request->iov, request->io.op == BDEV_READ);
	}
	virtio_ring_publish(lane->ring);
}

static bool scsi_succeeded(const union header *header)
{
	return header->scsi.response.response == VIRTIO_SCSI_S_OK &&
	       header->scsi.response.status == SCSI_GOOD;
}

static void scsi_reap(struct job *job)
{
	reap(job, scsi_succeeded);
}

/* Opening and closing */

static int check(struct disk *disk, struct error *err)
{
	const struct device *device = disk->state;

	if (!device->link->loss.code)
		return 0;
	store_once(disk->abandoned, true);
	*err = device->link->loss;
	return err->code;
}

static int connect_wait(struct disk *disk, unsigned device_id, uint64_t features, struct error *err)
{
	struct device *device = zalloc(sizeof(*device) + disk->job_count * sizeof(struct lane));
	uint64_t packed = options.packed_ring ? BIT(VIRTIO_F_RING_PACKED) : 0;

	disk->state = device;
	device->news_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	if (device->news_fd < 0)
		return error_set(err, -errno, "cannot create an eventfd: %m");
	device->link = virtio_link_create(&virtio_user, disk->name, device_id, device->news_fd);
	if (virtio_link_open_wait(device->link, features | packed, err))
		return err->code;
	if (packed & ~device->link->features)
		return error_set(err, -ENOTSUP, "it offers no packed ring; leave --packed out");
	return 0;
}

static int start_wait(struct disk *disk, unsigned other_rings, struct error *err)
{
	struct device *device = disk->state;
	struct virtio_link *link = device->link;
	size_t header_bytes = options.depth * sizeof(union header);
	unsigned size = MIN_RING_SIZE;

	while (size < options.depth * VIRTIO_CHAIN_MAX)
		size *= 2;
	if (link->max_rings < other_rings + disk->job_count)
		return error_set(err, -ERANGE, "it has only %u queues; leave -C out",
				 link->max_rings);

	size_t lane_bytes = virtio_ring_bytes(size) + virtio_allocation_bytes(header_bytes) +
			    job_buffer_bytes();

	if (virtio_link_share_wait(link,
				   other_rings * virtio_ring_bytes(MIN_RING_SIZE) +
					   disk->job_count * lane_bytes,
				   err))
		return err->code;
	for (unsigned i = 0; i < other_rings; i++)
		virtio_link_add_ring(link, MIN_RING_SIZE);
	for (unsigned i = 0; i < disk->job_count; i++) {
		struct lane *lane = &device->lanes[i];

		lane->link = link;
		lane->ring = virtio_link_add_ring(link, size);
		lane->headers = virtio_link_allocate(link, header_bytes);
		disk->jobs[i].buffers = virtio_link_allocate(link, job_buffer_bytes());
		disk->jobs[i].queue = lane;
	}
	return virtio_link_start_wait(link, err);
}

static int blk_open_wait(struct disk *disk, struct error *err)
{
	uint64_t features =
		BIT(VIRTIO_BLK_F_MQ) | BIT(VIRTIO_BLK_F_FLUSH) | BIT(VIRTIO_BLK_F_BLK_SIZE);
	struct virtio_blk_config config;

	if (connect_wait(disk, VIRTIO_ID_BLOCK, features, err))
		return err->code;

	struct virtio_link *link = ((struct device *)disk->state)->link;

	if (virtio_link_read_config_wait(
		    link, &config, offsetof(struct virtio_blk_config, max_discard_sectors), err))
		return err->code;
	disk->size = config.capacity * SECTOR_BYTES;
	disk->block_size =
		link->features & BIT(VIRTIO_BLK_F_BLK_SIZE) ? config.blk_size : SECTOR_BYTES;
	return start_wait(disk, 0, err);
}

static int read_capacity_wait(struct disk *disk, struct error *err)
{
	const struct job *job = disk->jobs;
	const struct lane *lane = job->queue;
	uint8_t *cdb = scsi_begin(lane, 0, SCSI_SERVICE_ACTION_IN_16);

	cdb[1] = SCSI_READ_CAPACITY_16;
	cdb[13] = CAPACITY_BYTES;
	scsi_add(lane, 0, (struct iovec){job->buffers, CAPACITY_BYTES}, true);
	virtio_ring_publish(lane->ring);
	for (uint64_t waited_us = 0; virtio_ring_take(lane->ring) < 0;
	     waited_us += PROBE_PAUSE_US) {
		if (check(disk, err))
			return err->code;
		if (waited_us > options.stall_us || app_is_stopping())
			return error_set(err, -ETIMEDOUT,
					 "it does not answer; is it a SCSI controller?");
		fiber_sleep_wait(PROBE_PAUSE_US);
	}
	return 0;
}

static int scsi_open_wait(struct disk *disk, struct error *err)
{
	if (connect_wait(disk, VIRTIO_ID_SCSI, 0, err) || start_wait(disk, SCSI_OTHER_RINGS, err))
		return err->code;

	const struct lane *lane = disk->jobs->queue;
	const uint8_t *reply = (uint8_t *)disk->jobs->buffers;

	for (unsigned tries = 0; tries < PROBE_TRIES; tries++) {
		if (read_capacity_wait(disk, err))
			return err->code;
		if (scsi_succeeded(lane->headers)) {
			disk->block_size = scsi_get32(reply + 8);
			disk->size = (scsi_get64(reply) + 1) * disk->block_size;
			return 0;
		}
	}
	return error_set(err, -ENXIO, "it has no disk at SCSI target 0");
}

static void close_wait(struct disk *disk)
{
	struct device *device = disk->state;
	int fence_fd = device->link ? virtio_link_close_wait(device->link) : -1;

	close_fd(&fence_fd);
	close_fd(&device->news_fd);
	free(device);
}

const struct disk_ops vhost_blk_disk = {
	.open_wait = blk_open_wait,
	.close_wait = close_wait,
	.check = check,
	.submit = blk_submit,
	.reap = blk_reap,
	.ops = BIT(BDEV_READ) | BIT(BDEV_WRITE) | BIT(BDEV_FLUSH),
};

const struct disk_ops vhost_scsi_disk = {
	.open_wait = scsi_open_wait,
	.close_wait = close_wait,
	.check = check,
	.submit = scsi_submit,
	.reap = scsi_reap,
	.ops = BIT(BDEV_READ) | BIT(BDEV_WRITE) | BIT(BDEV_FLUSH),
};
