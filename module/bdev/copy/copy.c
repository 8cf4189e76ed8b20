/* Copying one bdev onto another, which is how a disk gets into the daemon or out of it. */
#include <penstock/bdev_guard.h>
#include <penstock/copier.h>

static int copy_all_wait(const struct copier_options *copy, struct error *err)
{
	if (copy_prepare_wait(copy, err) || bdev_guard_overwrite_wait(copy->to, BDEV_ANY_DATA, err))
		return err->code;
	if (copy_bdev_wait(copy, COPY_HOLES_AS_ZEROS, err))
		return error_prefix(err, "the copy is incomplete");
	return 0;
}

struct copy_args {
	const char *src_name, *dst_name;
	uint64_t mbytes_per_sec;
};

static int copy_wait(const void *data, json_t **result, struct error *err)
{
	const struct copy_args *args = data;
	struct job *job = job_begin(&(struct job_options){.kind = "copy",
							  .src_name = args->src_name,
							  .dst_name = args->dst_name,
							  .mbytes_per_sec = args->mbytes_per_sec});
	struct copier_options copy = {.job = job, .grain = COPIER_GRAIN};
	struct bdev *bdev = bdev_get(args->src_name, err);
	int rc = bdev ? job_open_wait(job, bdev, BDEV_ACCESS_CLAIM_READ, &copy.from, err) : -ENODEV;

	(void)result;
	if (rc)
		return job_end(job, rc, err);
	bdev = bdev_get(args->dst_name, err);
	rc = bdev ? job_open_wait(job, bdev, BDEV_ACCESS_CLAIM, &copy.to, err) : -ENODEV;
	if (!rc) {
		rc = copy_all_wait(&copy, err);
		bdev_close_wait(copy.to);
	}
	bdev_close_wait(copy.from);
	return job_end(job, rc, err);
}

RPC_METHOD(
	bdev_copy, copy_wait, struct copy_args, RPC_RUNTIME | RPC_GUARDED,
	"Copies a whole bdev onto the start of another, as a job, and answers when the copy is durable.",
	RPC_REQUIRED(src_name, "The bdev to read, which nobody may have open for writing"),
	RPC_REQUIRED(dst_name,
		     "The bdev to overwrite, likewise; zeros take no space in a thin one"),
	JOB_RATE_PARAM);
