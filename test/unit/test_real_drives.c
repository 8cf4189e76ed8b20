/* What real drives are known to do, each acted out by a model controller under a bdev. */
#include "models/nvme_bdevs.h"

#define INTEL 0x8086

static struct bdev_desc *desc;

static void reset(void)
{
	CHECK_EQ(call_on("bdev_nvme_reset_controller", "a"), 0);
}

static json_int_t counter(const char *name)
{
	json_auto_t *reply = NULL;
	json_int_t value;

	CHECK_EQ(call("bdev_nvme_get_controllers", json_object(), &reply), 0);
	CHECK_EQ(json_unpack(reply, "[{s[{s{sI}}]}]", "ctrlrs", "counters", name, &value), 0);
	return value;
}

TEST(all_ones_for_a_moment_in_a_reset_is_not_a_removal)
{
	struct nvme_model *model = model_create("a");

	model->blank_reads = 5;
	model_set_cap(model, NVME_CAP_TO, 60);
	desc = attach_and_open(model);
	reset();
	CHECK_EQ(model_get(model, outer_resets), 0);
	check_writes(model, desc, 0);
	finish(desc);
}

/* With no IOMMU, it still knows the pages of the killed daemon, which are being given back. */
TEST(a_drive_that_was_left_running_is_stopped_even_by_an_attachment_that_fails)
{
	struct nvme_model *model = model_create("a");

	model->registers[NVME_REG_CC / 4] = NVME_CC_EN;
	model->registers[NVME_REG_CSTS / 4] = NVME_CSTS_RDY;
	model->lacks_memory = true;
	CHECK_EQ(attach(model), -ENOMEM);
	CHECK_EQ(model->registers[NVME_REG_CSTS / 4], 0);
	rpc_subsystems_stop_wait();
}

TEST(write_zeroes_that_is_refused_becomes_writes)
{
	static const uint16_t refusals[] = {NVME_INVALID_OPCODE | NVME_STATUS_DNR,
					    NVME_INVALID_FIELD};
	static const char *const names[] = {"a", "b"};

	for (size_t i = 0; i < ARRAY_SIZE(refusals); i++) {
		struct nvme_model *model = model_create(names[i]);
		char *disk = model->disks[1];

		model->zeroes_status = refusals[i];
		model->namespaces[1].noiob = i ? 24 : 0;
		desc = attach_and_open(model);
		for (unsigned round = 0; round < 2; round++) {
			memset(disk, 0x55, MODEL_DISK_SIZE);
			CHECK_EQ(bdev_io_wait(desc, BDEV_WRITE_ZEROES, BDEV_IO_MAY_UNMAP, NULL, 512,
					      3 * MiB + 512),
				 0);
			CHECK(bytes_are_zero(disk + 512, 3 * MiB + 512));
			CHECK(disk[511] == 0x55 && disk[3 * MiB + 1024] == 0x55);
		}
		CHECK_EQ(model_get(model, opcodes[NVME_IO_WRITE_ZEROES]), 1);

		/* The same status for one of those writes is an error like any other. */
		model_set(model, failure_status, NVME_INVALID_FIELD | NVME_STATUS_DNR);
		model_set(model, failures, 1);
		CHECK_EQ(bdev_io_wait(desc, BDEV_WRITE_ZEROES, 0, NULL, 0, BLOCK), -EIO);
		bdev_close_wait(desc);
	}
	rpc_subsystems_stop_wait();
}

TEST(an_intel_drive_gets_commands_that_are_split_at_its_stripe)
{
	struct nvme_model *model = model_create("a"), *other = model_create("b");

	model->vendor_id = INTEL;
	model->device_id = 0x0a54;
	model->identify.vendor[3] = other->identify.vendor[3] = 5;
	model->stripe_blocks = 128 * KiB / 512;
	desc = attach_and_open(model);
	random_fill(data, 300 * KiB);
	CHECK_EQ(bdev_io_wait(desc, BDEV_WRITE, 0, data, 124 * KiB, 300 * KiB), 0);
	CHECK_BYTES(model->disks[1] + 124 * KiB, data, 300 * KiB);
	CHECK_EQ(attach(other), 0);
	CHECK_EQ(bdev_find("bn1")->limits.boundary, 0);
	finish(desc);
}

TEST(an_intel_drive_is_left_alone_after_a_reset_from_outside)
{
	struct nvme_model *model = model_create("a");

	model->vendor_id = INTEL;
	model->device_id = 0x0953;
	model->recovery_us = 1900000;
	desc = attach_and_open(model);
	model_set(model, never_stops, true);
	reset();
	CHECK_EQ(model_get(model, outer_resets), 1);
	finish(desc);
}

TEST(some_drives_are_left_alone_after_they_are_disabled)
{
	struct nvme_model *model = model_create("a");

	model->vendor_id = 0x144d;
	model->device_id = 0xa821;
	model->hands_off_us = 2200000;
	finish(attach_and_open(model));
}

TEST(a_second_completion_does_not_end_the_command_that_follows)
{
	struct nvme_model *model = model_create("a");

	model->completes_twice = true;
	model->queue_count = 1;
	desc = attach_and_open(model);
	check_writes(model, desc, 0);
	model_set(model, holds_io, true);
	begin_writes(desc, 1);
	WAIT_UNTIL(model_get(model, held));
	fiber_sleep_wait(20000); /* time to go wrong; the test passes without it too */
	CHECK_EQ(load_acquire(requests[0].status), PENDING);
	model_set(model, holds_io, false);
	end_writes(model, 1, 0);

	for (unsigned i = 0; i < 300; i++) {
		CHECK_EQ(bdev_io_wait(desc, BDEV_READ, 0, data[1], 0, BLOCK), 0);
		CHECK_BYTES(data[1], data[0], BLOCK);
	}
	CHECK(counter("duplicates") > 300);
	CHECK_EQ(counter("resets"), 0);
	finish(desc);
}

TEST(the_completion_doorbell_is_rung_after_each_batch)
{
	struct nvme_model *model = model_create("a");

	model->completion_window = 4;
	model->vector_count = 0;
	desc = attach_and_open(model);
	begin_writes(desc, 100);
	end_writes(model, 100, 0);
	finish(desc);
}

TEST(a_drive_has_as_long_to_start_as_crto_says)
{
	struct nvme_model *model = model_create("a");

	model->cap |= NVME_CAP_CRWMS;
	model->crto = 60;
	model->start_us = 700000;
	desc = attach_and_open(model);
	CHECK_EQ(model_get(model, enables), 1);
	finish(desc);
}

TEST(no_command_is_late_while_the_drive_says_that_it_has_paused)
{
	struct nvme_model *model = model_create("a");

	CHECK_EQ(call("bdev_nvme_set_options",
		      json_pack("{si si ss}", "timeout_us", 100000, "timeout_admin_us", 1000000,
				"action_on_timeout", "reset"),
		      NULL),
		 0);
	model->identify.mtfa = 600;
	desc = attach_and_open(model);
	model_set(model, is_paused, true);
	begin_writes(desc, 8);
	fiber_sleep_wait(500000);
	CHECK_EQ(model_get(model, enables), 1);
	model_set(model, is_paused, false);
	end_writes(model, 8, 0);
	finish(desc);
}

static void end_pause_wait(void *model)
{
	fiber_sleep_wait(300000);
	model_set((struct nvme_model *)model, is_paused, false);
}

TEST(an_admin_command_outlasts_a_pause_and_a_pause_without_end_brings_a_reset)
{
	struct nvme_model *model = model_create("a"), *stuck = model_create("b");

	CHECK_EQ(call("bdev_nvme_set_options", json_pack("{si}", "timeout_admin_us", 100000), NULL),
		 0);
	model->identify.mtfa = 600;
	CHECK_EQ(attach(model) ?: attach(stuck), 0);
	model_set(stuck, is_paused, true);
	model_set(model, is_paused, true);
	CHECK_EQ(fiber_spawn(end_pause_wait, model), 0);
	CHECK_EQ(call_on("bdev_nvme_get_controller_health_info", "a"), 0);
	WAIT_UNTIL(!model_get(stuck, is_paused) && is_in_state("b", "enabled"));
	rpc_subsystems_stop_wait();
}

static void check_host_memory(struct nvme_model *model, uint64_t bytes, unsigned pieces)
{
	desc = attach_and_open(model);
	for (unsigned round = 0; round < 2; round++) {
		CHECK_EQ(model_get(model, host_memory_bytes), bytes);
		CHECK_EQ(model_get(model, host_memory_pieces), pieces);
		check_writes(model, desc, 0);
		CHECK_EQ(call_on("bdev_nvme_reset_controller", model->address), 0);
	}
	bdev_close_wait(desc);
}

TEST(a_drive_that_asks_gets_host_memory_and_gets_it_again_after_a_reset)
{
	struct nvme_model *plain = model_create("a"), *choosy = model_create("b");
	struct nvme_model *greedy = model_create("c");

	plain->identify.hmpre = 5 * MiB / 4096;
	check_host_memory(plain, 5 * MiB, 10);
	choosy->identify.hmpre = 9 * MiB / 4096;
	choosy->identify.hmminds = 3 * MiB / 4096;
	choosy->identify.hmmaxd = 2;
	check_host_memory(choosy, 9 * MiB, 2);
	greedy->identify.hmpre = greedy->identify.hmmin = UINT32_MAX;
	check_host_memory(greedy, 0, 0);
	rpc_subsystems_stop_wait();
}

TEST(zeroes_deallocate_only_where_that_reads_as_zeros)
{
	struct nvme_model *model = model_create("a");

	model->namespaces[1].dlfeat = NVME_DLFEAT_UNKNOWN | NVME_DLFEAT_WRITE_ZEROES;
	desc = attach_and_open(model);
	check_writes(model, desc, 0);
	CHECK_EQ(bdev_io_wait(desc, BDEV_WRITE_ZEROES, BDEV_IO_MAY_UNMAP, NULL, 0, BLOCK), 0);
	CHECK(bytes_are_zero(model->disks[1], BLOCK));
	finish(desc);
}

TEST(retries_are_spread_out_so_that_a_busy_drive_can_recover)
{
	struct nvme_model *model = model_create("a");

	desc = attach_and_open(model);
	model_set(model, busy_us, 250000);
	check_writes(model, desc, 0);

	/* A reset finds those that wait, too. */
	model_set(model, busy_us, 250000);
	model_set(model, opcodes[NVME_IO_WRITE], 0);
	begin_writes(desc, 8);
	WAIT_UNTIL(model_get(model, opcodes[NVME_IO_WRITE]) >= 8);
	model_set(model, busy_until_us, 0);
	reset();
	end_writes(model, 8, 0);
	finish(desc);
}

TEST(an_error_on_the_bus_brings_a_reset_and_not_a_removal)
{
	struct nvme_model *model = model_create("a");

	desc = attach_and_open(model);
	model_report_bus_error(model, false);
	WAIT_UNTIL(model_get(model, enables) == 2 && is_in_state("a", "enabled"));
	CHECK_EQ(model_get(model, outer_resets), 0);

	model_report_bus_error(model, true);
	WAIT_UNTIL(model_get(model, outer_resets));
	check_writes(model, desc, 0);
	finish(desc);
}

TEST(guests_are_told_the_preferred_write_sizes)
{
	struct nvme_model *model = model_create("a");
	json_int_t granularity, optimal;
	json_auto_t *reply = NULL;

	model->namespaces[1].nsfeat = NVME_NSFEAT_OPTPERF;
	model->namespaces[1].npwg = 16 * KiB / 512 - 1;
	model->namespaces[1].nows = 128 * KiB / 512 - 1;
	CHECK_EQ(attach(model), 0);
	CHECK_EQ(call("bdev_get_bdevs", json_object(), &reply), 0);
	CHECK_EQ(json_unpack(reply, "[{sI sI}]", "preferred_write_granularity", &granularity,
			     "optimal_write_size", &optimal),
		 0);
	CHECK_EQ(granularity, 32);
	CHECK_EQ(optimal, 256);
	CHECK_EQ(bdev_find("an1")->physical_block_size, 512);
	rpc_subsystems_stop_wait();
}

/* Twins. */

static struct nvme_model *create_twin(const char *address, char serial)
{
	struct nvme_model *model = model_create(address);

	model->identify.sn[0] = serial;
	model->namespaces[1].nguid[0] = 7;
	return model;
}

static void detach(const char *name)
{
	CHECK_EQ(call_on("bdev_nvme_detach_controller", name), 0);
}

static void check_either_order(const struct nvme_model *a, const struct nvme_model *b)
{
	uuid_t first[2];

	CHECK_EQ(attach(a), 0);
	CHECK_BYTES(bdev_find("an1")->uuid, a->namespaces[1].nguid, sizeof(uuid_t));
	CHECK_EQ(attach(b), 0);
	uuid_copy(first[0], bdev_find("an1")->uuid);
	uuid_copy(first[1], bdev_find("bn1")->uuid);
	CHECK(uuid_compare(first[0], first[1]));
	detach("a");
	detach("b");
	CHECK_EQ(attach(b), 0);
	CHECK_EQ(attach(a), 0);
	CHECK_BYTES(bdev_find("an1")->uuid, first[0], sizeof(uuid_t));
	CHECK_BYTES(bdev_find("bn1")->uuid, first[1], sizeof(uuid_t));
	detach("a");
	detach("b");
}

TEST(the_uuids_of_twins_do_not_depend_on_their_order)
{
	struct nvme_model *a = create_twin("a", 'A'), *b = create_twin("b", 'B');

	check_either_order(a, b);
	b->identify.sn[0] = 'A';
	check_either_order(a, b);
	rpc_subsystems_stop_wait();
}

/* As the daemon saves it, with the address of the drive that is now in its place. */
static void attach_as_saved(json_t *params, const char *address)
{
	json_object_set_new(params, "traddr", json_string(address));
	CHECK_EQ(call("bdev_nvme_attach_controller", json_incref(params), NULL), 0);
}

TEST(a_twin_never_passes_for_the_one_that_guests_were_tied_to)
{
	struct nvme_model *a = create_twin("a", 'A'), *b = create_twin("b", 'B');
	json_auto_t *calls = NULL;
	uuid_t identity;

	desc = attach_and_open(a);
	uuid_copy(identity, bdev_of(desc)->identity.uuid);
	CHECK_EQ(attach(b), 0);
	CHECK_BYTES(bdev_of(desc)->identity.uuid, identity, sizeof(uuid_t));
	check_writes(a, desc, 0);
	bdev_close_wait(desc);
	calls = rpc_subsystem_save("bdev");
	detach("a");
	detach("b");

	size_t index, found = 0;
	json_t *saved;

	json_array_foreach(calls, index, saved) {
		json_t *params = json_object_get(saved, "params");

		if (!json_object_get(params, "twins"))
			continue;

		const char *name = json_string_value(json_object_get(params, "name"));
		AUTO_FREE char *bdev = string_printf("%sn1", name);

		attach_as_saved(params, "b");
		CHECK(uuid_compare(bdev_find(bdev)->identity.uuid, identity));
		detach(name);
		attach_as_saved(params, "a");
		CHECK_BYTES(bdev_find(bdev)->identity.uuid, identity, sizeof(uuid_t));
		detach(name);
		found++;
	}
	CHECK_EQ(found, 2);
	rpc_subsystems_stop_wait();
}

TEST(nor_does_one_that_has_never_been_attached_beside_it)
{
	struct nvme_model *a = create_twin("a", 'A'), *b = create_twin("b", 'B');
	uuid_t identity;

	CHECK_EQ(attach(a), 0);
	uuid_copy(identity, bdev_find("an1")->identity.uuid);
	detach("a");
	CHECK_EQ(attach(b), 0);
	CHECK(uuid_compare(bdev_find("bn1")->identity.uuid, identity));
	detach("b");
	CHECK_EQ(attach(a), 0);
	CHECK_BYTES(bdev_find("an1")->identity.uuid, identity, sizeof(uuid_t));
	rpc_subsystems_stop_wait();
}

TEST(twins_that_an_earlier_release_saved_keep_their_uuids)
{
	struct nvme_model *a = create_twin("a", 'A');
	json_auto_t *second =
		json_pack("{ss ss s{sb}}", "name", "b", "trtype", "model", "twins", "1", true);
	char text[UUID_STR_LEN];

	create_twin("b", 'B');
	CHECK_EQ(rpc_subsystems_start_wait(&err), 0);
	attach_as_saved(second, "b");
	CHECK_EQ(attach(a), 0);
	CHECK_BYTES(bdev_find("an1")->uuid, a->namespaces[1].nguid, sizeof(uuid_t));
	uuid_unparse_lower(bdev_find("bn1")->uuid, text);
	CHECK_TEXT(text, "7a29e53c-6ad7-5bf6-b38b-1ba626808bc8");
	rpc_subsystems_stop_wait();
}
