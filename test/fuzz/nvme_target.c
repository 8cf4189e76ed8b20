/* A host that writes any command, register and doorbell, and whose memory comes and goes. */
#include "support/fuzz.h"

#include <penstock/nvme_rings.h>
#include <penstock/nvme_spec.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define PAGE UINT64_C(4096)
#define MEMORY_SIZE (16 * PAGE)
#define QUEUES 3 /* queue N has its commands in page 2N, and its completions in the next */
#define DATA_PAGE (UINT64_C(2) * QUEUES)
#define ENTRIES 8
#define ENABLED 0x460001

static struct peer peer;
static struct guest_memory memory = {.peer = &peer};
static struct nvmet_subsystem *subsystem;
static struct nvme_rings *controller;
static uint32_t tails[QUEUES];
static char *pages;
static int memory_fd;

static bool may_shadow(const struct nvme_rings_host *host)
{
	(void)host;
	return true;
}

static void interrupt(const struct nvme_rings_host *host, unsigned vector)
{
	(void)host;
	FUZZ_CHECK(vector < NVMET_MAX_QUEUES);
}

static struct queue_group group;
static const struct nvme_rings_host host = {
	.group = &group,
	.name = "fuzz",
	.memory = &memory,
	.may_shadow_doorbells = may_shadow,
	.interrupt = interrupt,
};

static void share_memory(void)
{
	FUZZ_CHECK(!guest_memory_add(&memory, (struct guest_region){.size = MEMORY_SIZE}, memory_fd,
				     0, NULL));
}

void fuzz_setup_wait(void)
{
	static struct config_object config;
	struct nvmet_subsystem_options options = {
		"nqn.2024-01.org.example:f", "s", "m", 2, 1, 1, .config = &config};
	struct error err;

	memory_fd = memfd_create("host", MFD_CLOEXEC);
	FUZZ_CHECK(!ftruncate(memory_fd, MEMORY_SIZE));
	pages = mmap(NULL, MEMORY_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, memory_fd, 0);
	share_memory();
	fuzz_rpc_wait("bdev_malloc_create",
		      "{\"name\":\"m\",\"num_blocks\":4096,\"block_size\":512}");
	FUZZ_CHECK(!queue_group_init(&group, host.name, NULL, &err));
	subsystem = nvmet_subsystem_create(&options, &err);
	FUZZ_CHECK(nvmet_namespace_add_wait(subsystem, "m", NULL, (struct nvmet_namespace_ids){0},
					    false, &err) == 1);
}

static void write32(uint64_t offset, uint32_t value)
{
	nvme_rings_write(controller, offset, &value, sizeof(value));
}

/* Lets the controller's fiber and the reactor have a turn. */
static void settle_wait(void)
{
	fiber_yield_wait();
	ref_lock_wait(&subsystem->ref);
	ref_unlock(&subsystem->ref);
	nvme_rings_pause_wait(controller);
	nvme_rings_resume_wait(controller);
}

static void submit_wait(unsigned queue, struct nvme_command command)
{
	memcpy(pages + 2 * PAGE * queue + tails[queue] * sizeof(command), &command,
	       sizeof(command));
	tails[queue] = (tails[queue] + 1) % ENTRIES;
	write32(NVME_REG_DOORBELLS + nvme_sq_doorbell_offset(queue, 4), tails[queue]);
	settle_wait();
}

static void start_wait(void)
{
	write32(NVME_REG_AQA, (4 * ENTRIES - 1) << 16 | (ENTRIES - 1));
	write32(NVME_REG_ACQ, PAGE);
	write32(NVME_REG_CC, ENABLED);
	settle_wait();
	for (unsigned queue = 1; queue < QUEUES; queue++) {
		struct nvme_command command = {.opcode = NVME_ADMIN_CREATE_CQ,
					       .prp1 = (2 * queue + 1) * PAGE,
					       .cdw10 = (ENTRIES - 1) << 16 | queue,
					       .cdw11 = 1 << 16 | 3};

		submit_wait(0, command);
		command.opcode = NVME_ADMIN_CREATE_SQ;
		command.prp1 -= PAGE;
		submit_wait(0, command); /* both feed completion queue 1 */
	}
}

static struct nvme_command any_command(struct fuzz_input *input)
{
	struct nvme_command command = {.opcode = fuzz_number(input, 1)};

	command.flags = fuzz_mostly(input, 0);
	command.nsid = fuzz_mostly(input, 1);
	command.prp1 = fuzz_mostly(input, DATA_PAGE * PAGE);
	command.prp2 = fuzz_mostly(input, (DATA_PAGE + 1) * PAGE);
	command.cdw10 = fuzz_number(input, 4);
	command.cdw11 = fuzz_mostly(input, 0);
	command.cdw12 = fuzz_mostly(input, fuzz_number(input, 1));
	return command;
}

static void act_wait(struct fuzz_input *input)
{
	uint64_t place = fuzz_number(input, 2);

	switch (fuzz_below(input, 8)) {
	case 0:
		write32(place % 2 * NVME_REG_DOORBELLS + place / 2 % 16 * 4, fuzz_mostly(input, 0));
		settle_wait();
		break;
	case 1:
		fuzz_bytes(input, pages + round_down(place, 16) % MEMORY_SIZE, 16);
		break;
	case 2:
		nvme_rings_pause_wait(controller);
		if (memory.count)
			nvme_rings_release_wait(controller,
						guest_memory_detach(&memory, memory.regions));
		else
			share_memory();
		nvme_rings_resume_wait(controller);
		break;
	default:
		submit_wait(place % QUEUES, any_command(input));
	}
	nvme_rings_interrupt_asserted(controller);
}

void fuzz_one_wait(struct fuzz_input *input)
{
	struct error err;

	memset(pages, 0, MEMORY_SIZE);
	memset(tails, 0, sizeof(tails));
	controller = nvme_rings_create_wait(subsystem, &host, NULL, &err);
	FUZZ_CHECK(controller);
	start_wait();
	for (unsigned steps = 0; input->size && steps < 32; steps++)
		act_wait(input);
	nvme_rings_destroy_wait(controller);
	FUZZ_CHECK(!subsystem->writers);
	if (!memory.count)
		share_memory();
}
