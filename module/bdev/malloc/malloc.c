/*
 * The malloc bdev: a disk in memory.
 *
 * Small transfers are gathered into a batch, so that the next one's cache misses overlap with this
 * one's copy. Zeroing and large transfers advance a step in each round of the reactor.
 */
#include <inttypes.h>
#include <penstock/bdev_rpc.h>
#include <penstock/env.h>
#include <penstock/guest_memory.h>
#include <penstock/take_over.h>
#include <string.h>

#define STEP_BYTES (256 * KiB)
#define PREFETCH_BYTES 1024

struct malloc_disk {
	struct bdev bdev;
	char *data;
	int fd; /* of that memory, for a successor; or -1 */
	struct take_over_part part;
};

struct malloc_channel {
	struct bdev_channel base;
	char *data;
	struct bdev_io_list batch;
	struct deferred copy_batch;
	struct bdev_io_list long_requests; /* scratch[0] has the bytes that are done */
	struct poller stepper;
};

static struct malloc_disk *disk_of(const struct bdev *bdev)
{
	return container_of(bdev, struct malloc_disk, bdev);
}

static void prefetch_request(const char *data, const struct bdev_io *io)
{
	const char *disk = data + io->offset, *buffer = io->iov->iov_base;
	const char *from = io->op == BDEV_READ ? disk : buffer;
	const char *to = io->op == BDEV_READ ? buffer : disk;

	for (size_t i = 0; i < MIN(io->iov->iov_len, PREFETCH_BYTES); i += CACHE_LINE) {
		prefetch_for_read(from + i);
		prefetch_for_write(to + i);
	}
}

static int copy(char *data, const struct bdev_io *io, uint64_t skip, uint64_t length)
{
	char *disk = data + io->offset + skip;

	if (io->op == BDEV_WRITE)
		return peer_buffers_gather(io->iov, io->iov_count, skip, disk, length);
	iov_scatter(io->iov, io->iov_count, skip, disk, length);
	return 0;
}

static void copy_batch(struct deferred *deferred)
{
	struct malloc_channel *channel = container_of(deferred, struct malloc_channel, copy_batch);
	struct bdev_io_list batch = channel->batch;

	channel->batch = (struct bdev_io_list){0};
	for (struct bdev_io *io; (io = bdev_io_list_take(&batch));) {
		if (batch.first)
			prefetch_request(channel->data, batch.first);
		bdev_complete(io, copy(channel->data, io, 0, io->length));
	}
}

static unsigned step(struct poller *poller)
{
	struct malloc_channel *channel = container_of(poller, struct malloc_channel, stepper);
	struct bdev_io *io = bdev_io_list_take(&channel->long_requests);
	uint64_t done = io->scratch[0], length = MIN(io->length - done, STEP_BYTES);
	int status = 0;

	if (io->op == BDEV_READ || io->op == BDEV_WRITE)
		status = copy(channel->data, io, done, length);
	else
		memset(channel->data + io->offset + done, 0, length);
	io->scratch[0] = done + length;
	if (!status && io->scratch[0] < io->length) {
		bdev_io_list_append(&channel->long_requests, io);
		return 1;
	}
	if (!channel->long_requests.first)
		poller_stop(poller);
	bdev_complete(io, status);
	return 1;
}

static void malloc_submit(struct bdev_channel *base, struct bdev_io *io)
{
	struct malloc_channel *channel = container_of(base, struct malloc_channel, base);

	if (likely((io->op == BDEV_READ || io->op == BDEV_WRITE) && io->length <= STEP_BYTES)) {
		bdev_io_list_append(&channel->batch, io);
		defer(&channel->copy_batch);
	} else if (io->op == BDEV_FLUSH) {
		bdev_complete(io, 0);
	} else {
		if (!channel->long_requests.first)
			poller_start(&channel->stepper);
		io->scratch[0] = 0;
		bdev_io_list_append(&channel->long_requests, io);
	}
}

static char *memory(struct bdev_channel *base)
{
	return container_of(base, struct malloc_channel, base)->data;
}

static void channel_start(struct bdev_channel *base)
{
	struct malloc_channel *channel = container_of(base, struct malloc_channel, base);

	channel->data = disk_of(base->bdev)->data;
	channel->copy_batch.run = copy_batch;
	channel->stepper.poll = step;
}

/* Nothing is lost unless everything is. */
static bool cache_id(const struct bdev *bdev, uuid_t id)
{
	uuid_copy(id, bdev->uuid);
	return true;
}

static void save_config(const struct bdev *bdev, json_t *calls)
{
	json_t *params = bdev_json_geometry(bdev);

	json_object_set_new(params, "numa_id", json_integer(bdev->numa_node));
	config_call(calls, "bdev_malloc_create", params);
}

/* Mapping and unmapping many gigabytes takes long enough for a helper thread. */
static int map_data(void *arg)
{
	struct malloc_disk *disk = arg;

	if (disk->fd >= 0)
		disk->data = env_map_again(disk->fd, disk->bdev.size);
	else
		disk->data = env_map_shared(disk->bdev.size, disk->bdev.numa_node, &disk->fd);
	return disk->data ? 0 : -ENOMEM;
}

static int unmap_data(void *arg)
{
	struct malloc_disk *disk = arg;

	env_unmap(disk->data, disk->bdev.size);
	close_fd(&disk->fd);
	return 0;
}

static void destroy_wait(struct bdev *bdev)
{
	struct malloc_disk *disk = disk_of(bdev);

	take_over_remove(&disk->part);
	if (disk->data || disk->fd >= 0)
		blocking_call_wait(unmap_data, disk);
	free(disk);
}

static const struct bdev_ops malloc_ops = {
	.channel_size = sizeof(struct malloc_channel),
	.submit = malloc_submit,
	.memory = memory,
	.channel_start = channel_start,
	.cache_id = cache_id,
	.save_config = save_config,
	.destroy_wait = destroy_wait,
	.hands_over = true,
};

static int save_memory(struct take_over_part *part, json_t *state, struct error *err)
{
	const struct malloc_disk *disk = container_of(part, struct malloc_disk, part);

	if (disk->fd < 0)
		return error_set(
			err, -EMFILE,
			"the daemon's limits on files let it have only private memory; move its data to another bdev, or restart");
	json_object_set_new(state, "fd", take_over_give_fd(disk->fd));
	return 0;
}

static const struct take_over_ops part_ops = {.kind = "RAM disk", .objects.save = save_memory};

static unsigned next_number;

static int save_numbering(struct take_over_part *part, json_t *state, struct error *err)
{
	(void)part, (void)err;
	json_object_set_new(state, "next", json_integer(next_number));
	return 0;
}

static int adopt_numbering(struct take_over_part *part, json_t *state, struct error *err)
{
	(void)part, (void)err;
	next_number = json_integer_value(json_object_get(state, "next"));
	return 0;
}

TAKE_OVER_PART(numbering, .kind = "numbering of RAM disks",
	       .objects = {.save = save_numbering, .adopt_wait = adopt_numbering})

static char *unused_name(void)
{
	for (;;) {
		char *name = string_printf("Malloc%u", next_number++);

		if (bdev_name_is_free(name))
			return name;
		free(name);
	}
}

static int allocate_wait(struct malloc_disk *disk, const char *name, struct error *err)
{
	if (name)
		disk->fd = take_over_fd(
			json_object_get(take_over_inherited(part_ops.kind, name), "fd"));
	if (blocking_call_wait(map_data, disk) < 0)
		return error_set(err, -ENOMEM,
				 "there is no memory for a disk of %" PRIu64
				 " MiB; make it smaller, or use a file",
				 div_round_up(disk->bdev.size, MiB));
	return 0;
}

struct create_args {
	const char *name;
	uint64_t num_blocks;
	uint32_t block_size, physical_block_size;
	uuid_t uuid;
	int32_t numa_id;
	bool md_interleave;
};

static int create_wait(const void *data, json_t **result, struct error *err)
{
	const struct create_args *args = data;
	struct malloc_disk *disk = zalloc(sizeof(*disk));
	struct bdev *bdev = &disk->bdev;

	disk->fd = -1;
	bdev->ops = &malloc_ops;
	bdev->product_name = "Malloc disk";
	bdev->native_ops = BIT(BDEV_OP_COUNT) - 1;
	bdev->native_fua = true;
	bdev->exclusive = true;
	bdev->retention = BDEV_KEEPS_UNTIL_EXIT;
	bdev->numa_node = args->numa_id;
	uuid_copy(bdev->uuid, args->uuid);

	int rc = bdev_set_geometry(bdev, args->num_blocks, args->block_size,
				   args->physical_block_size, err);

	if (rc == 0)
		rc = allocate_wait(disk, args->name, err);
	if (rc == 0) {
		bdev->name = args->name ? string_copy(args->name) : unused_name();

		json_t *name = json_string(bdev->name);

		take_over_add(&disk->part, &part_ops, bdev->name);
		if ((rc = bdev_register_wait(bdev, err)) == 0) {
			*result = name;
			return 0;
		}
		json_decref(name);
	}
	free(bdev->name);
	destroy_wait(bdev);
	return rc;
}

RPC_METHOD(bdev_malloc_create, create_wait, struct create_args,
	   RPC_RUNTIME | RPC_MAKES(bdev_kind, "name"),
	   "Creates a bdev in memory, and returns its name.",
	   RPC_OPTIONAL(name, "The new bdev's name; Malloc0, Malloc1 and so on by default"),
	   RPC_REQUIRED(num_blocks, "Its size in blocks"),
	   RPC_REQUIRED(block_size, "In bytes: a power of two, 512 or more"),
	   RPC_OPTIONAL(physical_block_size, "In bytes; the block size by default"),
	   RPC_OPTIONAL(uuid, "Random by default"),
	   RPC_OPTIONAL(numa_id, "The NUMA node to prefer for its memory; -1 for any",
			RPC_DEFAULT(ENV_ANY_NODE), RPC_RANGE(ENV_ANY_NODE, 1023)),
	   RPC_OPTIONAL(md_interleave, "Has no effect, since there is no metadata"),
	   BDEV_NO_METADATA_PARAMS, RPC_IGNORED(optimal_io_boundary));

BDEV_DELETE_METHOD(bdev_malloc_delete, malloc_ops, "Deletes a malloc bdev, and its data.");
