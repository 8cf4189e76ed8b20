/* Copying one bdev onto another, which is how a disk gets into the daemon or out of it. */
#include <inttypes.h>
#include <penstock/bdev.h>
#include <penstock/rpc.h>
#include <string.h>

#define CHUNK_BYTES (4 * MiB)
/* Zeros are looked for in runs of this, which is whole blocks of any bdev. */
#define GRAIN_BYTES BDEV_MAX_BLOCK_SIZE

struct copy {
	struct bdev_desc *from, *to;
	uint64_t size;
	char *buffer;
};

static int transfer_wait(struct bdev_desc *desc, enum bdev_op op, void *buffer, uint64_t offset,
			 uint64_t length, struct error *err)
{
	unsigned flags = op == BDEV_WRITE_ZEROES ? BDEV_IO_MAY_UNMAP : 0;
	int rc = bdev_io_wait(desc, op, flags, buffer, offset, length);

	if (rc)
		error_set(err, rc, "cannot %s bdev %s at byte %" PRIu64 ": %s",
			  op == BDEV_READ    ? "read"
			  : op == BDEV_FLUSH ? "flush"
					     : "write",
			  bdev_of(desc)->name, offset, strerror(-rc));
	return rc;
}

static bool grain_is_zero(const struct copy *copy, uint64_t at, uint64_t length)
{
	const char *grain = copy->buffer + at;

	return !grain[0] && !memcmp(grain, grain + 1, MIN(GRAIN_BYTES, length - at) - 1);
}

static int copy_chunk_wait(const struct copy *copy, uint64_t offset, uint64_t length,
			   struct error *err)
{
	/* Some devices leave a read's buffer alone. */
	memset(copy->buffer, 0, length);

	int rc = transfer_wait(copy->from, BDEV_READ, copy->buffer, offset, length, err);

	for (uint64_t start = 0, end = 0; !rc && start < length; start = end) {
		bool zero = grain_is_zero(copy, start, length);

		do
			end = MIN(end + GRAIN_BYTES, length);
		while (end < length && grain_is_zero(copy, end, length) == zero);
		rc = transfer_wait(copy->to, zero ? BDEV_WRITE_ZEROES : BDEV_WRITE,
				   copy->buffer + start, offset + start, end - start, err);
	}
	return rc;
}

/* A removal and a stop both wait for us. */
static int check_still_wanted_wait(const struct copy *copy, struct error *err)
{
	struct condition never = {0};

	if (rpc_condition_wait(&never, 0) == -ECANCELED)
		return error_set(err, -ECANCELED, "the daemon is stopping");
	if (bdev_of(copy->from)->ref.going || bdev_of(copy->to)->ref.going)
		return error_set(err, -ENODEV, "one of the bdevs is being removed");
	return 0;
}

static int check_fit(const struct bdev *from, const struct bdev *to, struct error *err)
{
	if (to->read_only)
		return error_set(err, -EROFS, "bdev %s is read-only", to->name);
	if (to->size < from->size || from->size % to->block_size)
		return error_set(err, -EINVAL,
				 "bdev %s must have room for %" PRIu64
				 " bytes, in whole blocks; it has %" PRIu64 ", in blocks of %u",
				 to->name, from->size, to->size, to->block_size);
	return 0;
}

static int copy_all_wait(struct copy *copy, struct error *err)
{
	int rc = 0;

	copy->size = bdev_of(copy->from)->size;
	if (check_fit(bdev_of(copy->from), bdev_of(copy->to), err) ||
	    bdev_activate_wait(copy->to, err))
		return err->code;
	copy->buffer = lazy_map(CHUNK_BYTES);
	if (!copy->buffer)
		return error_set(err, -ENOMEM, "out of memory");
	for (uint64_t offset = 0; !rc && offset < copy->size; offset += CHUNK_BYTES)
		rc = check_still_wanted_wait(copy, err)
			     ?: copy_chunk_wait(copy, offset, MIN(CHUNK_BYTES, copy->size - offset),
						err);
	lazy_unmap(copy->buffer, CHUNK_BYTES);
	rc = rc ?: transfer_wait(copy->to, BDEV_FLUSH, NULL, 0, 0, err);
	return rc ? error_prefix(err, "the copy is incomplete") : 0;
}

static int open_wait(const char *name, enum bdev_access access, struct bdev_desc **desc,
		     struct error *err)
{
	struct bdev_open_options options = {.access = access, .user = "a copy"};
	struct bdev *bdev = bdev_get(name, err);

	return bdev ? bdev_open_wait(bdev, &options, desc, err) : err->code;
}

struct copy_args {
	const char *src_name, *dst_name;
};

static int copy_wait(const void *data, json_t **result, struct error *err)
{
	const struct copy_args *args = data;
	struct copy copy = {0};
	int rc = open_wait(args->src_name, BDEV_ACCESS_CLAIM_READ, &copy.from, err);

	(void)result;
	if (rc)
		return rc;
	rc = open_wait(args->dst_name, BDEV_ACCESS_CLAIM, &copy.to, err);
	if (!rc) {
		rc = copy_all_wait(&copy, err);
		bdev_close_wait(copy.to);
	}
	bdev_close_wait(copy.from);
	return rc;
}

RPC_METHOD(bdev_copy, copy_wait, struct copy_args, RPC_RUNTIME,
	   "Copies a whole bdev onto the start of another, and answers when the copy is durable.",
	   RPC_REQUIRED(src_name, "The bdev to read, which nobody may have open for writing"),
	   RPC_REQUIRED(dst_name,
			"The bdev to overwrite, likewise; zeros take no space in a thin one"));
