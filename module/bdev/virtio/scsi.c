/* The virtio-scsi driver (virtio 1.2, 5.6). LUN 0 of each target is a disk, if it is one at all. */
#include "initiator.h"

#include <inttypes.h>
#include <linux/virtio_ids.h>
#include <linux/virtio_scsi.h>
#include <penstock/scsi_wire.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#define EVENT_RING_SIZE 64
#define MAX_ATTENTIONS 16 /* that a command waits out */
#define REPLY_BYTES 252
#define UNMAP_LIST_BYTES 24

_Static_assert(sizeof(struct virtio_scsi_cmd_req) <= INITIATOR_REQUEST_BYTES, "must fit");
_Static_assert(sizeof(struct virtio_scsi_cmd_resp) <= INITIATOR_RESPONSE_BYTES, "must fit");

/* The tag must differ among the requests in flight. */
static struct virtio_scsi_cmd_req request_to(unsigned target, uint64_t tag)
{
	return (struct virtio_scsi_cmd_req){
		.lun = {1, target, 0x40, 0}, .tag = tag, .task_attr = VIRTIO_SCSI_S_SIMPLE};
}

static uint32_t sense_of(const struct virtio_scsi_cmd_resp *response)
{
	if (response->response != VIRTIO_SCSI_S_OK || response->status != SCSI_CHECK_CONDITION)
		return SCSI_SENSE_NONE;
	return scsi_sense_parse(response->sense, MIN(response->sense_len, sizeof(response->sense)));
}

static bool is_good(const struct virtio_scsi_cmd_resp *response)
{
	return response->response == VIRTIO_SCSI_S_OK && response->status == SCSI_GOOD;
}

static bool is_absent(const struct virtio_scsi_cmd_resp *response)
{
	return response->response == VIRTIO_SCSI_S_BAD_TARGET ||
	       response->response == VIRTIO_SCSI_S_INCORRECT_LUN ||
	       sense_of(response) == SCSI_SENSE_NO_SUCH_LUN;
}

/* SPDK refuses a page that it lacks with no sense at all. */
static bool is_unknown_command(const struct virtio_scsi_cmd_resp *response)
{
	uint32_t key = sense_of(response) >> 16;

	return response->response == VIRTIO_SCSI_S_OK && response->status == SCSI_CHECK_CONDITION &&
	       (key == SCSI_KEY_ILLEGAL_REQUEST || key == SCSI_KEY_NO_SENSE);
}

static bool is_worth_repeating(const struct virtio_scsi_cmd_resp *response)
{
	if (response->response != VIRTIO_SCSI_S_OK)
		return response->response == VIRTIO_SCSI_S_BUSY ||
		       response->response == VIRTIO_SCSI_S_RESET;
	return response->status == SCSI_BUSY || response->status == SCSI_TASK_SET_FULL ||
	       sense_of(response) >> 16 == SCSI_KEY_UNIT_ATTENTION;
}

/* Requests. */

static void encode_unmap(uint8_t *cdb, uint64_t lba, uint32_t count, struct exchange *exchange)
{
	uint8_t list[UNMAP_LIST_BYTES] = {0, UNMAP_LIST_BYTES - 2, 0, UNMAP_LIST_BYTES - 8};

	scsi_put16(cdb + 7, sizeof(list));
	scsi_put64(list + 8, lba);
	scsi_put32(list + 16, count);
	memcpy(exchange->data, list, sizeof(list));
	exchange->data_bytes = sizeof(list);
}

static void encode(const struct initiator_disk *disk, const struct bdev_io *io,
		   struct exchange *exchange)
{
	static const uint8_t opcodes[BDEV_OP_COUNT] = {
		[BDEV_READ] = SCSI_READ_16,
		[BDEV_WRITE] = SCSI_WRITE_16,
		[BDEV_FLUSH] = SCSI_SYNCHRONIZE_CACHE_10,
		[BDEV_UNMAP] = SCSI_UNMAP,
		[BDEV_WRITE_ZEROES] = SCSI_WRITE_SAME_16,
	};
	struct virtio_scsi_cmd_req request = request_to(disk->target, exchange->id);
	unsigned shift = __builtin_ctz(disk->bdev.block_size);
	uint8_t *cdb = request.cdb;

	cdb[0] = opcodes[io->op];
	if (io->op == BDEV_UNMAP) {
		encode_unmap(cdb, io->offset >> shift, io->length >> shift, exchange);
	} else if (io->op != BDEV_FLUSH) {
		scsi_put64(cdb + 2, io->offset >> shift);
		scsi_put32(cdb + 10, io->length >> shift);
	}
	if (io->op == BDEV_WRITE && io->flags & BDEV_IO_FUA && disk->bdev.native_fua)
		cdb[1] = SCSI_CDB_FUA;
	if (io->op == BDEV_WRITE_ZEROES) {
		cdb[1] = io->flags & BDEV_IO_MAY_UNMAP ? SCSI_CDB_UNMAP : 0;
		exchange->data_bytes = disk->bdev.block_size;
		memset(exchange->data, 0, exchange->data_bytes);
	}
	memcpy(exchange->request, &request, sizeof(request));
}

static int decode(struct initiator_disk *disk, const struct bdev_io *io, const void *bytes)
{
	const struct virtio_scsi_cmd_resp *response = bytes;
	bool is_short = response->resid && (io->op == BDEV_READ || io->op == BDEV_WRITE);

	if (likely(is_good(response) && !is_short))
		return 0;
	if (is_worth_repeating(response))
		return -EAGAIN;
	if (is_absent(response))
		return -ENODEV;

	uint32_t sense = sense_of(response);

	/* A disk that cannot flush has no cache, and an unmap is only a hint. */
	if (sense == SCSI_SENSE_INVALID_OPCODE && (io->op == BDEV_FLUSH || io->op == BDEV_UNMAP))
		return 0;
	log_limited(&disk->log_limit, LOG_LEVEL_ERROR,
		    "bdev %s: the device failed a request at byte %" PRIu64
		    " with response %u, status %#x, sense %06x and %u bytes left over",
		    disk->bdev.name, io->offset, response->response, response->status, sense,
		    response->resid);
	if (sense == SCSI_SENSE_OUT_OF_SPACE)
		return -ENOSPC;
	return sense >> 16 == SCSI_KEY_DATA_PROTECT ? -EROFS : -EIO;
}

/* Probing. What a target leaves out of a reply reads as zeros. */

struct probe {
	struct initiator *initiator;
	unsigned target;
	struct error *err;
	uint8_t reply[REPLY_BYTES];
};

/* -ENOTSUP means that the target does not know the command. */
static int ask_wait(struct probe *probe, const uint8_t cdb[SCSI_CDB_SIZE], uint32_t reply_bytes)
{
	struct virtio_scsi_cmd_req request = request_to(probe->target, 0);
	struct virtio_scsi_cmd_resp response;
	unsigned tries = 0;

	memcpy(request.cdb, cdb, SCSI_CDB_SIZE);
	do {
		struct initiator_command command = {&request, &response, probe->reply, reply_bytes,
						    false};

		if (initiator_command_wait(probe->initiator, &command, probe->err))
			return probe->err->code;
	} while (is_worth_repeating(&response) && ++tries < MAX_ATTENTIONS);
	if (is_good(&response))
		return 0;
	if (is_absent(&response))
		return error_set(probe->err, -ENXIO, "target %u is missing", probe->target);
	return error_set(probe->err, is_unknown_command(&response) ? -ENOTSUP : -EIO,
			 "command %#x failed with response %u, status %#x and sense %06x", cdb[0],
			 response.response, response.status, sense_of(&response));
}

static int ask_optional_wait(struct probe *probe, const uint8_t cdb[SCSI_CDB_SIZE])
{
	int rc = ask_wait(probe, cdb, REPLY_BYTES);

	if (rc != -ENOTSUP || probe->initiator->link->loss.code)
		return rc;
	memset(probe->reply, 0, REPLY_BYTES);
	return 0;
}

static int ask_for_page_wait(struct probe *probe, uint8_t page)
{
	return ask_optional_wait(probe,
				 (uint8_t[SCSI_CDB_SIZE]){SCSI_INQUIRY, 1, page, 0, REPLY_BYTES});
}

static int read_capacity_wait(struct probe *probe, struct disk_facts *facts)
{
	static const uint8_t inquiry[SCSI_CDB_SIZE] = {SCSI_INQUIRY, [4] = 36};
	static const uint8_t capacity[SCSI_CDB_SIZE] = {SCSI_SERVICE_ACTION_IN_16,
							SCSI_READ_CAPACITY_16, [13] = 32};

	if (ask_wait(probe, inquiry, inquiry[4]))
		return probe->err->code;
	if (probe->reply[0])
		return error_set(probe->err, -ENXIO, "target %u is not a disk", probe->target);
	if (ask_wait(probe, capacity, capacity[13]))
		return probe->err->code;

	uint64_t last = scsi_get64(probe->reply);

	facts->block_size = scsi_get32(probe->reply + 8);
	if (last >= (uint64_t)INT64_MAX / MAX(facts->block_size, 1U))
		return error_set(probe->err, -EPROTO, "its capacity cannot be true");
	facts->size = (last + 1) * facts->block_size;
	facts->physical_block_size = facts->block_size << (probe->reply[13] & 0xf);
	return 0;
}

static uint64_t limit_bytes(uint64_t blocks, const struct disk_facts *facts)
{
	return MIN(MIN(blocks, GiB) * facts->block_size, GiB);
}

static int read_limits_wait(struct probe *probe, struct disk_facts *facts)
{
	const uint8_t *reply = probe->reply;

	if (ask_for_page_wait(probe, SCSI_VPD_PROVISIONING))
		return probe->err->code;

	bool has_unmap = reply[5] & 0x80, has_write_same = reply[5] & 0x40;

	if (ask_for_page_wait(probe, SCSI_VPD_BLOCK_LIMITS))
		return probe->err->code;
	facts->max_transfer = MIN(probe->initiator->max_transfer,
				  limit_bytes(scsi_get32(reply + 8) ?: UINT32_MAX, facts));
	if (has_unmap) {
		facts->max_unmap = limit_bytes(scsi_get32(reply + 20), facts);
		facts->unmap_granularity = limit_bytes(scsi_get32(reply + 28), facts);
	}
	if (has_write_same)
		facts->max_write_zeroes = limit_bytes(scsi_get64(reply + 36), facts);
	return 0;
}

static int probe_wait(struct initiator *initiator, unsigned target, struct disk_facts *facts,
		      struct error *err)
{
	static const uint8_t mode_sense[SCSI_CDB_SIZE] = {SCSI_MODE_SENSE_6, 0, SCSI_MODE_ALL, 0,
							  REPLY_BYTES};
	struct probe probe = {.initiator = initiator, .target = target, .err = err};

	if (read_capacity_wait(&probe, facts) || read_limits_wait(&probe, facts) ||
	    ask_optional_wait(&probe, mode_sense))
		return err->code;
	facts->read_only = probe.reply[2] & 0x80;
	facts->native_fua = probe.reply[2] & 0x10;
	facts->native_ops = BIT(BDEV_FLUSH);
	if (ask_for_page_wait(&probe, SCSI_VPD_SERIAL))
		return err->code;
	memcpy(facts->serial, probe.reply + 4, MIN(probe.reply[3], REPLY_BYTES - 4));
	return 0;
}

/* Over vhost-user the configuration is the front end's, so there is none to read. */
static int configure_wait(struct initiator *initiator, unsigned *queues, struct error *err)
{
	struct virtio_scsi_config config = {
		.num_queues = *queues, .max_sectors = UINT16_MAX, .max_target = UINT16_MAX};

	if (initiator->link->transport != &virtio_user &&
	    virtio_link_read_config_wait(initiator->link, &config, sizeof(config), err))
		return err->code;
	*queues = MIN(*queues, config.num_queues);
	initiator->target_count = MIN(config.max_target + 1, INITIATOR_MAX_TARGETS);
	initiator->max_transfer = (config.max_sectors ?: UINT16_MAX) * UINT64_C(512);
	return 0;
}

/* Events. Their ring belongs to the control thread. */

static void add_rings(struct initiator *initiator)
{
	struct virtio_link *link = initiator->link;

	virtio_link_add_ring(link, INITIATOR_MIN_RING_SIZE); /* for task management, never used */
	initiator->event_ring =
		virtio_link_add_ring(link, MIN(EVENT_RING_SIZE, link->max_ring_size));
	initiator->events =
		virtio_link_allocate(link, EVENT_RING_SIZE * sizeof(struct virtio_scsi_event));
}

static void offer_event_buffer(struct initiator *initiator, unsigned tag)
{
	struct virtio_scsi_event *event = (struct virtio_scsi_event *)initiator->events + tag;
	struct virtio_buffer buffer = {virtio_link_address_of(initiator->link, event),
				       sizeof(*event), true};

	memset(event, 0, sizeof(*event));
	virtio_ring_add(initiator->event_ring, tag, &buffer, 1);
	virtio_ring_publish(initiator->event_ring);
}

static void event_arrived(struct watch *watch, uint32_t events)
{
	(void)events;
	eventfd_write(container_of(watch, struct initiator, event_watch)->news_fd, 1);
}

static int listen_for_events(struct initiator *initiator, struct error *err)
{
	struct virtio_ring *ring = initiator->event_ring;
	int rc = 0;

	initiator->event_watch.ready = event_arrived;
	if (ring->call_fd >= 0) {
		rc = watch_start(&initiator->event_watch, ring->call_fd, EPOLLIN | EPOLLET);
		virtio_ring_want_calls(ring, true);
	}
	for (unsigned tag = 0; tag < ring->size / VIRTIO_CHAIN_MAX; tag++)
		if (!ring->chain_lengths[tag]) /* or else a predecessor has offered it */
			offer_event_buffer(initiator, tag);
	return rc ? error_set(err, rc, "cannot watch for events: %s", strerror(-rc)) : 0;
}

/* A target that is said to be removed may answer for a moment longer, so it is not asked. */
static void handle_event_wait(struct initiator *initiator, const struct virtio_scsi_event *event)
{
	uint32_t type = event->event & ~VIRTIO_SCSI_T_EVENTS_MISSED;
	bool names_disk = event->lun[0] == 1 && !(scsi_get16(event->lun + 2) & 0x3fff);
	struct initiator_disk *disk = initiator_find_disk(initiator, event->lun[1]);
	struct error err;

	if (type == VIRTIO_SCSI_T_TRANSPORT_RESET &&
	    event->reason == VIRTIO_SCSI_EVT_RESET_REMOVED) {
		if (names_disk && disk)
			initiator_disk_lose(disk);
	} else if (type != VIRTIO_SCSI_T_NO_EVENT && names_disk) {
		initiator_refresh_wait(initiator, event->lun[1], &err);
	}
	if (event->event & VIRTIO_SCSI_T_EVENTS_MISSED)
		initiator_scan_wait(initiator, &err);
}

static void tend_wait(struct initiator *initiator)
{
	while (!initiator->ref.going && initiator_check_link(initiator)) {
		int tag = virtio_ring_take(initiator->event_ring);
		struct virtio_scsi_event event;

		if (tag == -EPROTO)
			virtio_link_lose(
				initiator->link, tag,
				"the device returned an event buffer that it did not have");
		if (tag < 0)
			return;
		memcpy(&event, (struct virtio_scsi_event *)initiator->events + tag, sizeof(event));
		offer_event_buffer(initiator, tag);
		handle_event_wait(initiator, &event);
		/* An endless stream of events must not hold the control thread. */
		fiber_yield_wait();
	}
}

const struct initiator_driver initiator_scsi = {
	.product_name = "Virtio SCSI Disk",
	.device_id = VIRTIO_ID_SCSI,
	.features = BIT(VIRTIO_SCSI_F_HOTPLUG) | BIT(VIRTIO_SCSI_F_CHANGE),
	.has_targets = true,
	.own_rings = 2,
	.own_bytes = 16 * KiB,
	.dialect = {.request_bytes = sizeof(struct virtio_scsi_cmd_req),
		    .response_bytes = sizeof(struct virtio_scsi_cmd_resp),
		    .response_before_data = true,
		    .encode = encode,
		    .decode = decode},
	.configure_wait = configure_wait,
	.add_rings = add_rings,
	.listen = listen_for_events,
	.probe_wait = probe_wait,
	.tend_wait = tend_wait,
};
