/*
 * The controller's registers: what it can do, and turning it on and off.
 *
 * A controller that has gone reads as all ones, but so do some for a moment in a reset. So it has
 * gone only where that lasts, or its transport says so too.
 */
#include "internal.h"

#include <inttypes.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <time.h>

#define GONE UINT32_MAX
#define SILENCE_US 1000000
#define MTFA_UNIT_US UINT64_C(100000)
#define READY_UNIT_US 500000
#define MIN_SHUTDOWN_US 10000000
#define MAX_SHUTDOWN_US 60000000
#define FIRST_PAUSE_US 20
#define LONGEST_PAUSE_US 5000
#define MAX_PAGE_SIZE MiB

uint64_t now_us(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * UINT64_C(1000000) + now.tv_nsec / 1000;
}

void sleep_ms(unsigned ms)
{
	struct timespec left = {ms / 1000, (long)(ms % 1000) * 1000000};

	while (ms && nanosleep(&left, &left))
		;
}

struct patience patience_for(uint64_t us)
{
	return (struct patience){.deadline_us = now_us() + us, .pause_us = FIRST_PAUSE_US};
}

bool patience_lasts(struct patience *patience)
{
	if (patience->expired)
		return false;
	nanosleep(&(struct timespec){.tv_nsec = (long)patience->pause_us * 1000}, NULL);
	patience->pause_us = MIN(2 * patience->pause_us, LONGEST_PAUSE_US);
	patience->expired = now_us() >= patience->deadline_us;
	return true;
}

static uint32_t read32(const struct nvme_controller *controller, enum nvme_register offset)
{
	return controller->link->transport->read32(controller->link, offset);
}

bool link_is_removed(const struct nvme_link *link)
{
	return poll(&(struct pollfd){.fd = link->removal_fd, .events = POLLIN}, 1, 0) == 1;
}

/* For a register that is never all ones. */
static uint32_t read_past_silence(struct nvme_controller *controller, enum nvme_register offset)
{
	struct patience patience = patience_for(SILENCE_US);
	uint32_t value;

	do
		value = read32(controller, offset);
	while (value == GONE && !controller->is_silent && !link_is_removed(controller->link) &&
	       patience_lasts(&patience));
	controller->is_silent = value == GONE;
	return value;
}

static void write32(struct nvme_controller *controller, enum nvme_register offset, uint32_t value)
{
	controller->link->transport->write32(controller->link, offset, value);
}

static void write64(struct nvme_controller *controller, enum nvme_register offset, uint64_t value)
{
	write32(controller, offset, value);
	write32(controller, offset + 4, value >> 32);
}

static int gone(struct error *err)
{
	return error_set(err, -ENODEV, "it has been removed, or has lost power");
}

int registers_read_capabilities(struct nvme_controller *controller, struct error *err)
{
	uint64_t cap = read_past_silence(controller, NVME_REG_CAP);

	cap |= (uint64_t)read_past_silence(controller, NVME_REG_CAP + 4) << 32;

	uint64_t page_size = (uint64_t)NVME_MIN_PAGE_SIZE << NVME_GET(NVME_CAP_MPSMIN, cap);
	const struct nvme_link *link = controller->link;

	if (controller->is_silent)
		return gone(err);
	if (!(cap & NVME_CAP_CSS_NVM))
		return error_set(err, -ENOTSUP, "it lacks the NVM command set");
	if (!NVME_GET(NVME_CAP_MQES, cap))
		return error_set(err, -ENOTSUP, "its queues hold no command (CAP.MQES is 0)");
	if (page_size > MAX_PAGE_SIZE)
		return error_set(err, -ENOTSUP,
				 "its smallest page (CAP.MPSMIN) is %" PRIu64 " MiB; 1 is the most",
				 page_size / MiB);
	controller->cap = cap;
	if (link->doorbells &&
	    link->doorbells_size < nvme_sq_doorbell_offset(2, doorbell_stride(controller)))
		return error_set(err, -ENOTSUP,
				 "its doorbells (CAP.DSTRD) lie beyond its registers");
	controller->info.page_size = page_size;
	controller->info.version = read_past_silence(controller, NVME_REG_VS);
	return 0;
}

static bool take_bus_error(const struct nvme_link *link)
{
	eventfd_t count;

	return link->error_fd >= 0 && !eventfd_read(link->error_fd, &count);
}

static bool has_paused_too_long(struct nvme_controller *controller, uint32_t status)
{
	uint64_t most_us =
		controller->info.identify.mtfa * MTFA_UNIT_US + controller->admin_timeout_us;

	if (!(status & NVME_CSTS_PP)) {
		controller->paused_since_us = 0;
		return false;
	}
	controller->paused_since_us = controller->paused_since_us ?: now_us();
	return now_us() - controller->paused_since_us > most_us;
}

int registers_check(struct nvme_controller *controller, struct error *err)
{
	const char *fault = load_once(controller->fault);

	/* It may have stopped decoding its BAR, and VFIO answers an access then with SIGBUS. */
	if (controller->isolated)
		return error_set(err, -EIO, "%s", fault);

	uint32_t status = read_past_silence(controller, NVME_REG_CSTS);

	/* The kernel may have reset its link then, which silences it until we reset it too. */
	controller->had_bus_error |= take_bus_error(controller->link);
	if (controller->had_bus_error)
		fault = "its PCIe link has had an uncorrectable error; see the kernel's log";
	else if (status == GONE)
		return gone(err);
	if (!fault && status & NVME_CSTS_CFS)
		fault = "it reports a fatal status";
	if (!fault && !(status & NVME_CSTS_RDY))
		fault = "it has reset itself";
	if (!fault && has_paused_too_long(controller, status))
		fault = "it has paused, and has not gone on";
	if (!fault)
		return 0;
	store_once(controller->fault, fault);
	return error_set(err, -EIO, "%s", fault);
}

/* A fatal status ends the wait, unless the wait is for the reset that clears it. */
static int await_status(struct nvme_controller *controller, uint32_t mask, uint32_t wanted,
			uint64_t timeout_us, const char *what, struct error *err)
{
	struct patience patience = patience_for(timeout_us);
	uint32_t status;

	do {
		status = read32(controller, NVME_REG_CSTS);
		if (status == GONE && link_is_removed(controller->link))
			break;
		if (status == GONE)
			continue;
		if (wanted && status & NVME_CSTS_CFS)
			return error_set(err, -EIO, "it reports a fatal status when told to %s",
					 what);
		if ((status & mask) == wanted)
			return 0;
	} while (patience_lasts(&patience));
	controller->is_silent = status == GONE;
	if (controller->is_silent)
		return gone(err);
	return error_set(err, -ETIMEDOUT, "it did not %s within %" PRIu64 " ms", what,
			 timeout_us / 1000);
}

static int await_ready(struct nvme_controller *controller, bool ready, struct error *err)
{
	uint64_t units = NVME_GET(NVME_CAP_TO, controller->cap);

	/* CAP.TO ends at two minutes, and a large drive may take longer after a power cut. */
	if (ready && controller->cap & NVME_CAP_CRWMS) {
		uint32_t timeouts = read_past_silence(controller, NVME_REG_CRTO);

		if (timeouts != GONE)
			units = MAX(units, NVME_GET(NVME_CRTO_CRWMT, timeouts));
	}
	return await_status(controller, NVME_CSTS_RDY, ready ? NVME_CSTS_RDY : 0,
			    (units + 1) * READY_UNIT_US, ready ? "start" : "stop", err);
}

int registers_disable(struct nvme_controller *controller, struct error *err)
{
	uint32_t config = read_past_silence(controller, NVME_REG_CC);

	if (config == GONE)
		return gone(err);
	take_bus_error(controller->link);
	controller->had_bus_error = false;
	controller->paused_since_us = 0;
	if (config & NVME_CC_EN) {
		/* Clearing EN while the controller is still starting is undefined. */
		await_ready(controller, true, NULL);
		write32(controller, NVME_REG_CC, config & ~(NVME_CC_EN | NVME_CC_SHN));
		sleep_ms(controller->quirks.after_disable_ms);
	}
	return await_ready(controller, false, err);
}

int registers_enable(struct nvme_controller *controller, struct error *err)
{
	const struct nvme_queue *admin = controller->admin;
	uint32_t config = NVME_PUT(NVME_CC_MPS, NVME_GET(NVME_CAP_MPSMIN, controller->cap)) |
			  NVME_PUT(NVME_CC_IOSQES, NVME_SQE_SHIFT) |
			  NVME_PUT(NVME_CC_IOCQES, NVME_CQE_SHIFT);

	if (controller->link->transport->allow_dma)
		controller->link->transport->allow_dma(controller->link);
	controller->is_shut_down = false;
	write32(controller, NVME_REG_AQA,
		NVME_PUT(NVME_AQA_ASQS, admin->sq_size - 1) |
			NVME_PUT(NVME_AQA_ACQS, admin->cq_size - 1));
	write64(controller, NVME_REG_ASQ, queue_iova(admin, admin->commands));
	write64(controller, NVME_REG_ACQ, queue_iova(admin, admin->completions));
	write32(controller, NVME_REG_CC, config);
	write32(controller, NVME_REG_CC, config | NVME_CC_EN);
	return await_ready(controller, true, err);
}

int registers_shut_down(struct nvme_controller *controller, bool abruptly, struct error *err)
{
	uint32_t config = read_past_silence(controller, NVME_REG_CC) & ~NVME_CC_SHN;
	uint64_t timeout_us = MAX(controller->info.identify.rtd3e, MIN_SHUTDOWN_US);

	write32(controller, NVME_REG_CC,
		config | NVME_PUT(NVME_CC_SHN, abruptly ? NVME_SHN_ABRUPT : NVME_SHN_NORMAL));

	int status = await_status(controller, NVME_CSTS_SHST,
				  NVME_PUT(NVME_CSTS_SHST, NVME_SHST_COMPLETE),
				  MIN(timeout_us, MAX_SHUTDOWN_US), "shut down", err);

	controller->is_shut_down = !status;
	return status;
}

/* Whatever else is wrong with it. One that is not ready has reset itself, and may be too late. */
bool nvme_save_cache(struct nvme_controller *controller)
{
	if (!controller->is_shut_down && !controller->isolated &&
	    (read32(controller, NVME_REG_CSTS) & (NVME_CSTS_RDY | NVME_CSTS_CFS)) == NVME_CSTS_RDY)
		registers_shut_down(controller, true, NULL);
	return controller->is_shut_down;
}
