/* The NVMe driver alone, against a model controller. */
#include "models/nvme_model.h"
#include "support/test.h"

#include <poll.h>
#include <string.h>
#include <sys/eventfd.h>

#define BUFFER_SIZE (8 * MiB)
#define POISON 0xee

static struct nvme_model *model;
static struct nvme_controller *controller;
static struct nvme_queue *queue;
static struct dma_buffer buffer;
static struct error err;
static char tags[1024];

static int open_model(uint64_t admin_timeout_us)
{
	struct nvme_options options = {"MODEL", model->address, 2, admin_timeout_us, true};

	return nvme_open(&options, &controller, &err);
}

static void start(unsigned depth)
{
	CHECK_EQ(open_model(TEST_PATIENCE_US), 0);
	CHECK_EQ(nvme_queue_create(controller, depth, &queue, &err), 0);
	CHECK_EQ(nvme_alloc(controller, BUFFER_SIZE, DMA_CONTIGUOUS, &buffer, &err), 0);
}

static void finish(void)
{
	nvme_free(controller, &buffer);
	nvme_close(controller);
}

static char *host(uint64_t iova)
{
	return (char *)buffer.data + (iova - buffer.iova);
}

/* Reads block `index` into the same place in the buffer. */
static int read_block(unsigned index)
{
	struct dma_segment segment = {buffer.iova + index * UINT64_C(512), 512};

	return nvme_queue_transfer(queue, NVME_IO_READ, 1, index, 1, 0, &segment, 1, &tags[index]);
}

static struct nvme_result reap_one(void)
{
	struct nvme_result result;

	nvme_queue_ring(queue);
	WAIT_UNTIL(nvme_queue_reap(queue, &result, 1));
	return result;
}

/* Keeps the queue as full as chance has it, until every block has been read exactly once. */
static void read_all_blocks(void)
{
	unsigned sent = 0;

	random_fill(model->disks[1], sizeof(tags) * 512);
	memset(tags, 0, sizeof(tags));
	for (unsigned done = 0; done < sizeof(tags); done++) {
		for (unsigned n = random_between(1, 8);
		     n-- && sent < sizeof(tags) && !read_block(sent);)
			sent++;

		struct nvme_result result = reap_one();

		CHECK_EQ(result.status, 0);
		CHECK_EQ((*(char *)result.tag)++, 0);
	}
	CHECK_EQ(nvme_queue_outstanding(queue), 0);
	CHECK_BYTES(buffer.data, model->disks[1], sizeof(tags) * 512);
}

TEST(phases_wrap_in_queues_of_every_shape)
{
	static const struct {
		unsigned mqes, depth, stride_shift;
		bool trapped, shadow;
	} shapes[] = {
		{1, 255, 0, false, false}, {4, 255, 3, true, false},	{9, 6, 1, false, true},
		{6, 255, 2, true, true},   {65535, 100, 0, true, true}, {63, 7, 9, false, false},
	};

	model = model_create("a");
	for (size_t i = 0; i < ARRAY_SIZE(shapes); i++) {
		model_set_cap(model, NVME_CAP_MQES, shapes[i].mqes);
		model_set_cap(model, NVME_CAP_DSTRD, shapes[i].stride_shift);
		model->trapped_doorbells = shapes[i].trapped;
		model->identify.oacs = shapes[i].shadow ? NVME_OACS_DOORBELL_BUFFER : 0;
		start(shapes[i].depth);
		CHECK_EQ(nvme_queue_depth(queue), MIN(shapes[i].depth, shapes[i].mqes));
		CHECK_EQ(nvme_info(controller)->shadow_doorbells, shapes[i].shadow);
		read_all_blocks();
		finish();
		CHECK_EQ(model->shutdowns, i + 1);
	}
}

/* As a reactor does, but with no timer behind the interrupt. */
static void sleep_until_interrupted(void)
{
	struct pollfd event = {nvme_queue_interrupt_fd(queue), POLLIN, 0};
	eventfd_t count;

	if (event.fd < 0)
		return;
	CHECK_EQ(poll(&event, 1, TEST_PATIENCE_US / 1000), 1);
	CHECK_EQ(eventfd_read(event.fd, &count), 0);
}

TEST(no_interrupt_is_lost_between_polling_and_sleeping)
{
	model = model_create("a");
	for (unsigned shape = 0; shape < 4; shape++) {
		model->trapped_doorbells = shape & 1;
		model->identify.oacs = shape & 2 ? NVME_OACS_DOORBELL_BUFFER : 0;
		model->interrupts = 0;
		start(4);
		for (unsigned done = 0; done < 300;) {
			struct nvme_result result;

			if (random_one_in(3) && !read_block(0))
				nvme_queue_ring(queue);
			if (random_one_in(3))
				nvme_queue_disarm(queue);
			if (nvme_queue_reap(queue, &result, 1))
				done++;
			else if (nvme_queue_outstanding(queue) && nvme_queue_arm(queue))
				sleep_until_interrupted();
		}
		CHECK(model_get(model, interrupts));
		while (nvme_queue_outstanding(queue))
			reap_one();
		finish();
	}
}

TEST(a_queue_that_is_polled_raises_no_interrupt)
{
	model = model_create("a");
	start(16);
	nvme_queue_arm(queue);
	nvme_queue_disarm(queue);
	read_all_blocks();
	CHECK_EQ(model_get(model, interrupts), 0);
	finish();
}

TEST(a_full_queue_refuses_and_a_batch_has_one_doorbell)
{
	model = model_create("a");
	model->holds_io = true;
	start(16);
	for (unsigned i = 0; i < 16; i++)
		CHECK_EQ(read_block(i), 0);
	CHECK_EQ(read_block(16), -EAGAIN);
	CHECK_EQ(nvme_queue_flush(queue, 1, tags), -EAGAIN);
	CHECK_EQ(nvme_queue_deallocate(queue, 1, 0, 1, tags), -EAGAIN);
	CHECK_EQ(nvme_queue_write_zeroes(queue, 1, 0, 1, 0, tags), -EAGAIN);
	nvme_queue_ring(queue);
	nvme_queue_ring(queue);
	CHECK_EQ(nvme_queue_stats(queue).doorbells, 1);
	WAIT_UNTIL(model_get(model, held) == 16);

	model_set(model, holds_io, false);
	CHECK_EQ(reap_one().status, 0);
	CHECK_EQ(read_block(16), 0);
	while (nvme_queue_outstanding(queue))
		CHECK_EQ(reap_one().status, 0);
	finish();
}

TEST(shadow_doorbells_spare_a_controller_that_is_awake)
{
	model = model_create("a");
	model->identify.oacs = NVME_OACS_DOORBELL_BUFFER;
	start(16);
	pthread_mutex_lock(&model->lock);
	for (unsigned i = 0; i < 8; i++) {
		CHECK_EQ(read_block(i), 0);
		nvme_queue_ring(queue);
	}
	pthread_mutex_unlock(&model->lock);
	CHECK_EQ(nvme_queue_stats(queue).doorbells, 1);
	while (nvme_queue_outstanding(queue))
		CHECK_EQ(reap_one().status, 0);
	finish();
}

/* Cuts `length` bytes at multiples of `grain`, and scatters them. Returns how many pieces. */
static unsigned scatter(struct dma_segment *segments, uint64_t length, uint64_t grain)
{
	uint64_t at =
		round_up(buffer.iova, grain) + (random_one_in(2) ? random_below(1024) * 4 : 0);
	uint64_t longest = length / grain / random_between(1, 300) + 1;
	unsigned count = 0;

	at += random_one_in(10) ? random_below(4) : 0;
	while (length) {
		uint64_t end = round_down(at, grain) + random_between(1, 2 * longest) * grain;
		uint64_t size = count == NVME_MAX_SEGMENTS - 1 ? length : MIN(end - at, length);

		segments[count++] = (struct dma_segment){at, size};
		length -= size;
		at = end + grain;
	}
	return count;
}

/* As the specification puts it: of all the parts that lie in a page each, the inner ones fill it.
 */
static bool prps_can_describe(const struct dma_segment *segments, unsigned count, uint64_t page)
{
	uint64_t previous_end = 0;

	for (unsigned i = 0; i < count; previous_end = segments[i].iova + segments[i].length, i++)
		if (segments[i].iova % (i ? page : 4) || previous_end % page)
			return false;
	return true;
}

static bool sgl_can_describe(const struct dma_segment *segments, unsigned count)
{
	for (unsigned i = 0; model->identify.sgls == NVME_SGLS_DWORD_ALIGNED && i < count; i++)
		if (segments[i].iova % 4 || segments[i].length % 4)
			return false;
	return model->identify.sgls && count <= 256;
}

/* Reads into a random list, and returns whether the driver could describe it. */
static bool check_random_list(void)
{
	const struct nvme_info *info = nvme_info(controller);
	uint32_t most = info->max_transfer / 512;
	uint32_t blocks =
		random_one_in(20) ? most : random_between(1, random_one_in(8) ? most : 40);
	uint64_t grains[] = {info->page_size, info->page_size, 4096, 512, 4, 1},
		 lba = random_below(99);
	struct dma_segment segments[NVME_MAX_SEGMENTS];
	unsigned count = scatter(segments, blocks * UINT64_C(512), grains[random_below(6)]);
	struct nvme_queue_stats before = nvme_queue_stats(queue);
	bool prps = prps_can_describe(segments, count, info->page_size);
	bool sgl = !prps && sgl_can_describe(segments, count);
	const char *wanted = model->disks[1] + lba * 512;

	for (unsigned i = 0; i < count; i++)
		memset(host(segments[i].iova), POISON, segments[i].length + 1);
	CHECK_EQ(nvme_queue_transfer(queue, NVME_IO_READ, 1, lba, blocks, 0, segments, count, tags),
		 prps || sgl ? 0 : -EFAULT);
	CHECK_EQ(nvme_queue_stats(queue).prp_transfers, before.prp_transfers + prps);
	CHECK_EQ(nvme_queue_stats(queue).sgl_transfers, before.sgl_transfers + sgl);
	if (!prps && !sgl)
		return false;
	CHECK_EQ(reap_one().status, 0);
	for (unsigned i = 0; i < count; wanted += segments[i++].length) {
		CHECK_BYTES(host(segments[i].iova), wanted, segments[i].length);
		CHECK_EQ((uint8_t)host(segments[i].iova)[segments[i].length], POISON);
	}
	return true;
}

TEST(random_lists_become_the_right_prps_or_sgls_or_are_refused)
{
	model = model_create("a");
	random_fill(model->disks[1], MODEL_DISK_SIZE);
	for (unsigned page_shift = 0; page_shift <= 4; page_shift += 2) {
		for (unsigned sgls = NVME_SGLS_NONE; sgls <= NVME_SGLS_DWORD_ALIGNED; sgls++) {
			unsigned refused = 0;

			model_set_cap(model, NVME_CAP_MPSMIN, page_shift);
			model->identify.sgls = sgls;
			start(3);
			CHECK_EQ(nvme_info(controller)->max_transfer, 2 * MiB);
			for (unsigned i = 0; i < 300; i++)
				refused += !check_random_list();
			CHECK(nvme_queue_stats(queue).prp_transfers > 50);
			CHECK(!sgls || nvme_queue_stats(queue).sgl_transfers > 30);
			CHECK(sgls == NVME_SGLS_ANY_ALIGNMENT || refused > 20);
			finish();
		}
	}
}

TEST(the_longest_transfer_fits_one_list_wherever_it_begins)
{
	model = model_create("a");
	random_fill(model->disks[1], 2 * MiB);
	start(1);
	for (unsigned offset = 0; offset < 4096; offset += 4092) {
		struct dma_segment segment = {buffer.iova + offset, 2 * MiB};

		CHECK_EQ(nvme_queue_transfer(queue, NVME_IO_READ, 1, 0, 4096, 0, &segment, 1, tags),
			 0);
		CHECK_EQ(reap_one().status, 0);
		CHECK_BYTES(host(segment.iova), model->disks[1], 2 * MiB);
	}
	finish();
}

TEST(limits_follow_the_controller)
{
	struct nvme_queue *second;

	model = model_create("a");
	model_set_cap(model, NVME_CAP_MPSMIN, 1);
	model->identify.mdts = 3;
	model->queue_count = 1;
	start(8);
	CHECK_EQ(nvme_info(controller)->max_transfer, 64 * KiB);
	CHECK_EQ(nvme_info(controller)->queue_count, 1);
	CHECK_TEXT(nvme_info(controller)->serial, "one ?");
	CHECK_EQ(nvme_queue_create(controller, 8, &second, &err), -ENOSPC);
	finish();

	model_set_cap(model, NVME_CAP_DSTRD, 11);
	CHECK_EQ(open_model(0), -ENOTSUP);
	CHECK_CONTAINS(err.message, "CAP.DSTRD");
	model->cap &= ~NVME_CAP_CSS_NVM;
	CHECK_EQ(open_model(0), -ENOTSUP);
	CHECK_CONTAINS(err.message, "NVM command set");
}

TEST(namespaces_are_listed_and_metadata_is_refused_by_name)
{
	model = model_create("a");
	model_add_namespace(model, 3, 12);
	model_add_namespace(model, 4, 12);
	model->namespaces[3].flbas = 0;
	for (unsigned minor = 0; minor <= 4; minor += 4) {
		struct nvme_namespace ns = {0};

		model->version = NVME_VERSION(1, minor);
		start(1);
		CHECK_EQ(nvme_next_namespace(controller, &ns, &err), 0);
		CHECK(ns.id == 1 && ns.block_shift == 9 && ns.block_count == MODEL_DISK_SIZE / 512);
		CHECK_EQ(nvme_next_namespace(controller, &ns, &err), -ENOTSUP);
		CHECK_CONTAINS(err.message, "namespace 3 has 8 bytes of metadata");
		CHECK_EQ(nvme_next_namespace(controller, &ns, &err), 0);
		CHECK(ns.id == 4 && ns.block_shift == 12);
		CHECK_EQ(nvme_next_namespace(controller, &ns, &err), -ENOENT);
		finish();
	}
}

TEST(an_error_is_not_taken_for_a_namespace_that_has_gone)
{
	model = model_create("a");
	start(1);
	model_set(model, identify_status, NVME_INTERNAL_ERROR);
	CHECK_EQ(nvme_next_namespace(controller, &(struct nvme_namespace){0}, &err), -EREMOTEIO);
	model_set(model, identify_status, NVME_INVALID_NAMESPACE | NVME_STATUS_DNR);
	CHECK_EQ(nvme_next_namespace(controller, &(struct nvme_namespace){0}, &err), -ENOENT);
	finish();
}

TEST(a_controller_that_never_becomes_ready_is_given_up)
{
	model = model_create("a");
	model->never_ready = true;
	CHECK_EQ(open_model(0), -ETIMEDOUT);
	CHECK_CONTAINS(err.message, "NVMe controller at a: it did not start within 500 ms");
	CHECK_EQ(model->outer_resets, 1);
}

TEST(a_controller_that_never_answers_is_given_up)
{
	model = model_create("a");
	model->holds_admin = true;
	CHECK_EQ(open_model(20000), -ETIMEDOUT);
	CHECK_CONTAINS(err.message, "it did not answer Identify within 20 ms");
	CHECK(model->isolated);
}

static void hold_three_reads(void)
{
	model_set(model, holds_until_reset, true);
	for (unsigned i = 0; i < 3; i++)
		CHECK_EQ(read_block(i), 0);
	nvme_queue_ring(queue);
	WAIT_UNTIL(model_get(model, held) == 3);
}

static void reclaim_three_reads(void)
{
	unsigned seen = 0;

	for (char *tag; (tag = nvme_queue_reclaim(queue));)
		seen += 1U << (tag - tags);
	CHECK_EQ(seen, 7);
}

TEST(a_late_command_is_found_and_aborted)
{
	uint16_t cid;

	model = model_create("a");
	model->holds_io = model->honours_abort = true;
	start(8);
	CHECK_EQ(nvme_queue_age(queue, &cid), 0);
	CHECK_EQ(read_block(5), 0);
	CHECK_EQ(nvme_queue_age(queue, &cid), 1);
	CHECK_EQ(read_block(6), 0);
	CHECK_EQ(nvme_queue_age(queue, &cid), 2);
	nvme_queue_ring(queue);
	WAIT_UNTIL(model_get(model, held) == 2);
	CHECK_EQ(nvme_abort(controller, queue, cid, &err), 0);

	struct nvme_result result = reap_one();

	CHECK(result.tag == &tags[5] && (result.status & NVME_STATUS_CODE) == NVME_ABORT_REQUESTED);
	CHECK(reap_one().tag == &tags[6]);
	finish();
}

TEST(a_fatal_status_is_reported_and_a_reset_hands_commands_back)
{
	struct nvme_health_log log;

	model = model_create("a");
	model->identify.oacs = NVME_OACS_DOORBELL_BUFFER;
	start(8);
	read_all_blocks();
	hold_three_reads();
	model_set(model, fatal, true);
	CHECK_EQ(nvme_check(controller, &err), -EIO);
	CHECK_CONTAINS(err.message, "fatal status");
	CHECK_EQ(nvme_read_health(controller, &log, &err), -EIO);

	CHECK_EQ(nvme_reset(controller, &err), 0);
	CHECK_EQ(model_get(model, outer_resets), 0);
	reclaim_three_reads();
	CHECK_EQ(nvme_check(controller, &err), 0);
	read_all_blocks();
	finish();
}

TEST(a_controller_that_will_not_stop_is_reset_from_outside_or_isolated)
{
	model = model_create("a");
	start(8);
	hold_three_reads();
	model_set(model, never_stops, true);
	CHECK_EQ(nvme_reset(controller, &err), 0);
	CHECK_EQ(model_get(model, outer_resets), 1);
	reclaim_three_reads();

	hold_three_reads();
	model_set(model, never_stops, true);
	nvme_halt(controller);
	CHECK(model_get(model, isolated));
	CHECK_EQ(nvme_read_health(controller, &(struct nvme_health_log){0}, &err), -EIO);
	reclaim_three_reads();
	finish();
}

TEST(a_completion_for_no_command_is_a_fault)
{
	struct nvme_result result;

	model = model_create("a");
	start(8);
	model_set(model, invents_completion, true);
	WAIT_UNTIL(!model_get(model, invents_completion));
	CHECK_EQ(nvme_queue_reap(queue, &result, 1), 0);
	CHECK_EQ(nvme_check(controller, &err), -EIO);
	CHECK_CONTAINS(err.message, "a command that it was not given");
	finish();
}

TEST(another_controller_after_a_reset_is_refused)
{
	model = model_create("a");
	start(8);
	model_set(model, identify.sn[0], 'X');
	CHECK_EQ(nvme_reset(controller, &err), -ESTALE);
	CHECK(model_get(model, isolated));
	finish();
}

TEST(a_controller_that_has_gone_says_so)
{
	model = model_create("a");
	start(8);
	model_set(model, gone, true);
	CHECK_EQ(nvme_check(controller, &err), -ENODEV);
	CHECK_EQ(nvme_reset(controller, &err), -ENODEV);
	finish();
}

TEST(events_keep_coming)
{
	model = model_create("a");
	start(1);
	for (unsigned i = 1; i <= 70; i++) {
		bool notice = i % 2;
		int news;

		model_set(model, event,
			  notice ? NVME_EVENT_NOTICE |
					   NVME_PUT(NVME_EVENT_LOG, NVME_LOG_CHANGED_NAMESPACES)
				 : NVME_EVENT_ERROR | NVME_PUT(NVME_EVENT_LOG, NVME_LOG_ERRORS));
		WAIT_UNTIL((news = nvme_check(controller, &err)));
		CHECK_EQ(news, notice ? NVME_NEWS_NAMESPACES : NVME_NEWS_ERROR);
		CHECK_EQ(model_get(model, event_logs), i);
	}
	finish();
}
