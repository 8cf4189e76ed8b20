/* The RBD bdev: an image in a Ceph cluster. */
#pragma once

#include "cluster.h"
#include "handle.h"

#include <penstock/bdev_module.h>
#include <penstock/log.h>
#include <penstock/rpc.h>
#include <penstock/take_over.h>

/* An image's requests on one reactor. */
struct image_queue {
	_Alignas(CACHE_LINE) struct gate in_flight;
	bool halted; /* for the handle to be replaced */
	bool failing;
	struct bdev_io_list waiting; /* for that, or for there to be fewer in flight */
	struct log_limit log_limit;
};

/* A message for a fiber that any thread may send, and that is never on its way twice. */
struct notice {
	struct message message;
	bool is_posted; /* atomic */
};

struct image {
	struct bdev bdev;
	struct handle *handle;	    /* replaced only while the queues are halted and empty */
	struct image_queue *queues; /* by reactor */
	struct notice changed, blocklisted;

	/* The control thread's. */
	struct cluster *cluster;
	struct list link; /* among its connection's */
	char *pool_name, *rbd_name;
	struct ref ref; /* held for each notice that is being dealt with; locked over `handle` */
	struct condition notice_taken;
	struct mutex resize_lock;
	struct log_limit log_limit;
	bool is_resting; /* between attempts to recover */
	bool is_active;
	bool is_fenced; /* it has lost the image while active, and its requests fail */

	/* For a take-over. */
	struct take_over_part part;
	bool was_active;  /* in the predecessor */
	bool awaits_lock; /* its handle names the predecessor's, and its queues are halted */
	int heir_fd;	  /* meanwhile; see handle_announce_heir() */
};

static inline struct image *image_of(const struct bdev *bdev)
{
	return container_of(bdev, struct image, bdev);
}

static inline void notice_post(struct notice *notice)
{
	if (!__atomic_exchange_n(&notice->is_posted, true, __ATOMIC_ACQ_REL))
		control_post(&notice->message);
}

/* io.c */

void image_submit(struct bdev_channel *channel, struct bdev_io *io);

bool image_is_halted_wait(struct image *image); /* on any reactor */
/* On return Ceph has no request, and new ones wait. */
void image_halt_wait(struct image *image);
/* Sends those that wait or, if the image is fenced, fails them and all that follow. */
void image_resume_wait(struct image *image);

/* recovery.c */

typedef int handle_job(struct handle *handle, void *arg, struct error *err);

/* Sets the image's first handle. */
int image_open_wait(struct image *image, struct error *err);
void image_close_wait(struct image *image);

/* With the image locked. Fails where it is worth trying again, and leaves the queues halted then.
 */
int image_recover_wait(struct image *image, struct error *err);

/* Returns whether it was awaiting one, so that its queues are to be resumed. */
bool image_stop_awaiting_lock(struct image *image);

/* With the image locked: runs `job` on a helper thread, and once more if we were blocklisted. */
int image_call_wait(struct image *image, handle_job *job, void *arg, struct error *err);

/* For the fiber that a notice starts, which then holds the image. */
void image_take_notice(struct image *image, struct notice *notice);

/* take_over.c */

extern const struct take_over_ops image_take_over_ops;

/* Before it is registered. Does nothing but in a successor. */
int image_inherit(struct image *image, struct error *err);
