/*
 * An NVMe queue loses no doorbell and no interrupt, whenever it goes between spinning and sleeping.
 * The completion queue is the shorter, so that both doorbells have to wake it. There is no
 * namespace, and an error is as good an answer as any.
 */
#include "lib/nvme_rings/internal.h"
#include "models/restless_guest.h"
#include "support/test.h"

#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#define SQ_ENTRIES 8
#define CQ_ENTRIES 4
#define ENABLED 0x460001

enum page { ADMIN_SQ, ADMIN_CQ, SQ, CQ, SHADOWS, EVENT_INDEXES, PAGES };

static char (*pages)[RING_PAGE_SIZE];
static struct nvme_rings *controller;
static int interrupt_fd;
static uint64_t sent, reaped;
static bool has_shadows, is_apart;

/* A doorbell of queue 1. A write to its register takes a while to reach the control thread. */
static struct bell {
	struct message trap;
	unsigned number;
	uint32_t size, value, checked_value;
	bool is_trapping;
} sq_bell, cq_bell;

static void write_register(uint64_t offset, uint32_t value)
{
	nvme_rings_write(controller, offset, &value, sizeof(value));
}

static void trapped_wait(struct message *trap)
{
	struct bell *bell = container_of(trap, struct bell, trap);

	__atomic_store_n(&bell->is_trapping, false, __ATOMIC_SEQ_CST);
	write_register(NVME_REG_DOORBELLS + 4 * bell->number,
		       __atomic_load_n(&bell->value, __ATOMIC_SEQ_CST));
}

static void move_bell(struct bell *bell, uint64_t count)
{
	store_release(bell->value, count % bell->size);
	store_release(((uint32_t *)pages[SHADOWS])[bell->number], bell->value);
}

/* As Linux does: with shadows, only where the doorbell has just passed the event index. */
static void ring_bell(struct bell *bell)
{
	full_barrier();

	uint32_t event = load_once(((uint32_t *)pages[EVENT_INDEXES])[bell->number]);
	uint16_t past_event = bell->value - event - 1, moved = bell->value - bell->checked_value;

	bell->checked_value = bell->value;
	if ((!has_shadows || past_event < moved) &&
	    !__atomic_exchange_n(&bell->is_trapping, true, __ATOMIC_SEQ_CST))
		control_post(&bell->trap);
}

static void send_batch(void)
{
	for (unsigned count = is_apart ? 1 : random_between(1, SQ_ENTRIES - 1); count; count--)
		((struct nvme_command *)pages[SQ])[sent++ % SQ_ENTRIES] =
			(struct nvme_command){.opcode = NVME_IO_READ, .nsid = 1};
	move_bell(&sq_bell, sent);
}

static void kick(void)
{
	ring_bell(&sq_bell);
}

static bool has_entry(enum page page, uint64_t count, unsigned entries)
{
	uint64_t upper = load_acquire(((uint64_t *)pages[page])[count % entries * 2 + 1]);

	return (upper >> 48 & 1) != count / entries % 2;
}

static bool reap(void)
{
	uint64_t before = reaped;

	while (has_entry(CQ, reaped, CQ_ENTRIES))
		reaped++;
	if (reaped == before)
		return false;
	move_bell(&cq_bell, reaped);
	ring_bell(&cq_bell);
	return true;
}

static bool is_answered(void)
{
	return reaped == sent;
}

static bool may_shadow(const struct nvme_rings_host *host)
{
	(void)host;
	return true;
}

static void interrupt(const struct nvme_rings_host *host, unsigned vector)
{
	(void)host, (void)vector;
	eventfd_write(interrupt_fd, 1);
}

static void administer_wait(unsigned place, struct nvme_command command)
{
	((struct nvme_command *)pages[ADMIN_SQ])[place] = command;
	write_register(NVME_REG_DOORBELLS, place + 1);
	WAIT_UNTIL(has_entry(ADMIN_CQ, place, SQ_ENTRIES));
	CHECK_EQ(((uint64_t *)pages[ADMIN_CQ])[place * 2 + 1] >> 49, NVME_SUCCESS);
}

static void create_queues_wait(void)
{
	write_register(NVME_REG_AQA, (SQ_ENTRIES - 1) * 0x10001);
	write_register(NVME_REG_ACQ, ADMIN_CQ * RING_PAGE_SIZE);
	write_register(NVME_REG_CC, ENABLED);
	WAIT_UNTIL(controller->controller.state == NVMET_RUNNING);
	administer_wait(0, (struct nvme_command){.opcode = NVME_ADMIN_CREATE_CQ,
						 .prp1 = CQ * RING_PAGE_SIZE,
						 .cdw10 = (CQ_ENTRIES - 1) << 16 | 1,
						 .cdw11 = 1 << 16 | 3});
	administer_wait(1, (struct nvme_command){.opcode = NVME_ADMIN_CREATE_SQ,
						 .prp1 = SQ * RING_PAGE_SIZE,
						 .cdw10 = (SQ_ENTRIES - 1) << 16 | 1,
						 .cdw11 = 1 << 16 | 1});
	if (has_shadows)
		administer_wait(2, (struct nvme_command){.opcode = NVME_ADMIN_DOORBELL_BUFFER,
							 .prp1 = SHADOWS * RING_PAGE_SIZE,
							 .prp2 = EVENT_INDEXES * RING_PAGE_SIZE});
}

static void exchange_wait(unsigned batches)
{
	static const struct guest_driver guest = {send_batch, kick, full_barrier, reap,
						  is_answered};
	static struct config_object config;
	static struct peer peer;
	struct guest_memory memory = {.peer = &peer};
	struct queue_group group;
	struct nvme_rings_host host = {.name = "host",
				       .group = &group,
				       .memory = &memory,
				       .may_shadow_doorbells = may_shadow,
				       .interrupt = interrupt};
	struct nvmet_subsystem_options options = {
		"nqn.2024-01.org.example:w", "serial", "model", 1, 1, 1, .config = &config};
	struct nvmet_subsystem *subsystem = nvmet_subsystem_create(&options, NULL);
	size_t size = PAGES * sizeof(*pages);
	int fd = memfd_create("host", MFD_CLOEXEC);

	CHECK_EQ(ftruncate(fd, size), 0);
	CHECK_EQ(guest_memory_add(&memory, (struct guest_region){.size = size}, fd, 0, NULL), 0);
	close_fd(&fd);
	pages = (void *)memory.regions[0].host;
	interrupt_fd = eventfd(0, EFD_CLOEXEC);
	sq_bell = (struct bell){.trap.deliver_wait = trapped_wait, .number = 2, .size = SQ_ENTRIES};
	cq_bell = (struct bell){.trap.deliver_wait = trapped_wait, .number = 3, .size = CQ_ENTRIES};
	CHECK_EQ(queue_group_init(&group, host.name, NULL, NULL), 0);
	controller = nvme_rings_create_wait(subsystem, &host, NULL, NULL);
	create_queues_wait();

	guest_run_wait(&(struct guest_options){&guest, &controller->cqs[1]->queue, interrupt_fd,
					       batches, is_apart});

	WAIT_UNTIL(!load_once(sq_bell.is_trapping) && !load_once(cq_bell.is_trapping));
	CHECK(!load_once(controller->controller.failed));
	nvme_rings_destroy_wait(controller);
	nvmet_subsystem_destroy_wait(subsystem);
	queue_group_destroy(&group);
	guest_memory_clear_wait(&memory);
	close_fd(&interrupt_fd);
}

TEST(a_guest_with_trapped_doorbells_may_act_between_any_two_steps)
{
	exchange_wait(1000);
}

TEST(a_guest_with_shadow_doorbells_may_act_between_any_two_steps)
{
	has_shadows = true;
	exchange_wait(2000);
}

TEST(a_guest_with_shadow_doorbells_may_act_during_any_step)
{
	has_shadows = is_apart = true;
	exchange_wait(4000);
}
