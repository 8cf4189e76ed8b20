/* Copying through a queue pair's pages, which is how all data reaches a model controller. */
#include "models/nvme_bdevs.h"

#define SECTOR 512
#define MOST_PARTS 6

/* What every write writes, so that requests may overlap. */
static char contents[MODEL_DISK_SIZE];
static struct iovec parts[REQUESTS][MOST_PARTS];

/* Its parts have any length, 0 too. A read's lie in memory of its own. */
static void begin(struct bdev_desc *desc, unsigned index, enum bdev_op op, uint64_t offset,
		  uint64_t length)
{
	char *next = op == BDEV_WRITE ? contents + offset : zalloc(length);
	unsigned count = random_between(1, MOST_PARTS);

	for (uint64_t i = 0, left = length; i < count; i++) {
		size_t size = i + 1 == count ? left : random_one_in(4) ? 0 : random_below(left + 1);

		parts[index][i] = (struct iovec){next, size};
		next += size;
		left -= size;
	}
	requests[index] = (struct request){
		.io = {.op = op,
		       .offset = offset,
		       .length = length,
		       .iov = parts[index],
		       .iov_count = count,
		       .done = request_done},
		.message.deliver = submit,
		.desc = desc,
		.reactor = reactor_at(index % reactor_count()),
		.status = PENDING,
	};
	reactor_post(requests[index].reactor, &requests[index].message);
}

static void end_wait(unsigned count)
{
	for (unsigned i = 0; i < count; i++) {
		const struct bdev_io *io = &requests[i].io;

		WAIT_UNTIL(load_acquire(requests[i].status) != PENDING);
		CHECK_EQ(requests[i].status, 0);
		CHECK_BYTES(parts[i][0].iov_base, contents + io->offset, io->length);
		if (io->op == BDEV_READ)
			free(parts[i][0].iov_base);
	}
}

static struct bdev_desc *set_up_wait(struct nvme_model *model)
{
	model->queue_count = 1;
	model->identify.mdts = 0;
	random_fill(contents, sizeof(contents));
	return attach_and_open(model);
}

/* Fills the disk, with all of it in the drive at once, and so with every page in use. */
static void use_every_page_wait(struct nvme_model *model, struct bdev_desc *desc)
{
	model_set(model, holds_io, true);
	for (unsigned i = 0; i < 4; i++)
		begin(desc, i, BDEV_WRITE, i * MiB, MiB);
	WAIT_UNTIL(model_get(model, held) == 4);
	begin(desc, 4, BDEV_WRITE, 0, SECTOR);
	model_set(model, holds_io, false);
	end_wait(5);
	CHECK_BYTES(model->disks[1], contents, sizeof(contents));
}

TEST(copies_fill_the_queue_and_are_not_cut)
{
	struct nvme_model *model = model_create("a");
	struct bdev_desc *desc = set_up_wait(model);

	use_every_page_wait(model, desc);
	CHECK_EQ(model_get(model, opcodes[NVME_IO_WRITE]), 5);
	model_set(model, holds_io, true);
	for (unsigned i = 0; i < 300; i++)
		begin(desc, i, BDEV_READ, (uint64_t)i * BLOCK, 16 * KiB);
	WAIT_UNTIL(model_get(model, held) == 255);
	model_set(model, holds_io, false);
	end_wait(300);
	finish(desc);
}

TEST(no_byte_and_no_page_is_lost_through_shortages_retries_and_resets)
{
	struct nvme_model *model = model_create("a");
	struct bdev_desc *desc = set_up_wait(model);

	use_every_page_wait(model, desc);
	for (unsigned round = 0; round < 4; round++) {
		model_set(model, failure_status, NVME_ABORT_REQUESTED);
		model_set(model, failures, 3);
		model_set(model, holds_until_reset, round % 2);
		for (unsigned i = 0; i < 100; i++) {
			uint64_t sectors = random_between(1, random_one_in(8) ? 4096 : 40);

			begin(desc, i, random_one_in(2) ? BDEV_READ : BDEV_WRITE,
			      random_below(MODEL_DISK_SIZE / SECTOR - sectors + 1) * SECTOR,
			      sectors * SECTOR);
		}
		if (round % 2) {
			WAIT_UNTIL(model_get(model, held));
			CHECK_EQ(call_on("bdev_nvme_reset_controller", "a"), 0);
		}
		end_wait(100);
		CHECK_BYTES(model->disks[1], contents, sizeof(contents));
	}
	use_every_page_wait(model, desc);
	finish(desc);
}
