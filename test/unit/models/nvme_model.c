/* The model NVMe controller. Its lock is held in everything but the functions that take it. */
#include "nvme_model.h"

#include "support/test.h"

#include <string.h>
#include <sys/eventfd.h>
#include <time.h>
#include <unistd.h>

#define DOORBELLS_SIZE (16 * KiB)
#define DEFERRED (-1) /* in place of a status */
#define REGISTER(model, name) ((model)->registers[NVME_REG_##name / 4])

static struct list models = LIST_INIT(models);

static uint64_t now_us(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * UINT64_C(1000000) + now.tv_nsec / 1000;
}

void model_report_bus_error(struct nvme_model *model, bool takes_link_down)
{
	pthread_mutex_lock(&model->lock);
	model->link_is_down = takes_link_down;
	CHECK_EQ(eventfd_write(model->link.error_fd, 1), 0);
	pthread_mutex_unlock(&model->lock);
}

void model_add_namespace(struct nvme_model *model, uint32_t id, unsigned block_shift)
{
	pthread_mutex_lock(&model->lock);
	model->namespaces[id] = (struct nvme_identify_namespace){
		.nsze = MODEL_DISK_SIZE >> block_shift,
		.nlbaf = 1,
		.flbas = 1,
		.dlfeat = NVME_DLFEAT_ZEROS | NVME_DLFEAT_WRITE_ZEROES,
		.lbaf = {{.ms = 8, .lbads = 9}, {.lbads = block_shift}},
	};
	model->disks[id] = model->disks[id] ?: lazy_map(MODEL_DISK_SIZE);
	pthread_mutex_unlock(&model->lock);
}

struct nvme_model *model_create(const char *address)
{
	struct nvme_model *model = zalloc(sizeof(*model));

	pthread_mutex_init(&model->lock, NULL);
	model->address = address;
	model->cap = NVME_PUT(NVME_CAP_MQES, 1023) | NVME_CAP_CQR | NVME_CAP_CSS_NVM;
	model->version = NVME_VERSION(1, 4);
	model->queue_count = MODEL_MAX_QUEUES;
	model->vector_count = MODEL_MAX_QUEUES + 1;
	model->identify = (struct nvme_identify_controller){
		.sn = "one \xff  ",
		.mn = "model",
		.nn = MODEL_NAMESPACES,
		.oaes = NVME_OAES_NAMESPACE_CHANGES,
		.oncs = NVME_ONCS_DATASET | NVME_ONCS_WRITE_ZEROES,
		.vwc = NVME_VWC_PRESENT,
	};
	model->doorbells = lazy_map(DOORBELLS_SIZE);
	model->next_iova = 5 * GiB;
	model_add_namespace(model, 1, 9);
	list_append(&models, &model->listed);
	return model;
}

/* Memory */

static uint64_t page_size(const struct nvme_model *model)
{
	return UINT64_C(4096) << NVME_GET(NVME_CC_MPS, REGISTER(model, CC));
}

static void *reach(const struct nvme_model *model, uint64_t iova, uint64_t length)
{
	for (const struct dma_buffer *map = model->maps; map < model->maps + MODEL_MAX_MAPS; map++)
		if (map->data && range_fits(iova - map->iova, length, map->size))
			return (char *)map->data + (iova - map->iova);
	FAIL("%ju bytes at %#jx are not mapped", (uintmax_t)length, (uintmax_t)iova);
}

static void *reach_pages(const struct nvme_model *model, uint64_t iova, uint64_t length)
{
	CHECK_EQ(iova % page_size(model), 0);
	return reach(model, iova, length);
}

struct transfer {
	char *data;
	uint64_t left;
	bool to_host;
};

static void copy(const struct nvme_model *model, struct transfer *transfer, uint64_t iova,
		 uint64_t room)
{
	uint64_t length = MIN(room, transfer->left);
	char *host = reach(model, iova, length);

	memcpy(transfer->to_host ? host : transfer->data, transfer->to_host ? transfer->data : host,
	       length);
	transfer->data += length;
	transfer->left -= length;
}

static void follow_prps(const struct nvme_model *model, const struct nvme_command *command,
			struct transfer *transfer)
{
	uint64_t page = page_size(model), at = command->prp2;

	CHECK_EQ(command->prp1 % 4, 0);
	copy(model, transfer, command->prp1, page - command->prp1 % page);
	if (transfer->left && transfer->left <= page) {
		CHECK_EQ(at % page, 0);
		copy(model, transfer, at, page);
	}
	while (transfer->left) {
		CHECK_EQ(at % 8, 0);

		uint64_t entry = *(uint64_t *)reach(model, at, 8);

		CHECK_EQ(entry % page, 0);
		at += 8;
		if (at % page == 0 && transfer->left > page)
			at = entry; /* the last in a page leads on to the next list */
		else
			copy(model, transfer, entry, page);
	}
}

static void follow_sgl(const struct nvme_model *model, const struct nvme_sgl *sgl,
		       struct transfer *transfer)
{
	unsigned support = NVME_GET(NVME_SGLS_SUPPORT, model->identify.sgls), count = 1;

	CHECK(support);
	if (sgl->type == NVME_SGL_LAST_SEGMENT) {
		CHECK_EQ(sgl->address % 8 + sgl->length % sizeof(*sgl), 0);
		count = sgl->length / sizeof(*sgl);
		sgl = reach(model, sgl->address, sgl->length);
	}
	for (; count--; sgl++) {
		CHECK_EQ(sgl->type, NVME_SGL_DATA);
		CHECK(sgl->length && sgl->length <= transfer->left);
		CHECK(support == NVME_SGLS_ANY_ALIGNMENT || (sgl->address | sgl->length) % 4 == 0);
		copy(model, transfer, sgl->address, sgl->length);
	}
	CHECK_EQ(transfer->left, 0);
}

static int move(const struct nvme_model *model, const struct nvme_command *command, void *data,
		uint64_t length, bool to_host)
{
	struct transfer transfer = {data, length, to_host};

	CHECK(!model->identify.mdts || length <= page_size(model) << model->identify.mdts);
	CHECK_EQ(command->flags & ~NVME_FLAGS_SGL, 0);
	if (command->flags)
		follow_sgl(model, &command->sgl, &transfer);
	else
		follow_prps(model, command, &transfer);
	return NVME_SUCCESS;
}

/* Queues */

static size_t stride(const struct nvme_model *model)
{
	return 4 << NVME_GET(NVME_CAP_DSTRD, model->cap);
}

static uint32_t doorbell(const struct nvme_model *model, unsigned id, size_t offset)
{
	char *base = model->shadows && id ? model->shadows : (char *)model->doorbells;

	return load_acquire(*(uint32_t *)(base + offset));
}

static void complete(struct nvme_model *model, unsigned id, uint16_t cid, uint16_t status,
		     uint32_t result)
{
	struct model_queue *queue = &model->queues[id];
	struct nvme_completion *entry = &queue->completions[queue->cq_tail];
	unsigned next = (queue->cq_tail + 1) % queue->cq_size;

	/* A host may let it fill, but one that then waited would be waiting for ever. */
	CHECK(next != doorbell(model, id, nvme_cq_doorbell_offset(id, stride(model))));
	entry->result = result;
	entry->sq_head = queue->sq_head;
	entry->sq_id = id;
	entry->cid = cid;
	store_release(entry->status, status << 1 | queue->phase);
	queue->cq_tail = next;
	queue->phase ^= !next;
	queue->interrupt_is_pending |= queue->interrupts && !model->drops_interrupts;
}

static bool awaits_doorbell(const struct nvme_model *model, unsigned id)
{
	const struct model_queue *queue = &model->queues[id];
	unsigned head = doorbell(model, id, nvme_cq_doorbell_offset(id, stride(model)));

	return model->completion_window &&
	       (queue->cq_tail + queue->cq_size - head) % queue->cq_size >=
		       model->completion_window;
}

static void interrupt(struct nvme_model *model, unsigned id)
{
	if (!model->queues[id].interrupt_is_pending || load_once(model->vector_controls[id]) & 1)
		return;
	model->queues[id].interrupt_is_pending = false;
	model->interrupts++;
	CHECK_EQ(eventfd_write(model->vector_fds[id], 1), 0);
}

static void fetch(struct nvme_model *model, unsigned id)
{
	struct model_queue *queue = &model->queues[id];
	size_t offset = nvme_sq_doorbell_offset(id, stride(model));
	uint32_t tail;

	/* With trapped doorbells it sleeps until it is rung, as the event index says. */
	if (!queue->commands || (model->trapped_doorbells && !queue->rung))
		return;
	queue->rung = false;
	while ((tail = doorbell(model, id, offset)) != queue->sq_head) {
		CHECK(tail < queue->sq_size && model->held < MODEL_MAX_PENDING);

		struct model_pending next = {queue->commands[queue->sq_head], id};

		for (unsigned i = 0; i < model->held; i++)
			CHECK(model->pending[i].queue != id ||
			      model->pending[i].command.cid != next.command.cid);
		if (queue->owes_duplicate)
			complete(model, id, queue->last_cid, NVME_SUCCESS, 0);
		queue->owes_duplicate = false;
		model->pending[model->held++] = next;
		model->most_held = MAX(model->most_held, model->held);
		queue->sq_head = (queue->sq_head + 1) % queue->sq_size;
		if (model->shadows && queue->sq_head == tail) {
			store_once(*(uint32_t *)(model->event_indexes + offset), tail);
			full_barrier();
		}
	}
}

/* Admin commands */

static int identify(struct nvme_model *model, const struct nvme_command *command)
{
	uint32_t page[NVME_IDENTIFY_SIZE / 4] = {0}, *next = page;

	switch (command->cdw10) {
	case NVME_IDENTIFY_CONTROLLER:
		return move(model, command, &model->identify, sizeof(page), true);
	case NVME_IDENTIFY_NAMESPACE:
		CHECK(command->nsid && command->nsid <= MODEL_NAMESPACES);
		if (model->identify_status)
			return model->identify_status;
		return move(model, command, &model->namespaces[command->nsid], sizeof(page), true);
	case NVME_IDENTIFY_ACTIVE_NAMESPACES:
		CHECK(model->version >= NVME_VERSION(1, 1));
		for (uint32_t id = command->nsid + 1; id <= MODEL_NAMESPACES; id++)
			if (model->namespaces[id].nsze)
				*next++ = id;
		return move(model, command, page, sizeof(page), true);
	default:
		return NVME_INVALID_FIELD | NVME_STATUS_DNR;
	}
}

static int create_queue(struct nvme_model *model, const struct nvme_command *command)
{
	unsigned id = NVME_GET(NVME_QUEUE_ID, command->cdw10);
	unsigned size = NVME_GET(NVME_QUEUE_SIZE, command->cdw10) + 1;
	struct model_queue *queue = &model->queues[id];

	CHECK(id && id <= model->queue_count && !queue->commands);
	CHECK(size >= 2 && size <= NVME_GET(NVME_CAP_MQES, model->cap) + 1);
	CHECK(command->cdw11 & NVME_QUEUE_CONTIGUOUS);
	if (command->opcode == NVME_ADMIN_CREATE_CQ) {
		bool interrupts = command->cdw11 & NVME_CQ_INTERRUPTS;

		if (interrupts && model->refuses_interrupts)
			return NVME_INVALID_FIELD | NVME_STATUS_DNR;
		CHECK(!interrupts ||
		      (NVME_GET(NVME_CQ_VECTOR, command->cdw11) == id && id < model->vector_count));
		*queue = (struct model_queue){
			.completions = reach_pages(model, command->prp1, size << NVME_CQE_SHIFT),
			.cq_size = size,
			.interrupts = interrupts,
			.phase = 1};
		return NVME_SUCCESS;
	}
	CHECK(queue->completions && NVME_GET(NVME_SQ_CQ_ID, command->cdw11) == id);
	queue->commands = reach_pages(model, command->prp1, size << NVME_SQE_SHIFT);
	queue->sq_size = size;
	return NVME_SUCCESS;
}

/* Ends the held commands of a queue that have this ID, or all of them for -1. */
static void cancel(struct nvme_model *model, unsigned id, int cid, uint16_t status)
{
	for (unsigned i = model->held; i--;) {
		struct model_pending *pending = &model->pending[i];

		if (pending->queue != id || (cid >= 0 && pending->command.cid != cid))
			continue;
		complete(model, id, pending->command.cid, status, 0);
		*pending = model->pending[--model->held];
	}
}

static void take_host_memory(struct nvme_model *model, const struct nvme_command *command)
{
	const struct nvme_identify_controller *id = &model->identify;
	const struct nvme_host_memory_piece *pieces;

	CHECK_EQ(command->cdw11, model->host_memory_bytes ? 0 : NVME_HOST_MEMORY_ENABLE);
	model->host_memory_bytes = 0;
	if (!command->cdw11)
		return;
	CHECK(id->hmpre && command->cdw13 % 16 == 0);
	CHECK(!id->hmmaxd || command->cdw15 <= id->hmmaxd);
	pieces = reach(model, (uint64_t)command->cdw14 << 32 | command->cdw13,
		       command->cdw15 * sizeof(*pieces));
	for (unsigned i = 0; i < command->cdw15; i++) {
		uint64_t size = pieces[i].pages * page_size(model);

		CHECK(size && size >= id->hmminds * 4 * KiB);
		memset(reach_pages(model, pieces[i].address, size), 0xdd, size);
		model->host_memory_bytes += size;
	}
	model->host_memory_pieces = command->cdw15;
	CHECK_EQ(model->host_memory_bytes, command->cdw12 * page_size(model));
	CHECK(model->host_memory_bytes >= id->hmmin * 4 * KiB);
}

static int format(struct nvme_model *model, const struct nvme_command *command)
{
	for (uint32_t id = 1; id <= MODEL_NAMESPACES; id++) {
		struct nvme_identify_namespace *ns = &model->namespaces[id];

		if (!ns->nsze || (command->nsid != id && command->nsid != NVME_ALL_NAMESPACES &&
				  !(model->identify.fna & NVME_FNA_ALL_NAMESPACES)))
			continue;
		ns->flbas = NVME_GET(NVME_FLBAS_INDEX, command->cdw10);
		ns->nsze = MODEL_DISK_SIZE >> ns->lbaf[ns->flbas].lbads;
		memset(model->disks[id], 0, MODEL_DISK_SIZE);
	}
	return NVME_SUCCESS;
}

static int run_admin(struct nvme_model *model, const struct nvme_command *command, uint32_t *result)
{
	uint8_t log[NVME_IDENTIFY_SIZE] = {0};
	unsigned id = NVME_GET(NVME_QUEUE_ID, command->cdw10);

	model->last_admin = *command;
	switch (command->opcode) {
	case NVME_ADMIN_FORMAT:
		return format(model, command);
	case NVME_ADMIN_FIRMWARE_DOWNLOAD:
		CHECK(4 * (command->cdw10 + 1) <= sizeof(model->firmware));
		return move(model, command, model->firmware, 4 * (command->cdw10 + 1), false);
	case NVME_ADMIN_FIRMWARE_COMMIT:
		memcpy(model->identify.fr, model->firmware, sizeof(model->identify.fr));
		return NVME_SUCCESS;
	case NVME_ADMIN_IDENTIFY:
		return identify(model, command);
	case NVME_ADMIN_SET_FEATURES:
		if (command->cdw10 == NVME_FEATURE_HOST_MEMORY)
			take_host_memory(model, command);
		*result = NVME_PUT(NVME_QUEUES_SQ, model->queue_count - 1) |
			  NVME_PUT(NVME_QUEUES_CQ, MODEL_MAX_QUEUES - 1);
		return NVME_SUCCESS;
	case NVME_ADMIN_CREATE_CQ:
	case NVME_ADMIN_CREATE_SQ:
		return create_queue(model, command);
	case NVME_ADMIN_DELETE_SQ:
		cancel(model, id, -1, NVME_ABORTED_SQ_DELETED);
		model->queues[id].commands = NULL;
		return NVME_SUCCESS;
	case NVME_ADMIN_DELETE_CQ:
		CHECK(!model->queues[id].commands);
		model->queues[id].completions = NULL;
		return NVME_SUCCESS;
	case NVME_ADMIN_ABORT:
		model->aborts++;
		if (model->honours_abort) {
			cancel(model, id, NVME_GET(NVME_ABORT_CID, command->cdw10),
			       NVME_ABORT_REQUESTED | NVME_STATUS_DNR);
			model->holds_io = false;
		}
		return NVME_SUCCESS;
	case NVME_ADMIN_ASYNC_EVENT:
		CHECK(model->event_cid < 0);
		model->event_cid = command->cid;
		return DEFERRED;
	case NVME_ADMIN_GET_LOG_PAGE:
		model->event_logs += NVME_GET(NVME_LOG_ID, command->cdw10) != NVME_LOG_HEALTH;
		return move(model, command, log,
			    4 * (NVME_GET(NVME_LOG_DWORDS_LOW, command->cdw10) + 1), true);
	case NVME_ADMIN_DOORBELL_BUFFER:
		CHECK(model->identify.oacs & NVME_OACS_DOORBELL_BUFFER);
		model->shadows = reach_pages(model, command->prp1, page_size(model));
		model->event_indexes = reach_pages(model, command->prp2, page_size(model));
		return NVME_SUCCESS;
	default:
		FAIL("admin opcode %#x", command->opcode);
	}
}

/* I/O commands */

static int run_io(struct nvme_model *model, const struct nvme_command *command)
{
	CHECK(command->nsid && command->nsid <= MODEL_NAMESPACES && command->opcode < 16);

	const struct nvme_identify_namespace *ns = &model->namespaces[command->nsid];
	struct nvme_dataset_range range = {.slba = command->slba,
					   .blocks = NVME_GET(NVME_RW_BLOCKS, command->cdw12) + 1};
	unsigned shift = ns->lbaf[ns->flbas].lbads;

	model->opcodes[command->opcode]++;
	if (model->failures) {
		model->failures--;
		return model->failure_status;
	}
	if (model->busy_us)
		model->busy_until_us = now_us() + model->busy_us;
	model->busy_us = 0;
	if (model->busy_until_us && now_us() < model->busy_until_us)
		return NVME_NAMESPACE_NOT_READY;
	if (!ns->nsze)
		return NVME_INVALID_NAMESPACE | NVME_STATUS_DNR;
	if (command->opcode == NVME_IO_WRITE_ZEROES && model->zeroes_status)
		return model->zeroes_status;
	if (command->opcode == NVME_IO_FLUSH)
		return NVME_SUCCESS;
	if (command->opcode == NVME_IO_DATASET) {
		CHECK(command->cdw10 == 0 && command->cdw11 == NVME_DATASET_DEALLOCATE);
		move(model, command, &range, sizeof(range), false);
	}
	CHECK(range_fits(range.slba, range.blocks, ns->nsze));

	char *data = model->disks[command->nsid] + (range.slba << shift);
	uint64_t length = (uint64_t)range.blocks << shift;

	if (command->opcode == NVME_IO_READ || command->opcode == NVME_IO_WRITE) {
		uint32_t boundary = ns->noiob ?: model->stripe_blocks;

		CHECK(!boundary || range.slba % boundary + range.blocks <= boundary);
		model->fua_writes += !!(command->cdw12 & NVME_RW_FUA);
		return move(model, command, data, length, command->opcode == NVME_IO_READ);
	}
	CHECK(model->identify.oncs &
	      (command->opcode == NVME_IO_DATASET ? NVME_ONCS_DATASET : NVME_ONCS_WRITE_ZEROES));

	bool deallocates = command->cdw12 & NVME_RW_DEALLOCATE;
	bool reads_zeros = NVME_GET(NVME_DLFEAT_READS, ns->dlfeat) == NVME_DLFEAT_ZEROS;

	model->deallocating_zeroes += deallocates;
	memset(data, deallocates && !reads_zeros ? 0xff : 0, length);
	return NVME_SUCCESS;
}

static void step(struct nvme_model *model)
{
	if (model->ready_at_us && now_us() >= model->ready_at_us) {
		REGISTER(model, CSTS) = NVME_CSTS_RDY;
		model->ready_at_us = 0;
	}
	if (REGISTER(model, CSTS) != NVME_CSTS_RDY || model->fatal || model->gone ||
	    model->isolated || model->is_paused || model->link_is_down)
		return;
	for (unsigned id = 0; id <= MODEL_MAX_QUEUES; id++)
		fetch(model, id);
	if (model->event && model->event_cid >= 0) {
		complete(model, 0, model->event_cid, NVME_SUCCESS, model->event);
		model->event = 0;
		model->event_cid = -1;
	}
	if (model->invents_completion)
		complete(model, 1, 0xbaf, NVME_SUCCESS, 0);
	model->invents_completion = false;

	for (unsigned turns = model->held; turns && model->held; turns--) {
		struct model_pending *place = &model->pending[rand_r(&model->seed) % model->held];
		struct model_pending next = *place;
		uint32_t result = 0;

		if (next.queue ? model->holds_io || model->holds_until_reset : model->holds_admin)
			continue;
		if (awaits_doorbell(model, next.queue))
			continue;
		*place = model->pending[--model->held];

		int status = next.queue ? run_io(model, &next.command)
					: run_admin(model, &next.command, &result);

		if (status != DEFERRED)
			complete(model, next.queue, next.command.cid, status, result);
		model->queues[next.queue].owes_duplicate = next.queue && model->completes_twice;
		model->queues[next.queue].last_cid = next.command.cid;
	}
	for (unsigned id = 1; id <= MODEL_MAX_QUEUES; id++)
		interrupt(model, id);
}

static void *run(void *arg)
{
	struct nvme_model *model = arg;

	for (bool is_open = true; is_open; usleep(20)) {
		pthread_mutex_lock(&model->lock);
		is_open = model->is_open;
		step(model);
		pthread_mutex_unlock(&model->lock);
	}
	return NULL;
}

/* Registers */

static void stop(struct nvme_model *model)
{
	memset(model->queues, 0, sizeof(model->queues));
	memset(model->doorbells, 0, DOORBELLS_SIZE);
	model->shadows = NULL;
	model->held = 0;
	model->host_memory_bytes = model->ready_at_us = 0;
	model->fatal = model->holds_until_reset = false;
	REGISTER(model, CSTS) = 0;
}

static void enable(struct nvme_model *model)
{
	uint32_t sizes = REGISTER(model, AQA), config = REGISTER(model, CC);
	struct model_queue *admin = &model->queues[0];
	uint64_t sq, cq;

	CHECK_EQ(REGISTER(model, CSTS), 0);
	CHECK_EQ(NVME_GET(NVME_CC_MPS, config), NVME_GET(NVME_CAP_MPSMIN, model->cap));
	CHECK_EQ(config & ~NVME_CC_MPS, 0x460001);
	memcpy(&sq, &REGISTER(model, ASQ), sizeof(sq));
	memcpy(&cq, &REGISTER(model, ACQ), sizeof(cq));
	admin->sq_size = NVME_GET(NVME_AQA_ASQS, sizes) + 1;
	admin->cq_size = NVME_GET(NVME_AQA_ACQS, sizes) + 1;
	admin->commands = reach_pages(model, sq, admin->sq_size << NVME_SQE_SHIFT);
	admin->completions = reach_pages(model, cq, admin->cq_size << NVME_CQE_SHIFT);
	admin->phase = 1;
	model->event_cid = -1;
	model->enables++;
	model->ready_at_us = model->never_ready ? 0 : now_us() + model->start_us;
}

static void configure(struct nvme_model *model, uint32_t config)
{
	uint32_t old = REGISTER(model, CC);

	REGISTER(model, CC) = config;
	if (config & ~old & NVME_CC_EN) {
		enable(model);
	} else if (old & ~config & NVME_CC_EN && !model->never_stops) {
		stop(model);
		model->blank_reads_left = model->blank_reads;
		model->touchable_at_us = now_us() + model->hands_off_us;
	} else if (config & NVME_CC_SHN && config & NVME_CC_EN) {
		for (unsigned id = 1; id <= MODEL_MAX_QUEUES; id++)
			CHECK(model->holds_admin || !model->queues[id].completions ||
			      NVME_GET(NVME_CC_SHN, config) == NVME_SHN_ABRUPT);
		CHECK(!model->host_memory_bytes ||
		      NVME_GET(NVME_CC_SHN, config) == NVME_SHN_ABRUPT);
		model->shutdowns++;
		REGISTER(model, CSTS) |= NVME_PUT(NVME_CSTS_SHST, NVME_SHST_COMPLETE);
	}
}

/* The transport */

static void unlock(struct nvme_model **model)
{
	pthread_mutex_unlock(&(*model)->lock);
}

static struct nvme_model *lock(struct nvme_link *link)
{
	struct nvme_model *model = container_of(link, struct nvme_model, link);

	pthread_mutex_lock(&model->lock);
	return model;
}

#define LOCKED __attribute__((cleanup(unlock)))

static uint32_t model_read32(struct nvme_link *link, uint32_t offset)
{
	LOCKED struct nvme_model *model = lock(link);

	CHECK(!model->isolated); /* VFIO may answer that with SIGBUS */
	CHECK(now_us() >= model->touchable_at_us);
	/* So that a thread that is starved does not make the controller miss a deadline. */
	step(model);
	memcpy(&REGISTER(model, CAP), &model->cap, sizeof(model->cap));
	REGISTER(model, VS) = model->version;
	REGISTER(model, CRTO) = model->crto;
	if (model->blank_reads_left) {
		model->blank_reads_left--;
		return UINT32_MAX;
	}
	if (model->gone || model->link_is_down)
		return UINT32_MAX;
	return model->registers[offset / 4] |
	       (offset == NVME_REG_CSTS && model->fatal ? NVME_CSTS_CFS : 0) |
	       (offset == NVME_REG_CSTS && model->is_paused ? NVME_CSTS_PP : 0);
}

static void model_write32(struct nvme_link *link, uint32_t offset, uint32_t value)
{
	LOCKED struct nvme_model *model = lock(link);

	CHECK(offset < sizeof(model->registers) && now_us() >= model->touchable_at_us);
	if (model->link_is_down)
		return;
	if (offset == NVME_REG_CC) {
		configure(model, value);
	} else {
		CHECK(!(REGISTER(model, CC) & NVME_CC_EN));
		model->registers[offset / 4] = value;
	}
}

static bool model_ring(struct nvme_link *link, uint32_t offset, uint32_t value)
{
	LOCKED struct nvme_model *model = lock(link);
	size_t index = (offset -= NVME_REG_DOORBELLS) / stride(model);
	bool is_sq = index % 2 == 0;

	CHECK(model->trapped_doorbells && offset % stride(model) == 0);
	/* As a socket that is full now and then. */
	if (is_sq && rand_r(&model->seed) % 4 == 0)
		return false;
	model->doorbells[offset / 4] = value;
	model->queues[index / 2].rung |= is_sq;
	return true;
}

static int model_alloc(struct nvme_link *link, size_t size, enum dma_layout layout,
		       struct dma_buffer *buffer, struct error *err)
{
	LOCKED struct nvme_model *model = lock(link);
	struct dma_buffer *map = model->maps;

	(void)layout;
	if (model->lacks_memory)
		return error_set(err, -ENOMEM, "no memory is left");
	while (map->data)
		CHECK(++map < model->maps + MODEL_MAX_MAPS);
	/* No better aligned than a transport promises. */
	model->next_iova += 4096;
	*buffer = *map =
		(struct dma_buffer){.data = lazy_map(size), .iova = model->next_iova, .size = size};
	model->next_iova += size;
	return 0;
}

static void model_free(struct nvme_link *link, struct dma_buffer *buffer)
{
	LOCKED struct nvme_model *model = lock(link);
	struct dma_buffer *map = model->maps;

	while (map->iova != buffer->iova)
		CHECK(++map < model->maps + MODEL_MAX_MAPS);
	CHECK_EQ(buffer->size, map->size);
	lazy_unmap(map->data, map->size);
	*map = (struct dma_buffer){0};
}

static unsigned model_connect_interrupts(struct nvme_link *link, const int *fds, unsigned count)
{
	LOCKED struct nvme_model *model = lock(link);

	count = MIN(count, model->vector_count);
	memcpy(model->vector_fds, fds, count * sizeof(*fds));
	return count;
}

static volatile uint32_t *model_vector_control(struct nvme_link *link, unsigned vector)
{
	return &container_of(link, struct nvme_model, link)->vector_controls[vector];
}

static void model_isolate(struct nvme_link *link)
{
	LOCKED struct nvme_model *model = lock(link);

	model->isolated = true;
}

static int model_reset(struct nvme_link *link)
{
	LOCKED struct nvme_model *model = lock(link);

	stop(model);
	REGISTER(model, CC) = 0;
	model->isolated = model->never_stops = model->link_is_down = model->is_paused = false;
	model->touchable_at_us = now_us() + model->recovery_us;
	model->outer_resets++;
	return 0;
}

static int model_open(const char *address, struct nvme_link **link, struct error *err)
{
	struct nvme_model *model;

	list_for_each(model, &models, listed) {
		if (strcmp(model->address, address))
			continue;
		model->link = (struct nvme_link){
			.address = model->address,
			.numa_node = -1,
			.removal_fd = -1,
			.error_fd = eventfd(0, EFD_NONBLOCK),
			.vendor_id = model->vendor_id,
			.device_id = model->device_id,
			.doorbells = model->trapped_doorbells ? NULL : model->doorbells,
			.doorbells_size = DOORBELLS_SIZE,
		};
		model->touchable_at_us = now_us() + model->recovery_us;
		model->is_open = true;
		model->isolated = false;
		CHECK_EQ(pthread_create(&model->thread, NULL, run, model), 0);
		*link = &model->link;
		return 0;
	}
	return error_set(err, -ENODEV, "no such model");
}

static void model_close(struct nvme_link *link)
{
	struct nvme_model *model = container_of(link, struct nvme_model, link);

	model_set(model, is_open, false);
	pthread_join(model->thread, NULL);
	close_fd(&link->error_fd);
	CHECK(model->isolated || !(REGISTER(model, CSTS) & NVME_CSTS_RDY));
	for (unsigned i = 0; i < MODEL_MAX_MAPS; i++)
		CHECK(!model->maps[i].data);
}

NVME_TRANSPORT(model, .name = "model", .open = model_open, .close = model_close,
	       .read32 = model_read32, .write32 = model_write32, .ring = model_ring,
	       .alloc = model_alloc, .free = model_free,
	       .connect_interrupts = model_connect_interrupts,
	       .vector_control = model_vector_control, .isolate = model_isolate,
	       .reset = model_reset);
