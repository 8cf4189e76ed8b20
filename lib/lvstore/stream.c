/*
 * Streaming: a job that frees a volume and its ancestors from their image, beside the guest.
 *
 * It takes them in turn, the oldest first. Each inherits what its parent has of the image, copies
 * the rest in, and drops the image. The maps say how far that has come, so a stream can begin again
 * at any moment and loses nothing by it. That is how it resumes, and how it gives way to
 * operations.
 *
 * The wish is in the volume's record, and a job runs for as long as it is. So trouble does not end
 * the job, which says what it is waiting for.
 */
#include "operations.h"

#include <inttypes.h>
#include <penstock/job.h>

#define FIRST_RETRY_US 250000
#define LAST_RETRY_US 32000000
#define HOLDERS_NAMED 3

struct stream {
	struct list link;
	struct lvstore *store; /* held */
	uint32_t volume_id;
	struct job *job;
	uuid_t image_uuid; /* that it has last seen */
	bool is_copying, is_waiting;
	bool gives_way; /* its copy is to end, and counts for nothing; reactors look */
	struct condition copy_ended;
	uint64_t retry_us;
};

static struct list streams = LIST_INIT(streams);

/* The record. */

static uint16_t encode_rate(uint64_t mbytes_per_sec)
{
	return MIN(mbytes_per_sec ?: STREAM_NO_LIMIT, STREAM_NO_LIMIT);
}

/* It pauses nothing, so an image that does not answer is no obstacle. */
static int record_rate_wait(struct lvol *volume, uint16_t rate, struct error *err)
{
	struct stream_record record = {{.type = RECORD_STREAM, .id = volume->state.head.id},
				       .rate = rate};

	if (rate == volume->state.stream_rate)
		return 0;
	return operation_commit_one_wait(volume->store, &record.head, (struct cost){0}, err);
}

/* Giving way. */

void stream_give_way(struct lvol *volume)
{
	if (volume->streamed_by)
		store_once(volume->streamed_by->gives_way, true);
}

/* The stream needs the store's lock to end. */
void stream_give_way_wait(struct lvol *volume)
{
	struct stream *stream = volume->streamed_by;

	stream_give_way(volume);
	while (stream && stream->is_copying)
		condition_wait(&stream->copy_ended, WAIT_FOREVER);
}

void streams_wake(void)
{
	struct stream *stream;

	list_for_each(stream, &streams, link)
		if (stream->is_waiting)
			job_wake(stream->job);
}

void stream_abort(struct lvol *volume)
{
	if (volume->stream)
		job_abort(volume->stream->job, -ENODEV,
			  "No such device: volume %s/%s is being deleted, or its store closed",
			  volume->store->super.name, volume->state.name);
	volume->stream = NULL;
}

/* The chain. It is counted, since a damaged store's parents may form a ring. */

static struct lvol *oldest_with_image(struct lvol *volume)
{
	struct lvol *oldest = NULL;

	for (size_t left = volume->store->volume_count; volume && left--;
	     volume = volume_parent(volume))
		if (volume->state.image_clusters)
			oldest = volume;
	return oldest;
}

static struct lvol *ancestor_under(struct lvol *volume, const struct lvol *parent)
{
	for (size_t left = volume->store->volume_count; volume && left--;
	     volume = volume_parent(volume))
		if (volume->state.parent == parent->state.head.id)
			return volume;
	return NULL;
}

/* Otherwise no stream would outlast a rotation of snapshots. Where this fails, it copies again. */
void streams_keep_copy_wait(const struct lvol *leaving)
{
	struct lvol *volume, *heir;

	for (size_t i = 0; (volume = lvstore_volume_at(leaving->store, i)); i++)
		if (volume->stream && (heir = ancestor_under(volume, leaving)) && !heir->busy)
			inherit_wait(heir, NULL, NULL);
}

/* One volume of it. */

static void disk_event(struct bdev_desc *desc, enum bdev_event event, void *stream)
{
	(void)desc;
	if (event == BDEV_EVENT_REMOVE)
		store_once(((struct stream *)stream)->gives_way, true);
}

/* The store is unlocked meanwhile. The open bdev keeps the volume, its image and its store. */
static int copy_and_drop_wait(struct stream *stream, struct lvol *volume, struct error *err)
{
	struct bdev_open_options options = {
		.user = "a stream", .stays = true, .event_wait = disk_event, .arg = stream};
	struct lvstore *store = stream->store;
	uint32_t id = volume->state.head.id;
	struct bdev_desc *desc;

	stream->gives_way = false;
	if (!lvol_bdev(volume) || bdev_open_wait(lvol_bdev(volume), &options, &desc, err) < 0)
		return lvol_bdev(volume) ? err->code : 0;
	volume->streamed_by = stream;
	stream->is_copying = true;
	lvstore_unlock(store);

	int rc = copy_in_wait(volume, false, stream->job, &stream->gives_way, err);

	bdev_close_wait(desc);
	stream->is_copying = false;
	condition_broadcast(&stream->copy_ended);
	ref_lock_wait(&store->ref);
	streams_wake();
	if (store->ref.going || !(volume = volume_by_id(store, id)))
		return 0;
	volume->streamed_by = NULL;
	return stream->gives_way ? 0 : rc ?: volume_drop_image_wait(volume, err);
}

/* The job. Its fiber has the store's lock, but while it copies or sleeps. */

static void sleep_unlocked_wait(struct stream *stream, uint64_t us)
{
	lvstore_unlock(stream->store);
	stream->is_waiting = us == WAIT_FOREVER;
	job_sleep_wait(stream->job, us);
	stream->is_waiting = false;
	ref_lock_wait(&stream->store->ref);
}

static void take_step_wait(struct stream *stream, struct lvol *volume)
{
	char uuid[UUID_STR_LEN];
	struct error err;

	uuid_copy(stream->image_uuid, volume->state.image_uuid);
	uuid_unparse_lower(stream->image_uuid, uuid);
	if (!lvol_bdev(volume) || volume->busy || volume->streamed_by) {
		if (lvol_bdev(volume))
			job_set_note(stream->job, "it waits for another job on volume %s",
				     volume->state.name);
		else
			job_set_note(stream->job, "it waits for the external snapshot %s", uuid);
		sleep_unlocked_wait(stream, WAIT_FOREVER);
		return;
	}
	job_set_note(stream->job, "it copies into volume %s", volume->state.name);

	int rc = store_check_writable(stream->store, &err)
			 ?: inherit_wait(volume, stream->job, &err)
			    ?: copy_and_drop_wait(stream, volume, &err);

	if (rc == 0 || job_check(stream->job, NULL)) {
		stream->retry_us = 0;
		return;
	}
	if (!stream->retry_us)
		log_warning("job %" PRIu64 " (stream) will try again: %s", job_id(stream->job),
			    err.message);
	job_set_note(stream->job, "it will try again: %s", err.message);
	stream->retry_us = MIN(MAX(2 * stream->retry_us, FIRST_RETRY_US), LAST_RETRY_US);
	sleep_unlocked_wait(stream, stream->retry_us);
}

/* Says whether the image may be deleted now. */
static void report_holders(const struct stream *stream)
{
	AUTO_FREE char *names = string_copy("");
	const struct lvol *volume;
	char uuid[UUID_STR_LEN];
	size_t count = 0;

	for (const struct lvstore *store = NULL; (store = lvstore_next(store));) {
		for (size_t i = 0; (volume = lvstore_volume_at(store, i)); i++) {
			if (!volume->state.image_clusters ||
			    uuid_compare(volume->state.image_uuid, stream->image_uuid) != 0 ||
			    count++ >= HOLDERS_NAMED)
				continue;

			AUTO_FREE char *before = names;

			names = string_printf("%s%s%s/%s", before, *before ? ", " : "",
					      store->super.name, volume->state.name);
		}
	}
	uuid_unparse_lower(stream->image_uuid, uuid);
	if (count)
		job_set_note(
			stream->job,
			"the external snapshot %s is still needed by %s%s; stream or delete those",
			uuid, names, count > HOLDERS_NAMED ? " and others" : "");
	else
		job_set_note(stream->job,
			     "no volume of an open store needs the external snapshot %s", uuid);
}

/* NULL once the volume has gone, or the stream has been parted from it. */
static struct lvol *volume_of(const struct stream *stream)
{
	struct lvol *volume =
		stream->store->ref.going ? NULL : volume_by_id(stream->store, stream->volume_id);

	return volume && volume->stream == stream ? volume : NULL;
}

/* Only the work's end and the operator end the wish; a stop of the daemon leaves it. */
static int conclude_wait(struct stream *stream, struct lvol *volume, struct error *err)
{
	bool is_done = volume && !oldest_with_image(volume);
	struct error trouble;

	if (is_done && !uuid_is_null(stream->image_uuid))
		report_holders(stream);
	else
		job_clear_note(stream->job);
	if (volume && (is_done || job_is_cancelled(stream->job)) &&
	    record_rate_wait(volume, 0, &trouble) < 0 && !is_done)
		job_set_note(stream->job, "it will resume when the store is next opened: %s",
			     trouble.message);
	if (volume)
		volume->stream = NULL;
	return is_done ? 0 : job_check(stream->job, err);
}

static void run_wait(void *arg)
{
	struct stream *stream = arg;
	struct lvstore *store = stream->store;
	struct lvol *volume, *oldest;
	struct error err;

	ref_lock_wait(&store->ref);
	while ((volume = volume_of(stream)) && !job_check(stream->job, NULL) &&
	       (oldest = oldest_with_image(volume)))
		take_step_wait(stream, oldest);
	job_end(stream->job, conclude_wait(stream, volume, &err), &err);
	list_remove(&stream->link);
	free(stream);
	ref_release(&store->ref);
	lvstore_unlock(store);
}

/* The job may end while this waits for the lock. */
static int keep_rate_wait(void *arg, uint64_t mbytes_per_sec, struct error *err)
{
	const struct stream *stream = arg;
	struct lvstore *store = stream->store;
	uint32_t volume_id = stream->volume_id;
	uint64_t id = job_id(stream->job);
	int rc = lvstore_lock_wait(store, err);

	if (rc < 0)
		return rc;

	struct lvol *volume = volume_by_id(store, volume_id);

	if (volume && volume->stream && job_id(volume->stream->job) == id &&
	    (rc = record_rate_wait(volume, encode_rate(mbytes_per_sec), err)) < 0)
		error_prefix(err, "the new rate holds only until the store is closed");
	lvstore_unlock(store);
	return rc;
}

static void begin(struct stream *stream, struct lvol *volume, struct job *job)
{
	ref_hold(&volume->store->ref);
	stream->store = volume->store;
	stream->volume_id = volume->state.head.id;
	stream->job = job;
	job_attach(job, &(struct job_options){.keep_rate_wait = keep_rate_wait, .arg = stream});
	list_append(&streams, &stream->link);
	volume->stream = stream;
}

void stream_resume(struct lvol *volume)
{
	struct lvstore *store = volume->store;
	uint16_t rate = volume->state.stream_rate;

	if (!rate || store->damage_count || bdev_of(store->base)->read_only)
		return;

	AUTO_FREE char *name = string_printf("%s/%s", store->super.name, volume->state.name);
	struct stream *stream = zalloc(sizeof(*stream));

	if (fiber_spawn(run_wait, stream) < 0) {
		log_error("there is no memory to stream volume %s", name);
		free(stream);
		return;
	}
	begin(stream, volume,
	      job_begin(
		      &(struct job_options){.kind = "stream",
					    .dst_name = name,
					    .mbytes_per_sec = rate == STREAM_NO_LIMIT ? 0 : rate}));
	job_set_total(stream->job, volume_size(volume));
}

int lvol_start_stream_wait(struct lvol *volume, uint64_t mbytes_per_sec, struct error *err)
{
	if (volume->stream)
		return error_set(err, -EALREADY, "volume %s/%s is being streamed by job %" PRIu64,
				 volume->store->super.name, volume->state.name,
				 job_id(volume->stream->job));
	if (!oldest_with_image(volume))
		return volume_refuse(volume, err, -EINVAL,
				     "needs no external snapshot, and nor do its snapshots");

	int rc = store_check_writable(volume->store, err)
			 ?: record_rate_wait(volume, encode_rate(mbytes_per_sec), err);

	if (rc < 0)
		return rc;
	stream_resume(volume);
	return volume->stream ? 0 : error_set(err, -ENOMEM, "there is no memory for the job");
}

uint64_t lvol_stream_job(const struct lvol *volume)
{
	return volume->stream ? job_id(volume->stream->job) : 0;
}

/* In a take-over only the job passes, since the maps say how far it has come. */

static void save(void *arg, json_t *state)
{
	const struct stream *stream = arg;

	store_save_name(stream->store, state);
	json_object_set_new(state, "volume", json_integer(stream->volume_id));
}

static int adopt(struct job *job, json_t *state, struct error *err)
{
	const struct lvstore *store = store_named_in(state, err);

	if (!store)
		return err->code;

	struct lvol *volume =
		volume_by_id(store, json_integer_value(json_object_get(state, "volume")));

	if (!volume || volume->stream)
		return error_set(err, -ENODEV, "its volume is not there to be streamed");
	begin(zalloc(sizeof(struct stream)), volume, job);
	return 0;
}

JOB_KIND(stream, .save = save, .adopt_wait = adopt, .go_on_wait = run_wait)
