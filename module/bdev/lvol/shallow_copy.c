/*
 * Shallow copies: a snapshot's own clusters, written onto a bdev that has, or will get, its parent.
 *
 * Each of them is written whole, with the granules that it shares, and its zeros are written as
 * data. A hole in the destination would later show the parent's data, and only data is sure to make
 * none, whatever the destination is.
 */
#include "lvol.h"

#include <penstock/bdev_guard.h>
#include <penstock/copier.h>
#include <penstock/take_over.h>
#include <string.h>

#define WORD_CLUSTERS 64

struct shallow_copy {
	struct list link;
	uint64_t id;
	struct copier_options options; /* its job is NULL once that has ended */
	uint32_t cluster_size, cluster_count;
	uint64_t *wanted; /* a bit for each cluster */
	uint64_t total_clusters, copied_clusters;
	struct error outcome;
};

static size_t wanted_bytes(const struct shallow_copy *copy)
{
	return div_round_up(copy->cluster_count, WORD_CLUSTERS) * sizeof(*copy->wanted);
}

/* Those that run, and those whose outcome nobody has asked for yet. */
static struct list copies = LIST_INIT(copies);

static void forget(struct shallow_copy *copy)
{
	list_remove(&copy->link);
	free(copy);
}

static void forget_oldest_if_too_many(void)
{
	struct shallow_copy *copy, *oldest = NULL;
	unsigned ended_count = 0;

	list_for_each(copy, &copies, link)
		if (!copy->options.job && ended_count++ == 0)
			oldest = copy;
	if (ended_count >= JOB_HISTORY)
		forget(oldest);
}

static void note_progress(struct shallow_copy *copy)
{
	if (copy->options.job)
		copy->copied_clusters = job_bytes_done(copy->options.job) / copy->cluster_size;
}

static void end_wait(struct shallow_copy *copy, int rc, const struct error *err)
{
	if (copy->options.to)
		bdev_close_wait(copy->options.to);
	if (copy->options.from)
		bdev_close_wait(copy->options.from);
	note_progress(copy);
	free(copy->wanted);
	if (rc < 0)
		error_set(&copy->outcome, rc, "%s: %s", strerror(-rc), err->message);
	job_end(copy->options.job, rc, err);
	copy->options.job = NULL;
}

/* The job. */

static bool is_wanted(const struct shallow_copy *copy, uint64_t cluster)
{
	return copy->wanted[cluster / WORD_CLUSTERS] & BIT(cluster % WORD_CLUSTERS);
}

/* Of the clusters from `first` on that are all wanted or all not, within one word. */
static uint64_t run_end(const struct shallow_copy *copy, uint64_t first)
{
	uint64_t word = copy->wanted[first / WORD_CLUSTERS];
	uint64_t unlike = (is_wanted(copy, first) ? ~word : word) >> first % WORD_CLUSTERS;

	return unlike ? first + __builtin_ctzll(unlike) : round_up(first + 1, WORD_CLUSTERS);
}

/* It goes on after what a predecessor has done. */
static int copy_clusters_wait(const struct shallow_copy *copy, struct error *err)
{
	uint64_t to_skip = job_bytes_done(copy->options.job);
	struct copier *copier = NULL;
	int rc = copier_open(&copy->options, &copier, err);

	if (rc < 0)
		return rc;
	for (uint64_t first = 0, end; first < copy->cluster_count && rc == 0; first = end) {
		end = run_end(copy, first);

		uint64_t length = is_wanted(copy, first) ? (end - first) * copy->cluster_size : 0;
		uint64_t skipped = MIN(to_skip, length);
		uint64_t offset = first * copy->cluster_size + skipped;

		to_skip -= skipped;
		if (length > skipped)
			rc = copier_copy_wait(copier, offset, offset, length - skipped);
		fiber_share_wait();
	}
	return copier_close_wait(copier, err) ?: copy_flush_wait(copy->options.to, err);
}

static void run_wait(void *arg)
{
	struct shallow_copy *copy = arg;
	struct error err;

	end_wait(copy, copy_clusters_wait(copy, &err), &err);
}

/* Its start. */

/* How many of the source's clusters make one of the destination's, if that is a volume. */
static uint32_t clusters_per_unit(const struct shallow_copy *copy)
{
	const struct lvol *volume = lvol_find(bdev_of(copy->options.to)->name);

	return volume ? MAX(lvstore_info(lvol_store(volume)).cluster_size / copy->cluster_size, 1)
		      : 1;
}

/* A cluster of the destination is all its own or not at all, so it is filled.
 */
static int choose_clusters_wait(struct shallow_copy *copy, const struct lvol *volume,
				struct error *err)
{
	uint32_t word_count = div_round_up(copy->cluster_count, WORD_CLUSTERS);
	uint32_t unit = clusters_per_unit(copy);

	if (!(copy->wanted = calloc(word_count ?: 1, sizeof(*copy->wanted))))
		return error_set(err, -ENOMEM, "there is no memory to copy with");
	for (uint32_t i = 0; i < word_count; i++) {
		for (uint64_t own = lvol_own_clusters(volume, i); own; own &= own - 1) {
			uint32_t cluster = i * WORD_CLUSTERS + __builtin_ctzll(own);
			uint32_t first = round_down(cluster, unit);

			for (uint32_t at = first;
			     at < MIN(first + unit, copy->cluster_count) && !is_wanted(copy, at);
			     at++, copy->total_clusters++)
				copy->wanted[at / WORD_CLUSTERS] |= BIT(at % WORD_CLUSTERS);
		}
		fiber_share_wait();
	}
	job_set_total(copy->options.job, copy->total_clusters * copy->cluster_size);
	return 0;
}

/* The open source keeps the volume, and the claim its contents, so the store needs no lock. */
static int open_bdevs_wait(struct shallow_copy *copy, const struct lvol *volume,
			   const char *dst_name, struct error *err)
{
	struct copier_options *options = &copy->options;
	struct bdev *to;

	if (!lvol_bdev(volume))
		return error_set(
			err, -ENODEV,
			"No such device: volume %s lacks its external snapshot; create that bdev first",
			lvol_name(volume));
	if (job_open_wait(options->job, lvol_bdev(volume),
			  lvol_is_read_only(volume) ? BDEV_ACCESS_CLAIM_READ : BDEV_ACCESS_READ,
			  &options->from, err) < 0 ||
	    !(to = bdev_get(dst_name, err)) ||
	    job_open_wait(options->job, to, BDEV_ACCESS_CLAIM, &options->to, err) < 0 ||
	    bdev_guard_overwrite_wait(options->to, BDEV_ANY_DATA, err) < 0)
		return RPC_INVALID_PARAMS;
	return 0;
}

static int prepare_wait(struct shallow_copy *copy, const struct lvol *volume, struct error *err)
{
	if (!lvol_is_read_only(volume))
		return error_set(err, -EPERM,
				 "volume %s can be written; take a snapshot and copy that",
				 lvol_name(volume));
	if (bdev_shape(bdev_of(copy->options.from)).size < lvol_info(volume).size)
		return error_set(
			err, -EINVAL,
			"volume %s shows only the disk that was moved onto it; call bdev_set_shape first",
			lvol_name(volume));
	if (copy->cluster_size % bdev_of(copy->options.to)->block_size)
		return error_set(err, -EINVAL, "the blocks of bdev %s are larger than a cluster",
				 bdev_of(copy->options.to)->name);
	return choose_clusters_wait(copy, volume, err) ?: copy_prepare_wait(&copy->options, err);
}

struct start_args {
	const char *src_lvol_name, *dst_bdev_name;
	uint64_t mbytes_per_sec;
};

static int start_wait(const void *data, json_t **result, struct error *err)
{
	const struct start_args *args = data;
	const struct lvol *volume = volume_get(args->src_lvol_name, err);

	if (!volume)
		return -ENODEV;

	struct shallow_copy *copy = zalloc(sizeof(*copy));

	copy->cluster_size = lvstore_info(lvol_store(volume)).cluster_size;
	copy->cluster_count = lvol_info(volume).size / copy->cluster_size;
	copy->options.job = job_begin(&(struct job_options){.kind = "shallow_copy",
							    .src_name = args->src_lvol_name,
							    .dst_name = args->dst_bdev_name,
							    .mbytes_per_sec = args->mbytes_per_sec,
							    .arg = copy});
	copy->id = job_id(copy->options.job);

	int refusal = open_bdevs_wait(copy, volume, args->dst_bdev_name, err);
	int rc = refusal ? err->code : prepare_wait(copy, volume, err);

	if (rc == 0 && fiber_spawn(run_wait, copy) < 0)
		rc = error_set(err, -ENOMEM, "there is no memory for the job");
	if (rc < 0)
		end_wait(copy, rc, err);
	if (refusal) {
		free(copy);
		return refusal;
	}
	/* As in SPDK, any other fault is for the check to report. */
	forget_oldest_if_too_many();
	list_append(&copies, &copy->link);
	*result = json_pack("{s:o}", "operation_id", rpc_json_u64(copy->id));
	return 0;
}

RPC_METHOD(
	bdev_lvol_start_shallow_copy, start_wait, struct start_args, RPC_RUNTIME | RPC_GUARDED,
	"Begins a job that writes the clusters in which a snapshot differs from its parent onto a bdev. Its id is returned as `operation_id`.",
	RPC_REQUIRED(src_lvol_name, "A snapshot or a read-only volume"),
	RPC_REQUIRED(dst_bdev_name, "The bdev to write, which nobody may have open for writing"),
	JOB_RATE_PARAM);

struct check_args {
	uint32_t operation_id;
};

static json_t *describe(const struct shallow_copy *copy)
{
	const char *state = copy->options.job	 ? "in progress"
			    : copy->outcome.code ? "error"
						 : "complete";

	return json_pack("{s:o, s:o, s:s, s:o*}", "copied_clusters",
			 rpc_json_u64(copy->copied_clusters), "total_clusters",
			 rpc_json_u64(copy->total_clusters), "state", state, "error",
			 copy->outcome.code ? rpc_json_text(copy->outcome.message) : NULL);
}

static int check(const void *data, json_t **result, struct error *err)
{
	const struct check_args *args = data;
	struct shallow_copy *copy;

	list_for_each(copy, &copies, link) {
		if (copy->id != args->operation_id)
			continue;
		note_progress(copy);
		*result = describe(copy);
		if (!copy->options.job)
			forget(copy);
		return 0;
	}
	return error_set(
		err, -ENODEV,
		"No such device: there is no shallow copy %u; one that has ended is reported once",
		args->operation_id);
}

RPC_METHOD(bdev_lvol_check_shallow_copy, check, struct check_args, RPC_RUNTIME,
	   "Says how far a shallow copy has come. Its end is reported once.",
	   RPC_REQUIRED(operation_id, "What bdev_lvol_start_shallow_copy returned"));

/* A take-over. The clusters are not chosen again, since the snapshot's parent may have gone. */

static const struct take_over_field fields[] = {
	TAKE_OVER_FIELD("id", struct shallow_copy, id),
	TAKE_OVER_FIELD("cluster_size", struct shallow_copy, cluster_size),
	TAKE_OVER_FIELD("cluster_count", struct shallow_copy, cluster_count),
	TAKE_OVER_FIELD("total_clusters", struct shallow_copy, total_clusters),
	TAKE_OVER_FIELD("copied_clusters", struct shallow_copy, copied_clusters),
	{0},
};

static struct shallow_copy *inherit(const json_t *state)
{
	struct shallow_copy *copy = zalloc(sizeof(*copy));

	take_over_adopt_fields(fields, copy, state);
	list_append(&copies, &copy->link);
	return copy;
}

static void save(void *arg, json_t *state)
{
	const struct shallow_copy *copy = arg;

	take_over_save_fields(fields, copy, state);
	json_object_set_new(state, "wanted",
			    take_over_give_bytes(copy->wanted, wanted_bytes(copy)));
	json_object_set_new(state, "from", job_save_desc(copy->options.from));
	json_object_set_new(state, "to", job_save_desc(copy->options.to));
}

static int adopt_wait(struct job *job, json_t *state, struct error *err)
{
	struct shallow_copy *copy = inherit(state);
	struct copier_options *options = &copy->options;

	options->job = job;
	job_attach(job, &(struct job_options){.arg = copy});
	if (!(copy->wanted = calloc(1, wanted_bytes(copy) ?: 1)))
		return error_set(err, -ENOMEM, "there is no memory to copy with");
	take_over_copy_bytes(json_object_get(state, "wanted"), copy->wanted, wanted_bytes(copy));
	return job_reopen_wait(job, json_object_get(state, "from"), &options->from, err)
		       ?: job_reopen_wait(job, json_object_get(state, "to"), &options->to, err);
}

JOB_KIND(shallow_copy, .save = save, .adopt_wait = adopt_wait, .go_on_wait = run_wait)

static int save_ended(struct take_over_part *part, json_t *state, struct error *err)
{
	json_t *ended = json_array();
	const struct shallow_copy *copy;

	(void)part;
	(void)err;
	list_for_each(copy, &copies, link) {
		if (copy->options.job)
			continue;
		json_array_append_new(
			ended, take_over_save_fields(
				       fields, copy,
				       json_pack("{si so}", "errno", -copy->outcome.code, "error",
						 rpc_json_text(copy->outcome.message))));
	}
	json_object_set_new(state, "ended", ended);
	return 0;
}

static int adopt_ended(struct take_over_part *part, json_t *state, struct error *err)
{
	json_t *ended;
	size_t i;

	(void)part;
	(void)err;
	json_array_foreach(json_object_get(state, "ended"), i, ended) {
		struct shallow_copy *copy = inherit(ended);
		const char *message = "";
		int code = 0;

		json_unpack(ended, "{si ss}", "errno", &code, "error", &message);
		if (code)
			error_set(&copy->outcome, -code, "%s", message);
	}
	return 0;
}

TAKE_OVER_PART(shallow_copies, .kind = "shallow copies", .rank = TAKE_OVER_JOB,
	       .objects = {.save = save_ended, .adopt_wait = adopt_ended})
