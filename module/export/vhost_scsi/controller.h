/*
 * A virtio-scsi controller, whose targets each have one bdev as LUN 0.
 *
 * Targets come and go while the rings run: a reactor looks its LUN up for each request, and a LUN
 * that has left the table is drained alone. So a slow target never holds up its neighbours.
 */
#pragma once

#include <linux/virtio_scsi.h>
#include <penstock/bdev_export.h>
#include <penstock/scsi.h>
#include <penstock/vhost.h>

#define MAX_TARGETS 256

enum { CONTROL_RING, EVENT_RING, FIRST_REQUEST_RING };

/* What the guest has still to be told about a target, in the order of telling. */
enum target_news {
	NEWS_REMOVED = 1 << 0,
	NEWS_ADDED = 1 << 1,
	NEWS_RESIZED = 1 << 2,
};

struct scsi_controller {
	struct vhost_device device;

	/* Shared with the reactors, atomically. */
	struct scsi_lun *luns[MAX_TARGETS];
	uint8_t news[MAX_TARGETS];

	/* The control thread's, changed with the device locked. */
	struct bdev_export *targets[MAX_TARGETS]; /* one whose disk is missing has no LUN */
	uint64_t target_ids[MAX_TARGETS];	  /* none is ever used again */
	bool started;				  /* a ring is open */
	bool wants_socket;
};

struct scsi_request {
	struct virtq_request request;
	struct vhost_ring *ring;
	union {
		struct {
			void *response; /* NULL where it is in pieces */
			struct scsi_task task;
		};
		struct {
			struct virtio_scsi_ctrl_tmf_req request;
			struct message message;
			struct reactor *reactor;
			uint8_t response;
		} management;
	};
};

static inline struct scsi_controller *controller_of(const struct vhost_device *device)
{
	return container_of(device, struct scsi_controller, device);
}

/* An address is 1, the target, and a LUN. NULL where there is no such target. */
static ALWAYS_INLINE struct scsi_lun *target_at(const struct scsi_controller *controller,
						const uint8_t address[8])
{
	return address[0] == 1 ? load_acquire(controller->luns[address[1]]) : NULL;
}

/* In flat or in peripheral addressing. */
static ALWAYS_INLINE bool is_lun_0(const uint8_t address[8])
{
	return !(scsi_get64(address) & 0xbfffffffffff);
}

/* Writes to the start of a request's writable part. */
static inline size_t chain_reply(const struct virtq_request *chain, const void *reply, size_t size)
{
	return iov_scatter(chain->iov, chain->count, chain->readable_bytes, reply, size);
}

/* request.c and management.c */
void serve_commands(struct vhost_ring *ring, struct virtq_request **requests, unsigned count);
void serve_management(struct vhost_ring *ring, struct virtq_request **requests, unsigned count);

/* targets.c, with the device locked. */

struct target_args {
	const char *ctrlr, *bdev_name, *serial;
	int32_t scsi_target_num; /* -1 for any */
	json_t *identity;
};

/* Returns the target's number, or an error. */
int target_add_wait(struct scsi_controller *controller, const struct target_args *args,
		    struct error *err);
void target_remove_and_unlock_wait(struct scsi_controller *controller, unsigned number);

/* Opens the socket if it is wanted, unless a guest that reconnected would miss a target. */
int listen_when_complete(struct scsi_controller *controller, struct error *err);

/* For vhost_device_ops. */
void targets_save(const struct vhost_device *device, enum take_over_step step, json_t *state);
void targets_adopt(struct vhost_device *device, enum take_over_step step, const json_t *state);

/* events.c */
void events_attach(struct vhost_ring *ring);

/* The controller may be gone by the time this returns, unless it is locked. */
void announce_wait(struct scsi_controller *controller, unsigned number, enum target_news news);
