/* Copying one bdev onto another, which is how a disk gets into the daemon or out of it. */
#include <penstock/bdev_guard.h>
#include <penstock/copier.h>
#include <penstock/take_over.h>

struct copy {
	struct copier_options options;
	uint64_t copied_bytes;
};

static struct copy *create(struct job *job)
{
	struct copy *copy = zalloc(sizeof(*copy));

	copy->options = (struct copier_options){
		.job = job, .grain = COPIER_GRAIN, .count = &copy->copied_bytes};
	job_attach(job, &(struct job_options){.arg = copy});
	return copy;
}

static int end_wait(struct copy *copy, int rc, const struct error *err)
{
	struct job *job = copy->options.job;

	if (copy->options.to)
		bdev_close_wait(copy->options.to);
	if (copy->options.from)
		bdev_close_wait(copy->options.from);
	free(copy);
	return job_end(job, rc, err);
}

static int copy_rest_wait(struct copy *copy, struct error *err)
{
	if (copy_bdev_wait(&copy->options, COPY_HOLES_AS_ZEROS, err))
		return error_prefix(err, "the copy is incomplete");
	return 0;
}

/* The method. */

struct copy_args {
	const char *src_name, *dst_name;
	uint64_t mbytes_per_sec;
};

static int open_wait(struct job *job, const char *name, enum bdev_access access,
		     struct bdev_desc **desc, struct error *err)
{
	struct bdev *bdev = bdev_get(name, err);

	return bdev ? job_open_wait(job, bdev, access, desc, err) : -ENODEV;
}

static int prepare_wait(struct copier_options *options, const struct copy_args *args,
			struct error *err)
{
	struct job *job = options->job;
	int rc = open_wait(job, args->src_name, BDEV_ACCESS_CLAIM_READ, &options->from, err)
			 ?: open_wait(job, args->dst_name, BDEV_ACCESS_CLAIM, &options->to, err);

	if (rc)
		return rc;
	if (copy_prepare_wait(options, err) ||
	    bdev_guard_overwrite_wait(options->to, BDEV_ANY_DATA, err))
		return err->code;
	options->size = bdev_shape(bdev_of(options->from)).size;
	return 0;
}

static int copy_wait(const void *data, json_t **result, struct error *err)
{
	const struct copy_args *args = data;
	struct copy *copy =
		create(job_begin(&(struct job_options){.kind = "copy",
						       .src_name = args->src_name,
						       .dst_name = args->dst_name,
						       .mbytes_per_sec = args->mbytes_per_sec}));

	(void)result;
	return end_wait(copy, prepare_wait(&copy->options, args, err) ?: copy_rest_wait(copy, err),
			err);
}

RPC_METHOD(
	bdev_copy, copy_wait, struct copy_args, RPC_RUNTIME | RPC_GUARDED,
	"Copies a whole bdev onto the start of another, as a job, and answers when the copy is durable.",
	RPC_REQUIRED(src_name, "The bdev to read, which nobody may have open for writing"),
	RPC_REQUIRED(dst_name,
		     "The bdev to overwrite, likewise; zeros take no space in a thin one"),
	JOB_RATE_PARAM);

/* A take-over. */

static const struct take_over_field fields[] = {
	TAKE_OVER_FIELD("size", struct copy, options.size),
	TAKE_OVER_FIELD("copied_bytes", struct copy, copied_bytes),
	{0},
};

static void save(void *arg, json_t *state)
{
	const struct copy *copy = arg;

	take_over_save_fields(fields, copy, state);
	json_object_set_new(state, "from", job_save_desc(copy->options.from));
	json_object_set_new(state, "to", job_save_desc(copy->options.to));
}

static int adopt_wait(struct job *job, json_t *state, struct error *err)
{
	struct copy *copy = create(job);

	take_over_adopt_fields(fields, copy, state);
	return job_reopen_wait(job, json_object_get(state, "from"), &copy->options.from, err)
		       ?: job_reopen_wait(job, json_object_get(state, "to"), &copy->options.to,
					  err);
}

static void go_on_wait(void *copy)
{
	struct error err;

	end_wait(copy, copy_rest_wait(copy, &err), &err);
}

JOB_KIND(copy, .answers_call = true, .save = save, .adopt_wait = adopt_wait,
	 .go_on_wait = go_on_wait)
