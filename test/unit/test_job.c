/* The copier, between two model disks that know their holes; and a job's states. */
#include "lib/job/internal.h"
#include "support/test.h"

#include <penstock/bdev_module.h>
#include <string.h>

#define PAGE (4 * KiB)
#define MAX_PAGES 3072

struct sparse {
	struct bdev bdev;
	struct bdev_desc *desc;
	char *data;
	bool mapped[MAX_PAGES];
	unsigned questions;

	/* Any reactor's. */
	uint64_t requests[BDEV_OP_COUNT], bytes_read;
	bool stalled;
	struct {
		struct bdev_io_list list;
		unsigned count;
	} held[REACTOR_MAX];
};

static struct error err;

static struct sparse *sparse_of(const struct bdev *bdev)
{
	return container_of(bdev, struct sparse, bdev);
}

static void carry_out(struct sparse *disk, struct bdev_io *io)
{
	__atomic_fetch_add(&disk->requests[io->op], 1, __ATOMIC_RELAXED);
	if (io->op == BDEV_READ) {
		__atomic_fetch_add(&disk->bytes_read, io->length, __ATOMIC_RELAXED);
		iov_scatter(io->iov, io->iov_count, 0, disk->data + io->offset, io->length);
	} else if (io->op == BDEV_WRITE) {
		iov_gather(io->iov, io->iov_count, 0, disk->data + io->offset, io->length);
	} else {
		memset(disk->data + io->offset, 0, io->length);
	}
	for (uint64_t at = 0; at < io->length && io->op != BDEV_READ; at += PAGE)
		store_once(disk->mapped[(io->offset + at) / PAGE], io->op == BDEV_WRITE);
	bdev_complete(io, 0);
}

static void submit(struct bdev_channel *channel, struct bdev_io *io)
{
	struct sparse *disk = sparse_of(channel->bdev);
	typeof(*disk->held) *held = &disk->held[reactor_index()];

	if (load_once(disk->stalled)) {
		bdev_io_list_append(&held->list, io);
		store_once(held->count, held->count + 1);
	} else {
		carry_out(disk, io);
	}
}

static void release_held(void *arg)
{
	struct sparse *disk = arg;

	for (struct bdev_io *io; (io = bdev_io_list_take(&disk->held[reactor_index()].list));)
		carry_out(disk, io);
}

static unsigned held_count(const struct sparse *disk)
{
	unsigned count = 0;

	for (unsigned i = 0; i < reactor_count(); i++)
		count += load_once(disk->held[i].count);
	return count;
}

static int extent_wait(struct bdev *bdev, uint64_t offset, uint64_t *length)
{
	struct sparse *disk = sparse_of(bdev);
	bool mapped = load_once(disk->mapped[offset / PAGE]);
	uint64_t run = PAGE;

	while (run < *length && load_once(disk->mapped[(offset + run) / PAGE]) == mapped)
		run += PAGE;
	*length = run;
	disk->questions++;
	return mapped;
}

static void destroy_wait(struct bdev *bdev)
{
	free(sparse_of(bdev)->data);
	free(sparse_of(bdev));
}

static const struct bdev_ops ops = {
	.submit = submit, .extent_wait = extent_wait, .destroy_wait = destroy_wait};

static struct sparse *create_wait(const char *name, unsigned pages)
{
	struct sparse *disk = zalloc(sizeof(*disk));

	disk->data = zalloc(pages * PAGE);
	disk->bdev = (struct bdev){.ops = &ops,
				   .name = string_copy(name),
				   .size = pages * PAGE,
				   .block_size = PAGE,
				   .native_ops = BIT(BDEV_OP_COUNT) - 1};
	CHECK_EQ(bdev_register_wait(&disk->bdev, &err), 0);
	CHECK_EQ(bdev_open_wait(&disk->bdev,
				&(struct bdev_open_options){.access = BDEV_ACCESS_WRITE},
				&disk->desc, &err),
		 0);
	return disk;
}

static void remove_wait(struct sparse *disk)
{
	bdev_close_wait(disk->desc);
	bdev_unregister_wait(&disk->bdev);
}

static void put_data(struct sparse *disk, unsigned page)
{
	disk->mapped[page] = true;
	disk->data[page * PAGE + random_below(PAGE)] = (char)random_between(1, 127);
}

/* Runs of holes, of written zeros and of data, from a page long to several chunks. */
static void scatter_data(struct sparse *disk)
{
	unsigned pages = disk->bdev.size / PAGE, scale = random_between(1, 10);

	for (unsigned page = 0; page < pages;) {
		unsigned kind = random_below(3),
			 length = 1 + random_below(1 << random_below(scale + 1));

		for (; length-- && page < pages; page++) {
			disk->mapped[page] = kind;
			if (kind == 2)
				put_data(disk, page);
		}
	}
}

struct copy {
	struct copier_options options;
	bool ended;
	int rc;
};

static struct copy begin_copy(const struct sparse *from, const struct sparse *to)
{
	return (struct copy){.options = {.from = from->desc,
					 .to = to->desc,
					 .job = job_begin(&(struct job_options){.kind = "copy"}),
					 .grain = COPIER_GRAIN}};
}

static void run_copy_wait(void *arg)
{
	struct copy *copy = arg;
	struct job *job = copy->options.job;

	copy->rc = copy_bdev_wait(&copy->options, COPY_HOLES_AS_ZEROS, &err);
	CHECK(copy->rc || job->bytes_done == job->bytes_total);
	job_end(job, copy->rc, &err);
	copy->ended = true;
}

static void copy_all_wait(struct sparse *from, struct sparse *to)
{
	struct copy copy = begin_copy(from, to);

	run_copy_wait(&copy);
	CHECK_EQ(copy.rc, 0);
	CHECK_EQ(to->requests[BDEV_FLUSH], 1);
	CHECK(!memcmp(to->data, from->data, from->bdev.size));
}

static bool grain_has_data(const struct sparse *disk, uint64_t offset)
{
	static const char zeros[COPIER_GRAIN];

	offset = round_down(offset, COPIER_GRAIN);
	return memcmp(disk->data + offset, zeros, MIN(COPIER_GRAIN, disk->bdev.size - offset));
}

TEST(any_layout_is_copied_exactly_and_stays_thin)
{
	for (unsigned round = 0; round < 40; round++) {
		unsigned pages = random_between(1, MAX_PAGES);
		struct sparse *from = create_wait("from", pages), *to = create_wait("to", pages);

		scatter_data(from);
		scatter_data(to);
		copy_all_wait(from, to);
		for (unsigned page = 0; page < pages; page++)
			CHECK_EQ(to->mapped[page], grain_has_data(from, page * PAGE));
		remove_wait(from);
		remove_wait(to);
	}
}

TEST(only_the_grains_of_lone_data_are_read)
{
	struct sparse *from = create_wait("from", MAX_PAGES), *to = create_wait("to", MAX_PAGES);

	put_data(from, 17);
	put_data(from, MAX_PAGES - 1);
	copy_all_wait(from, to);
	CHECK_EQ(from->bytes_read, 2 * COPIER_GRAIN);
	CHECK_EQ(to->requests[BDEV_WRITE_ZEROES], 0);
}

TEST(alternating_data_and_holes_take_the_requests_of_a_full_disk)
{
	struct sparse *from = create_wait("from", MAX_PAGES), *to = create_wait("to", MAX_PAGES);
	unsigned chunks = MAX_PAGES * PAGE / CHUNK_BYTES;

	for (unsigned page = 1; page < MAX_PAGES; page += 2)
		put_data(from, page);
	copy_all_wait(from, to);
	CHECK_EQ(from->requests[BDEV_READ], chunks);
	CHECK_EQ(to->requests[BDEV_WRITE], chunks);
	CHECK_EQ(to->requests[BDEV_WRITE_ZEROES], 0);
	CHECK(from->questions <= 2 * chunks);
}

TEST(chunks_are_under_way_on_every_reactor_and_a_cancel_waits_for_them)
{
	struct sparse *from = create_wait("from", MAX_PAGES), *to = create_wait("to", MAX_PAGES);
	struct copy copy = begin_copy(from, to);

	for (unsigned page = 0; page < MAX_PAGES; page++)
		put_data(from, page);
	store_once(from->stalled, true);
	test_spawn(run_copy_wait, &copy);
	WAIT_UNTIL(held_count(from) == 8);
	for (unsigned i = 0; i < reactor_count(); i++)
		CHECK_EQ(load_once(from->held[i].count), 8 / reactor_count());

	job_abort(copy.options.job, -ECANCELED, "first");
	job_abort(copy.options.job, -EIO, "second");
	fiber_sleep_wait(2000);
	CHECK(!copy.ended);
	store_once(from->stalled, false);
	reactors_call_wait(release_held, from);
	WAIT_UNTIL(copy.ended);
	CHECK_EQ(copy.options.job->state, JOB_CANCELLED);
	CHECK_TEXT(err.message, "first");
	CHECK_EQ(from->requests[BDEV_READ], 8);
	CHECK_EQ(to->requests[BDEV_WRITE], 0);
}

TEST(a_stop_cancels_ready_jobs_and_later_ones_but_not_those_that_ended)
{
	struct job_options options = {.kind = "copy"};
	struct job *ended = job_begin(&options), *ready = job_begin(&options);

	job_end(ended, 0, NULL);
	job_set_ready(ready);
	CHECK_EQ(ready->state, JOB_READY);
	jobs_stop();
	CHECK_EQ(job_check(ended, NULL), 0);
	CHECK_EQ(job_check(ready, NULL), -ECANCELED);
	CHECK_EQ(job_pace_wait(job_begin(&options), 1, &err), -ECANCELED);
	CHECK_TEXT(err.message, "the daemon is stopping");
}
