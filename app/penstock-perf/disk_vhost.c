/*
 * A vhost-user-blk device, or target 0 of a vhost-user-scsi one, driven as Linux under QEMU does:
 * with indirect tables, event indexes and an in-flight area, wherever the back end offers them.
 * Unlike the virtio bdev, this keeps its buffers in the shared memory and copies no payload, so the
 * back end is what is measured.
 */
#include "perf.h"

#include <linux/virtio_blk.h>
#include <linux/virtio_config.h>
#include <linux/virtio_ids.h>
#include <linux/virtio_ring.h>
#include <linux/virtio_scsi.h>
#include <penstock/env.h>
#include <penstock/scsi_wire.h>
#include <penstock/virtio.h>
#include <sys/eventfd.h>

#define REAP_BATCH 32	  /* less than a deep queue, so that both sides have work */
#define MIN_RING_SIZE 128 /* QEMU's default */
#define OTHER_BUFFERS 2	  /* of a request: its header and its reply */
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

struct request_queue {
	struct virtio_link *link;
	struct virtio_ring *ring;
	union header *headers;
	char *tables; /* one for each request, or NULL */
	size_t table_bytes;
};

struct device {
	struct virtio_link *link;
	int news_fd;
	struct request_queue queues[];
};

static struct virtio_buffer buffer_at(const struct request_queue *queue, const void *start,
				      size_t length, bool device_writes)
{
	return (struct virtio_buffer){virtio_link_address_of(queue->link, start), length,
				      device_writes};
}

/* Appends to a chain, and returns its new end. */
static ALWAYS_INLINE struct virtio_buffer *
add_data(const struct request_queue *queue, struct virtio_buffer *end, const struct bdev_io *io)
{
	uint64_t shift = queue->link->memory_address - (uintptr_t)queue->link->memory;
	const struct iovec *iov = io->iov;
	bool device_writes = io->op == BDEV_READ;

	for (unsigned left = io->iov_count; left; left--, iov++)
		*end++ = (struct virtio_buffer){(uintptr_t)iov->iov_base + shift, iov->iov_len,
						device_writes};
	return end;
}

static ALWAYS_INLINE void add_chain(const struct request_queue *queue, unsigned tag,
				    const struct virtio_buffer *chain, unsigned count)
{
	if (!queue->tables) {
		virtio_ring_add(queue->ring, tag, chain, count);
		return;
	}

	char *table = queue->tables + tag * queue->table_bytes;

	virtio_ring_add_table(queue->ring, tag, chain, count, table,
			      virtio_link_address_of(queue->link, table));
}

static void want_interrupt(struct job *job, bool wanted)
{
	virtio_ring_want_calls(((const struct request_queue *)job->queue)->ring, wanted);
}

static ALWAYS_INLINE void reap(struct job *job, bool (*succeeded)(const union header *header))
{
	const struct request_queue *queue = job->queue;
	int tags[REAP_BATCH], tag = 0;
	unsigned count = 0;

	for (; count < REAP_BATCH && (tag = virtio_ring_take(queue->ring)) >= 0; count++) {
		tags[count] = tag;
		prefetch_for_write(&queue->headers[tag]);
	}
	for (unsigned i = 0; i < count; i++)
		job_finish(job, &job->requests[tags[i]],
			   succeeded(&queue->headers[tags[i]]) ? 0 : -EIO);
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
	const struct request_queue *queue = job->queue;

	for (unsigned i = 0; i < count; i++) {
		const struct request *request = requests[i];
		union header *header = &queue->headers[request->index];
		struct virtio_buffer chain[MAX_SEGMENTS + OTHER_BUFFERS], *end = chain;

		header->blk.request = (struct virtio_blk_outhdr){
			.type = types[request->io.op], .sector = request->offset / SECTOR_BYTES};
		header->blk.status = NO_ANSWER;
		*end++ = buffer_at(queue, &header->blk.request, sizeof(header->blk.request), false);
		end = add_data(queue, end, &request->io);
		*end++ = buffer_at(queue, &header->blk.status, 1, true);
		add_chain(queue, request->index, chain, end - chain);
	}
	virtio_ring_publish(queue->ring);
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

static uint8_t *scsi_begin(const struct request_queue *queue, unsigned tag, uint8_t opcode)
{
	union header *header = &queue->headers[tag];

	header->scsi.request = (struct virtio_scsi_cmd_req){.lun = {1, 0, 0x40, 0},
							    .tag = (uintptr_t)header -
								   (uintptr_t)queue->link->memory,
							    .cdb = {opcode}};
	header->scsi.response.response = NO_ANSWER;
	return header->scsi.request.cdb;
}

static void scsi_add(const struct request_queue *queue, unsigned tag, const struct bdev_io *io)
{
	union header *header = &queue->headers[tag];
	struct virtio_buffer chain[MAX_SEGMENTS + OTHER_BUFFERS], *end = chain;

	*end++ = buffer_at(queue, &header->scsi.request, sizeof(header->scsi.request), false);
	if (io->op != BDEV_READ)
		end = add_data(queue, end, io);
	*end++ = buffer_at(queue, &header->scsi.response, sizeof(header->scsi.response), true);
	if (io->op == BDEV_READ)
		end = add_data(queue, end, io);
	add_chain(queue, tag, chain, end - chain);
}

static void scsi_submit(struct job *job, struct request *const *requests, unsigned count)
{
	static const uint8_t opcodes[] = {[BDEV_READ] = SCSI_READ_16,
					  [BDEV_WRITE] = SCSI_WRITE_16,
					  [BDEV_FLUSH] = SCSI_SYNCHRONIZE_CACHE_16};
	const struct request_queue *queue = job->queue;
	unsigned shift = __builtin_ctz(job->disk->block_size);

	for (unsigned i = 0; i < count; i++) {
		const struct request *request = requests[i];
		uint8_t *cdb = scsi_begin(queue, request->index, opcodes[request->io.op]);

		scsi_put64(cdb + 2, request->offset >> shift);
		scsi_put32(cdb + 10, request->io.length >> shift);
		scsi_add(queue, request->index, &request->io);
	}
	virtio_ring_publish(queue->ring);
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
	struct device *device =
		zalloc(sizeof(*device) + disk->job_count * sizeof(struct request_queue));
	uint64_t packed = options.packed_ring ? BIT(VIRTIO_F_RING_PACKED) : 0;

	disk->state = device;
	device->news_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	if (device->news_fd < 0)
		return error_set(err, -errno, "cannot create an eventfd: %m");
	device->link = virtio_link_create(&virtio_user, disk->name, device_id, device->news_fd);
	device->link->keeps_records = true;
	features |= BIT(VIRTIO_RING_F_EVENT_IDX) |
		    (options.direct_descriptors ? 0 : BIT(VIRTIO_RING_F_INDIRECT_DESC));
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
	bool indirect = link->features & BIT(VIRTIO_RING_F_INDIRECT_DESC);
	size_t buffers = segment_count() + OTHER_BUFFERS;
	size_t header_bytes = options.depth * sizeof(union header);
	size_t table_bytes =
		indirect ? round_up(buffers * sizeof(struct vring_desc), CACHE_LINE) : 0;
	unsigned size = MIN_RING_SIZE;

	link->chain_max = indirect ? 1 : buffers;
	while (size < options.depth * link->chain_max)
		size *= 2;
	if (size > link->max_ring_size)
		return error_set(err, -ERANGE, "a ring cannot hold %u chains of %zu; lower -q",
				 options.depth, buffers);
	if (link->max_rings < other_rings + disk->job_count)
		return error_set(err, -ERANGE, "it has only %u queues; use fewer jobs",
				 link->max_rings - MIN(link->max_rings, other_rings));

	size_t queue_bytes = virtio_ring_bytes(size) + virtio_allocation_bytes(header_bytes) +
			     virtio_allocation_bytes(options.depth * table_bytes) +
			     job_buffer_bytes();

	if (virtio_link_share_wait(
		    link, other_rings * virtio_ring_bytes(size) + disk->job_count * queue_bytes,
		    err))
		return err->code;
	for (unsigned i = 0; i < other_rings; i++)
		virtio_link_add_ring(link, size);
	for (unsigned i = 0; i < disk->job_count; i++) {
		struct request_queue *queue = &device->queues[i];

		queue->link = link;
		queue->ring = virtio_link_add_ring(link, size);
		queue->headers = virtio_link_allocate(link, header_bytes);
		queue->table_bytes = table_bytes;
		if (indirect)
			queue->tables = virtio_link_allocate(link, options.depth * table_bytes);
		disk->jobs[i].buffers = virtio_link_allocate(link, job_buffer_bytes());
		disk->jobs[i].queue = queue;
	}
	if (virtio_link_start_wait(link, err))
		return err->code;
	for (unsigned i = 0; i < disk->job_count; i++)
		disk->jobs[i].interrupt_fd = device->queues[i].ring->call_fd;
	return 0;
}

static int blk_open_wait(struct disk *disk, struct error *err)
{
	uint64_t features = BIT(VIRTIO_BLK_F_MQ) | BIT(VIRTIO_BLK_F_FLUSH) |
			    BIT(VIRTIO_BLK_F_BLK_SIZE) | BIT(VIRTIO_BLK_F_SEG_MAX);
	struct virtio_blk_config config;

	if (connect_wait(disk, VIRTIO_ID_BLOCK, features, err))
		return err->code;

	struct virtio_link *link = ((struct device *)disk->state)->link;

	if (virtio_link_read_config_wait(
		    link, &config, offsetof(struct virtio_blk_config, max_discard_sectors), err))
		return err->code;
	if (link->features & BIT(VIRTIO_BLK_F_SEG_MAX) && segment_count() > MAX(config.seg_max, 1U))
		return error_set(err, -ERANGE, "it takes %u segments in a request; raise --scatter",
				 config.seg_max);
	disk->size = config.capacity * SECTOR_BYTES;
	disk->block_size =
		link->features & BIT(VIRTIO_BLK_F_BLK_SIZE) ? config.blk_size : SECTOR_BYTES;
	return start_wait(disk, 0, err);
}

static int read_capacity_wait(struct disk *disk, struct error *err)
{
	const struct job *job = disk->jobs;
	const struct request_queue *queue = job->queue;
	struct iovec reply = {job->buffers, CAPACITY_BYTES};
	uint8_t *cdb = scsi_begin(queue, 0, SCSI_SERVICE_ACTION_IN_16);

	cdb[1] = SCSI_READ_CAPACITY_16;
	cdb[13] = CAPACITY_BYTES;
	scsi_add(queue, 0, &(struct bdev_io){.op = BDEV_READ, .iov = &reply, .iov_count = 1});
	virtio_ring_publish(queue->ring);
	for (uint64_t waited_us = 0; virtio_ring_take(queue->ring) < 0;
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

	const struct request_queue *queue = disk->jobs->queue;
	const uint8_t *reply = (uint8_t *)disk->jobs->buffers;

	for (unsigned tries = 0; tries < PROBE_TRIES; tries++) {
		if (read_capacity_wait(disk, err))
			return err->code;
		if (scsi_succeeded(queue->headers)) {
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
	.want_interrupt = want_interrupt,
	.ops = BIT(BDEV_READ) | BIT(BDEV_WRITE) | BIT(BDEV_FLUSH),
};

const struct disk_ops vhost_scsi_disk = {
	.open_wait = scsi_open_wait,
	.close_wait = close_wait,
	.check = check,
	.submit = scsi_submit,
	.reap = scsi_reap,
	.want_interrupt = want_interrupt,
	.ops = BIT(BDEV_READ) | BIT(BDEV_WRITE) | BIT(BDEV_FLUSH),
};
