/* NVMe bdevs on model controllers: what reaches the drive, and what happens when it misbehaves. */
#include "models/nvme_bdevs.h"

static void count_pollers(void *sum)
{
	*(unsigned *)sum += reactor_stats().pollers + reactor_stats().timers;
}

static bool reactors_may_sleep(void)
{
	unsigned sum = 0;

	reactors_call_wait(count_pollers, &sum);
	return !sum;
}

TEST(reactors_share_one_short_queue_and_then_sleep)
{
	struct nvme_model *model = model_create("a");

	model->queue_count = 1;
	model_set_cap(model, NVME_CAP_MQES, 5);
	model->holds_io = true;

	struct bdev_desc *desc = attach_and_open(model);

	begin_writes(desc, REQUESTS);
	WAIT_UNTIL(model_get(model, held) == 5);
	CHECK(!reactors_may_sleep());
	model_set(model, holds_io, false);
	end_writes(model, REQUESTS, 0);
	CHECK_EQ(model_get(model, opcodes[NVME_IO_WRITE]), REQUESTS);
	WAIT_UNTIL(reactors_may_sleep());
	finish(desc);
	CHECK_EQ(model->shutdowns, 1);
}

static void count_active_pollers(void *sum)
{
	*(unsigned *)sum += reactor_stats().pollers;
}

static bool nothing_is_polled_wait(void)
{
	unsigned sum = 0;

	reactors_call_wait(count_active_pollers, &sum);
	return !sum;
}

static void check_slow_writes_wait(struct nvme_model *model, struct bdev_desc *desc)
{
	model_set(model, holds_io, true);
	begin_writes(desc, 8);
	WAIT_UNTIL(model_get(model, held) >= 8);
	WAIT_UNTIL(nothing_is_polled_wait());
	model_set(model, holds_io, false);
	end_writes(model, 8, 0);
}

TEST(reactors_sleep_on_interrupts_and_do_not_depend_on_them)
{
	struct nvme_model *model = model_create("a");
	struct bdev_desc *desc = attach_and_open(model);

	check_slow_writes_wait(model, desc);
	WAIT_UNTIL(model_get(model, interrupts));
	model_set(model, drops_interrupts, true);
	check_slow_writes_wait(model, desc);
	model_set(model, refuses_interrupts, true);
	CHECK_EQ(call_on("bdev_nvme_reset_controller", "a"), 0);
	check_slow_writes_wait(model, desc);
	model_set(model, vector_count, 0);
	CHECK_EQ(call_on("bdev_nvme_reset_controller", "a"), 0);
	check_slow_writes_wait(model, desc);
	finish(desc);
}

static int flush_after_a_fatal_status_wait(struct nvme_model *model, struct bdev_desc *desc)
{
	model_set(model, fatal, true);
	CHECK_EQ(call_on("bdev_nvme_reset_controller", "a"), 0);
	return bdev_io_wait(desc, BDEV_FLUSH, 0, NULL, 0, 0);
}

TEST(a_flush_fails_only_where_a_reset_may_have_lost_writes)
{
	struct nvme_model *model = model_create("a");
	struct bdev_desc *desc = attach_and_open(model);

	check_writes(model, desc, 0);
	CHECK_EQ(call_on("bdev_nvme_reset_controller", "a"), 0);
	CHECK_EQ(model_get(model, shutdowns), 1);
	CHECK_EQ(flush_after_a_fatal_status_wait(model, desc), 0);

	check_writes(model, desc, 0);
	CHECK_EQ(bdev_io_wait(desc, BDEV_FLUSH, 0, NULL, 0, 0), 0);
	CHECK_EQ(bdev_io_wait(desc, BDEV_WRITE, BDEV_IO_FUA, data, 0, BLOCK), 0);
	CHECK_EQ(flush_after_a_fatal_status_wait(model, desc), 0);

	check_writes(model, desc, 0);
	CHECK_EQ(flush_after_a_fatal_status_wait(model, desc), -ENOTRECOVERABLE);
	CHECK_EQ(flush_after_a_fatal_status_wait(model, desc), 0);
	finish(desc);
}

TEST(transfers_are_split_at_mdts_and_at_the_boundary)
{
	struct nvme_model *model = model_create("a");

	model->identify.mdts = 1;
	model->namespaces[1].noiob = 24;

	struct bdev_desc *desc = attach_and_open(model);

	random_fill(data, 120 * KiB);
	CHECK_EQ(bdev_io_wait(desc, BDEV_WRITE, 0, data, 512, 120 * KiB), 0);
	CHECK_BYTES(model->disks[1] + 512, data, 120 * KiB);
	CHECK_EQ(model_get(model, opcodes[NVME_IO_WRITE]), 21);
	finish(desc);
}

TEST(flush_fua_and_zeroes_reach_a_drive_that_has_them)
{
	struct nvme_model *model = model_create("a");
	struct bdev_desc *desc = attach_and_open(model);
	static const char zeros[3 * BLOCK];

	check_writes(model, desc, 0);
	CHECK_EQ(model_get(model, fua_writes), 0);
	CHECK_EQ(bdev_io_wait(desc, BDEV_WRITE, BDEV_IO_FUA, data, 0, BLOCK), 0);
	CHECK_EQ(model_get(model, fua_writes), 1);
	CHECK_EQ(bdev_io_wait(desc, BDEV_FLUSH, 0, NULL, 0, 0), 0);
	CHECK_EQ(model_get(model, opcodes[NVME_IO_FLUSH]), 1);

	CHECK_EQ(bdev_io_wait(desc, BDEV_WRITE_ZEROES, 0, NULL, BLOCK, BLOCK), 0);
	CHECK_EQ(model_get(model, deallocating_zeroes), 0);
	CHECK_EQ(bdev_io_wait(desc, BDEV_WRITE_ZEROES, BDEV_IO_MAY_UNMAP, NULL, 8 * KiB, BLOCK), 0);
	CHECK_EQ(model_get(model, deallocating_zeroes), 1);
	CHECK_EQ(bdev_io_wait(desc, BDEV_UNMAP, 0, NULL, 12 * KiB, BLOCK), 0);
	memcpy(data[1], zeros, sizeof(zeros));
	CHECK_BYTES(model->disks[1], data, 32 * KiB);
	finish(desc);
}

TEST(a_plain_drive_gets_only_reads_and_writes)
{
	struct nvme_model *model = model_create("a");

	model->identify.vwc = model->identify.oncs = 0;

	struct bdev_desc *desc = attach_and_open(model);

	check_writes(model, desc, 0);
	CHECK_EQ(bdev_io_wait(desc, BDEV_FLUSH, 0, NULL, 0, 0), 0);
	CHECK_EQ(bdev_io_wait(desc, BDEV_UNMAP, 0, NULL, 0, BLOCK), 0);
	CHECK_EQ(bdev_io_wait(desc, BDEV_WRITE_ZEROES, 0, NULL, BLOCK, BLOCK), 0);
	memset(data[1], 0, BLOCK);
	CHECK_BYTES(model->disks[1], data, 32 * KiB);
	CHECK_EQ(model_get(model, opcodes[NVME_IO_FLUSH]), 0);
	finish(desc);
}

TEST(errors_are_retried_unless_the_drive_says_not_to)
{
	static const struct {
		unsigned failures, nvme_status, attempts;
		int status;
	} cases[] = {
		{3, NVME_INTERNAL_ERROR, 4, 0},
		{4, NVME_INTERNAL_ERROR, 4, -EIO},
		{1, NVME_WRITE_FAULT | NVME_STATUS_DNR, 1, -EIO},
		{1, NVME_CAPACITY_EXCEEDED | NVME_STATUS_DNR, 1, -ENOSPC},
		{1, NVME_WRITE_PROTECTED | NVME_STATUS_DNR, 1, -EROFS},
	};
	struct nvme_model *model = model_create("a");
	struct bdev_desc *desc = attach_and_open(model);

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		model_set(model, opcodes[NVME_IO_WRITE], 0);
		model_set(model, failure_status, cases[i].nvme_status);
		model_set(model, failures, cases[i].failures);
		CHECK_EQ(bdev_io_wait(desc, BDEV_WRITE, 0, data, 0, BLOCK), cases[i].status);
		CHECK_EQ(model_get(model, opcodes[NVME_IO_WRITE]), cases[i].attempts);
	}
	finish(desc);
}

TEST(an_aborted_command_is_sent_again)
{
	struct nvme_model *model = model_create("a");

	model->holds_io = model->honours_abort = true;
	shorten_timeout("none");

	struct bdev_desc *desc = attach_and_open(model);

	check_writes(model, desc, 0);
	CHECK(model_get(model, aborts));
	finish(desc);
}

TEST(a_reset_follows_an_abort_that_does_nothing)
{
	struct nvme_model *model = model_create("a");

	shorten_timeout("abort");

	struct bdev_desc *desc = attach_and_open(model);

	model_set(model, holds_until_reset, true);
	begin_writes(desc, REQUESTS);
	end_writes(model, REQUESTS, 0);
	CHECK(model_get(model, aborts) && model_get(model, enables) > 1);
	finish(desc);
}

TEST(a_drive_that_never_answers_fails_alone_until_it_is_reset)
{
	struct nvme_model *model = model_create("a"), *other = model_create("b");
	struct bdev_desc *other_desc = attach_and_open(other);

	shorten_timeout("reset");
	model->holds_io = true;

	struct bdev_desc *desc = attach_and_open(model);

	begin_writes(desc, REQUESTS);
	CHECK_EQ(bdev_io_wait(other_desc, BDEV_FLUSH, 0, NULL, 0, 0), 0);
	end_writes(model, REQUESTS, -EIO);
	CHECK_EQ(model_get(model, held), 0);
	CHECK_EQ(model_get(model, enables), 4);
	CHECK_EQ(model_get(model, aborts), 0);
	WAIT_UNTIL(is_in_state("a", "failed"));
	CHECK(reactors_may_sleep());
	check_writes(model, desc, -EIO);
	check_writes(other, other_desc, 0);

	model_set(model, holds_io, false);
	CHECK_EQ(call_on("bdev_nvme_reset_controller", "a"), 0);
	CHECK(is_in_state("a", "enabled"));
	check_writes(model, desc, 0);
	bdev_close_wait(other_desc);
	finish(desc);
}

TEST(a_fatal_status_brings_a_reset_and_a_failed_reset_fails_the_drive)
{
	struct nvme_model *model = model_create("a");
	struct bdev_desc *desc = attach_and_open(model);

	model_set(model, fatal, true);
	check_writes(model, desc, 0);
	CHECK_EQ(model_get(model, enables), 2);

	model_set(model, never_ready, true);
	CHECK_EQ(call_on("bdev_nvme_reset_controller", "a"), -ETIMEDOUT);
	CHECK_CONTAINS(err.message, "cannot reset NVMe controller a: it did not start");
	CHECK(model_get(model, isolated));
	check_writes(model, desc, -EIO);
	finish(desc);
}

TEST(a_drive_that_vanishes_fails_its_requests_and_loses_its_bdevs)
{
	struct nvme_model *model = model_create("a");
	struct bdev_desc *desc = attach_and_open(model);

	model_set(model, gone, true);
	check_writes(model, desc, -ENODEV);
	WAIT_UNTIL(!bdev_find("an1"));
	CHECK_EQ(call_on("bdev_nvme_reset_controller", "a"), -ENODEV);
	bdev_close_wait(desc);
	WAIT_UNTIL(!model_get(model, is_open));
	rpc_subsystems_stop_wait();
}

static void close_after_writes(struct bdev_desc *desc, enum bdev_event event, void *model)
{
	CHECK_EQ(event, BDEV_EVENT_REMOVE);
	end_writes(model, 8, 0);
	bdev_close_wait(desc);
}

TEST(deadlines_still_hold_while_a_drive_is_detached)
{
	struct nvme_model *model = model_create("a");
	struct bdev_open_options options = {
		.access = BDEV_ACCESS_WRITE, .event_wait = close_after_writes, .arg = model};
	struct bdev_desc *desc;

	shorten_timeout("reset");
	CHECK_EQ(attach(model), 0);
	CHECK_EQ(bdev_open_wait(bdev_find("an1"), &options, &desc, &err), 0);
	model_set(model, holds_until_reset, true);
	begin_writes(desc, 8);
	CHECK_EQ(call_on("bdev_nvme_detach_controller", "a"), 0);
	CHECK(!model->is_open && !bdev_next(NULL));
	rpc_subsystems_stop_wait();
}

TEST(bdevs_follow_the_namespaces)
{
	struct nvme_model *model = model_create("a");

	model_add_namespace(model, 2, 9);
	model_add_namespace(model, 4, 9);
	model->namespaces[1].nsze = 8;

	struct bdev_desc *desc = attach_and_open(model);

	model_set(model, namespaces[1].nsze, 16);
	model_add_namespace(model, 2, 12);
	model_add_namespace(model, 3, 9);
	model_set(model, namespaces[4].nsze, 0);
	model_set(model, event,
		  NVME_EVENT_NOTICE | NVME_PUT(NVME_EVENT_LOG, NVME_LOG_CHANGED_NAMESPACES));
	WAIT_UNTIL(!bdev_find("an4"));
	CHECK_EQ(bdev_of(desc)->size, 8192);
	CHECK_EQ(bdev_find("an2")->block_size, 4096);
	CHECK(bdev_find("an3"));
	finish(desc);
}

TEST(a_drive_with_only_metadata_formats_is_refused_and_let_go)
{
	struct nvme_model *model = model_create("a");

	model->namespaces[1].flbas = 0;
	CHECK_EQ(attach(model), -ENOTSUP);
	CHECK_CONTAINS(err.message, "cannot attach a: namespace 1 has 8 bytes of metadata");
	CHECK(!model->is_open);
	rpc_subsystems_stop_wait();
}

TEST(twins_get_different_uuids_but_a_second_path_is_refused)
{
	struct nvme_model *models[] = {model_create("a"), model_create("b"), model_create("c")};

	for (size_t i = 0; i < ARRAY_SIZE(models); i++)
		models[i]->namespaces[1].nguid[0] = 7;
	models[2]->namespaces[1].nmic = NVME_NMIC_SHARED;
	CHECK_EQ(attach(models[0]), 0);
	CHECK_EQ(attach(models[1]), 0);
	CHECK(uuid_compare(bdev_find("an1")->identity.uuid, bdev_find("bn1")->identity.uuid));
	CHECK(uuid_compare(bdev_find("an1")->uuid, bdev_find("bn1")->uuid));
	CHECK_EQ(attach(models[2]), -EEXIST);
	CHECK_CONTAINS(err.message, "multipath");
	rpc_subsystems_stop_wait();
}
