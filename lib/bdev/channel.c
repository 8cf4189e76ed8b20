/*
 * A bdev's channels, one on each reactor while anybody has it open, and the changes that must reach
 * them all. Having one everywhere is what lets any queue move to any reactor.
 */
#include "histogram.h"
#include "internal.h"
#include "qos.h"

#include <inttypes.h>

static struct bdev_channel *own_channel(const struct bdev *bdev)
{
	return bdev->channels[reactor_index()];
}

void channel_choose_direct_ops(struct bdev_channel *channel)
{
	const struct bdev *bdev = channel->bdev;
	unsigned ops = bdev->native_ops & ~channel->limited_ops;

	if (channel->barrier)
		ops = 0;
	if (channel->read_only || channel->tap)
		ops &= BIT(BDEV_READ);
	if (bdev->limits.max_unmap)
		ops &= ~BIT(BDEV_UNMAP);
	if (bdev->limits.max_write_zeroes)
		ops &= ~BIT(BDEV_WRITE_ZEROES);
	channel->direct_ops =
		channel->paused || channel->is_frozen || channel->lease.until_ticks ? 0 : ops;
}

static void configure(void *arg)
{
	const struct bdev *bdev = arg;
	const struct bdev_limits *limits = &bdev->limits;
	struct bdev_channel *channel = own_channel(bdev);

	channel->size = bdev_shape(bdev).size;
	channel->block_mask = bdev->block_size - 1;
	channel->read_only = bdev_shape(bdev).read_only;
	channel->has_limits = limits->alignment || limits->max_segments || limits->max_transfer ||
			      limits->boundary || limits->stable_buffers;
	channel_choose_direct_ops(channel);
}

static void on_each_channel_wait(struct bdev *bdev, void (*run)(void *bdev))
{
	if (bdev->channels)
		reactors_call_wait(run, bdev);
}

void channels_configure_wait(struct bdev *bdev)
{
	on_each_channel_wait(bdev, configure);
}

static void start(void *arg)
{
	struct bdev *bdev = arg;

	own_channel(bdev)->is_frozen = channels_are_frozen();
	configure(bdev);
	if (bdev->ops->channel_start)
		bdev->ops->channel_start(own_channel(bdev));
}

static void stop(void *arg)
{
	struct bdev *bdev = arg;
	struct bdev_channel *channel = own_channel(bdev);

	assert(!channel->gate.inside && !channel->held.first &&
	       !channel->space_line.requests.first);
	pieces_stop(channel->pieces);
	if (bdev->ops->channel_stop)
		bdev->ops->channel_stop(channel);
}

static void free_channels(struct bdev_channel **channels)
{
	for (unsigned i = 0; i < reactor_count() && channels[i]; i++) {
		pieces_destroy(channels[i]->pieces);
		free(channels[i]->qos_queues);
		free(channels[i]);
	}
	free(channels);
}

static struct bdev_channel **allocate_channels(struct bdev *bdev)
{
	struct bdev_channel **channels = zalloc(reactor_count() * sizeof(struct bdev_channel *));

	for (unsigned i = 0; i < reactor_count(); i++) {
		struct bdev_channel *channel =
			zalloc_aligned(MAX(bdev->ops->channel_size, sizeof(*channel)));

		channels[i] = channel;
		channel->bdev = bdev;
		channel->owner = i;
		channel->submit = bdev->ops->submit;
		stats_init(&channel->stats);
		channel->qos_queues =
			zalloc_aligned(QOS_QUEUE_COUNT * sizeof(*channel->qos_queues));
		channel->pieces = pieces_create(channel);
		if (!channel->pieces) {
			free_channels(channels);
			return NULL;
		}
	}
	return channels;
}

int channels_create_wait(struct bdev *bdev, struct error *err)
{
	struct bdev_channel **channels = allocate_channels(bdev);

	if (!channels)
		return error_set(err, -ENOMEM, "no address space is left to open bdev %s",
				 bdev->name);
	mutex_lock_wait(&bdev->channels_lock);
	bdev->channels = channels;
	mutex_unlock(&bdev->channels_lock);

	int rc = bdev->ops->open_wait ? bdev->ops->open_wait(bdev, err) : 0;

	if (!rc) {
		on_each_channel_wait(bdev, start);
		qos_start_wait(bdev);
		histogram_start_wait(bdev);
		return 0;
	}
	mutex_lock_wait(&bdev->channels_lock);
	bdev->channels = NULL;
	mutex_unlock(&bdev->channels_lock);
	free_channels(channels);
	return rc;
}

void channels_destroy_wait(struct bdev *bdev)
{
	for (unsigned i = 0; bdev->child_count && i < reactor_count(); i++)
		gate_drain_wait(reactor_at(i), pieces_abandoned_gate(bdev->channels[i]->pieces));
	on_each_channel_wait(bdev, stop);
	if (bdev->ops->close_wait)
		bdev->ops->close_wait(bdev);

	mutex_lock_wait(&bdev->channels_lock);
	for (unsigned i = 0; i < reactor_count(); i++)
		stats_add(&bdev->past_stats, &bdev->channels[i]->stats);
	free_channels(bdev->channels);
	bdev->channels = NULL;
	mutex_unlock(&bdev->channels_lock);
}

unsigned bdev_requests_inside(const struct bdev *bdev)
{
	unsigned count = 0;

	for (unsigned i = 0; bdev->channels && i < reactor_count(); i++)
		count += load_once(bdev->channels[i]->gate.inside);
	return count;
}

static void hold_requests(void *bdev)
{
	own_channel(bdev)->paused = true;
	configure(bdev);
	space_pause(own_channel(bdev));
}

void channel_release_held(struct bdev_channel *channel)
{
	struct bdev_io_list held = channel->held;

	channel->held = (struct bdev_io_list){0};
	for (struct bdev_io *io; (io = bdev_io_list_take(&held));)
		bdev_forward(channel, io);
}

static void release_requests(void *bdev)
{
	struct bdev_channel *channel = own_channel(bdev);

	channel->paused = false;
	configure(bdev);
	channel_release_held(channel);
}

void channels_pause_wait(struct bdev *bdev)
{
	on_each_channel_wait(bdev, hold_requests);
	count_drains(bdev, 1);
	for (unsigned i = 0; bdev->channels && i < reactor_count(); i++)
		gate_drain_wait(reactor_at(i), &bdev->channels[i]->gate);
}

void bdev_pause_wait(struct bdev *bdev)
{
	ref_lock_wait(&bdev->ref);
	channels_pause_wait(bdev);
}

void bdev_resume_wait(struct bdev *bdev)
{
	count_drains(bdev, -1);
	on_each_channel_wait(bdev, release_requests);
	ref_unlock(&bdev->ref);
}

void bdev_set_read_only_wait(struct bdev *bdev, bool read_only)
{
	bdev_hold(bdev);
	bdev_pause_wait(bdev);
	store_once(bdev->read_only, read_only);
	bdev_resume_wait(bdev);
	descs_notify_wait(bdev, BDEV_EVENT_READ_ONLY);
	bdev_release(bdev);
}

static int check_new_size(const struct bdev *bdev, uint64_t size, struct error *err)
{
	if (size % bdev->block_size)
		return error_set(err, -EINVAL,
				 "bdev %s: %" PRIu64
				 " bytes is not a whole number of %u-byte blocks",
				 bdev->name, size, bdev->block_size);
	if (size < bdev->size && !list_is_empty(&bdev->descs))
		return error_set(
			err, -EBUSY, "bdev %s cannot shrink while %s uses it", bdev->name,
			container_of(bdev->descs.next, struct bdev_desc, link)->options.user);
	return 0;
}

/* Only a bdev that nobody uses can shrink, so no request is in the way and none needs draining. */
int bdev_resize_wait(struct bdev *bdev, uint64_t size, struct error *err)
{
	bdev_hold(bdev);
	ref_lock_wait(&bdev->ref);

	int rc = check_new_size(bdev, size, err);
	bool changes = !rc && size != bdev->size;

	if (changes) {
		store_once(bdev->size, size);
		shape_lift_size(bdev);
		channels_configure_wait(bdev);
	}
	ref_unlock(&bdev->ref);
	if (changes) {
		config_changed(&bdev->config);
		bdev_waiters_wake();
		modules_note(bdev, BDEV_HAS_NEW_SIZE);
		descs_notify_wait(bdev, BDEV_EVENT_RESIZE);
	}
	bdev_release(bdev);
	return rc;
}
