/* The engine as fio sees it. Its name and options are those of SPDK's, so job files carry over. */
#include "bridge.h"

#include <fio.h>
#include <optgroup.h>

/* LD_PRELOAD also brings us into the programs that fio starts, which lack these. */
#pragma weak register_ioengine
#pragma weak log_err
#pragma weak read_only

struct engine_options {
	void *reserved; /* fio takes an offset of 0 for none */
	char *config_path, *cores, *ignored;
};

struct job {
	struct port *port;
	struct io_u *events[];
};

static struct port *port_of(const struct thread_data *td)
{
	return ((struct job *)td->io_ops_data)->port;
}

/* In fio's main thread, or in the job's own with create_serialize=0. */
static int start(struct thread_data *td)
{
	const struct engine_options *options = td->eo;

	if (!td->o.use_thread) {
		log_err("%s: spdk_bdev needs thread=1, since all jobs share one block layer\n",
			td->o.name);
		return -EINVAL;
	}
	if (!options->config_path) {
		log_err("%s: spdk_bdev needs spdk_json_conf=FILE, the configuration with the bdevs\n",
			td->o.name);
		return -EINVAL;
	}
	return runtime_start(options->config_path, options->cores);
}

static int find_size(struct thread_data *td, struct fio_file *file)
{
	int rc = start(td) ?: runtime_bdev_size(file->file_name, &file->real_file_size);

	if (rc) {
		td_verror(td, -rc, "spdk_bdev");
		return 1;
	}
	file->filetype = FIO_TYPE_BLOCK;
	fio_file_set_size_known(file);
	return 0;
}

static int set_up(struct thread_data *td)
{
	struct fio_file *file;
	unsigned i;

	for_each_file(td, file, i)
		if (find_size(td, file))
			return 1;
	return 0;
}

static int init(struct thread_data *td)
{
	struct job *job = calloc(1, sizeof(*job) + td->o.iodepth * sizeof(struct io_u *));
	int rc = job ? start(td) : -ENOMEM;

	if (!rc && !(job->port = port_create(td->o.iodepth)))
		rc = -ENOMEM;
	if (rc) {
		free(job);
		return -rc;
	}
	td->io_ops_data = job;
	return 0;
}

static void clean_up(struct thread_data *td)
{
	if (td->io_ops_data)
		port_destroy(port_of(td));
	free(td->io_ops_data);
}

/* fio opens and closes a file again for each pass. A bdev is opened once: engine_pos is its number
 * plus 1. */
static int open_file(struct thread_data *td, struct fio_file *file)
{
	if (file->engine_pos || !td->io_ops_data)
		return 0;

	bool writes = (td_write(td) || td_trim(td) || td->o.read_iolog_file) && !read_only;
	int number = port_open(port_of(td), file->file_name, writes);

	if (number < 0) {
		td_verror(td, -number, "spdk_bdev");
		return 1;
	}
	file->engine_pos = number + 1;
	return 0;
}

/* A bdev has no page cache, and its name is not a path that could be unlinked. */
static int leave_file_alone(struct thread_data *td, struct fio_file *file)
{
	(void)td;
	(void)file;
	return 0;
}

static int allocate_buffers(struct thread_data *td, size_t size)
{
	td->orig_buffer = port_allocate_buffers(port_of(td), size);
	return !td->orig_buffer;
}

static void free_buffers(struct thread_data *td)
{
	if (td->io_ops_data)
		port_free_buffers(port_of(td));
}

static enum fio_q_status queue(struct thread_data *td, struct io_u *io_u)
{
	struct port_request request = {.slot = io_u->index,
				       .bdev = io_u->file->engine_pos - 1,
				       .op = PORT_FLUSH,
				       .tag = io_u};

	if (ddir_rw(io_u->ddir)) {
		request.op = io_u->ddir == DDIR_READ	? PORT_READ
			     : io_u->ddir == DDIR_WRITE ? PORT_WRITE
							: PORT_UNMAP;
		request.durable = io_u->ddir == DDIR_WRITE && td->o.sync_io;
		request.buffer = io_u->ddir == DDIR_TRIM ? NULL : io_u->xfer_buf;
		request.offset = io_u->offset;
		request.length = io_u->xfer_buflen;
	}
	port_queue(port_of(td), &request);
	return FIO_Q_QUEUED;
}

static int commit(struct thread_data *td)
{
	port_commit(port_of(td));
	return 0;
}

static int get_events(struct thread_data *td, unsigned min, unsigned max,
		      const struct timespec *timeout)
{
	struct job *job = td->io_ops_data;
	uint64_t timeout_us =
		timeout ? timeout->tv_sec * UINT64_C(1000000) + timeout->tv_nsec / 1000
			: UINT64_MAX;
	unsigned ready = port_await(job->port, min, timeout_us), count = 0;

	for (int status; count < ready && count < max; count++) {
		job->events[count] = port_take(job->port, &status);
		job->events[count]->error = -status;
	}
	return count;
}

static struct io_u *event(struct thread_data *td, int index)
{
	return ((struct job *)td->io_ops_data)->events[index];
}

#define OPTION(option, field, text)                                           \
	{                                                                     \
		.name = option, .lname = option, .type = FIO_OPT_STR_STORE,   \
		.off1 = offsetof(struct engine_options, field), .help = text, \
		.category = FIO_OPT_C_ENGINE, .group = FIO_OPT_G_INVALID      \
	}
#define IGNORED(option) OPTION(option, ignored, "Accepted, and has no effect")

static struct fio_option options[] = {
	OPTION("spdk_json_conf", config_path, "The JSON configuration that makes the bdevs"),
	OPTION("spdk_conf", config_path, "The same as spdk_json_conf"),
	OPTION("spdk_core_mask", cores,
	       "Run reactors on these cores: 0x5 or [0,2-3] (default: the last)"),
	IGNORED("spdk_mem"),
	IGNORED("spdk_single_seg"),
	IGNORED("log_flags"),
	IGNORED("env_context"),
	{0},
};

struct ioengine_ops ioengine = {
	.name = "spdk_bdev",
	.version = FIO_IOOPS_VERSION,
	.flags = FIO_RAWIO | FIO_DISKLESSIO | FIO_NOEXTEND | FIO_NODISKUTIL | FIO_MEMALIGN |
		 FIO_NO_OFFLOAD,
	.setup = set_up,
	.init = init,
	.cleanup = clean_up,
	.get_file_size = find_size,
	.open_file = open_file,
	.close_file = leave_file_alone,
	.invalidate = leave_file_alone,
	.unlink_file = leave_file_alone,
	.iomem_alloc = allocate_buffers,
	.iomem_free = free_buffers,
	.queue = queue,
	.commit = commit,
	.getevents = get_events,
	.event = event,
	.options = options,
	.option_struct_size = sizeof(struct engine_options),
};

static __attribute__((constructor)) void announce(void)
{
	if (register_ioengine)
		register_ioengine(&ioengine);
}
