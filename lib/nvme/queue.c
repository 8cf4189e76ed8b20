/*
 * A submission queue and its completion queue: the data path.
 *
 * No more commands are outstanding than the submission queue holds, so its head is never needed.
 * The completion queue's doorbell is rung after each batch, which is all that drives are tested
 * with. Some complete a command twice, so that queue is larger where the controller allows, and a
 * command's ID holds a generation that tells it from the earlier commands in its slot.
 */
#include "internal.h"

#include <string.h>

#define MAX_DEPTH 16383

struct memory memory_of(const struct nvme_controller *controller, struct dma_buffer whole)
{
	size_t lead = -whole.iova & (controller->info.page_size - 1);

	return (struct memory){(char *)whole.data + lead, whole.iova + lead, whole};
}

int memory_alloc(struct nvme_controller *controller, size_t size, struct memory *memory,
		 struct error *err)
{
	size_t page_size = controller->info.page_size;
	struct dma_buffer whole = {0};
	int status = nvme_alloc(controller, size + page_size - NVME_MIN_PAGE_SIZE, DMA_CONTIGUOUS,
				&whole, err);

	if (!status)
		*memory = memory_of(controller, whole);
	return status;
}

void memory_free(struct nvme_controller *controller, struct memory *memory)
{
	nvme_free(controller, &memory->whole);
	*memory = (struct memory){0};
}

uint64_t queue_iova(const struct nvme_queue *queue, const void *ring)
{
	return queue->memory.iova + ((const char *)ring - queue->memory.data);
}

/* Offsets in a queue's memory. A successor finds its queues by this too, so it must not change. */
struct layout {
	size_t completions, zero_page, lists, end;
};

static struct layout layout_of(const struct nvme_controller *controller, uint16_t id,
			       unsigned sq_size, unsigned cq_size)
{
	uint32_t page_size = controller->info.page_size;
	struct layout at = {.completions =
				    round_up(sq_size * sizeof(struct nvme_command), page_size)};

	at.zero_page =
		at.completions + round_up(cq_size * sizeof(struct nvme_completion), page_size);
	at.lists = at.zero_page + (id ? page_size : 0);
	at.end = at.lists + (id ? (size_t)(sq_size - 1) * LIST_SIZE : 0);
	return at;
}

struct nvme_queue *queue_lay_out(struct nvme_controller *controller, uint16_t id, unsigned sq_size,
				 unsigned cq_size, struct memory memory)
{
	struct layout at = layout_of(controller, id, sq_size, cq_size);
	unsigned depth = sq_size - 1;

	if (!range_fits(memory.iova - memory.whole.iova, at.end, memory.whole.size))
		return NULL;

	/* Slots from `depth` on stay free. There is always one, so no ID is 0xffff, or none. */
	unsigned slot_mask = UINT32_MAX >> __builtin_clz(depth);
	struct nvme_queue *queue = zalloc_aligned(sizeof(*queue));

	*queue = (struct nvme_queue){
		.commands = (struct nvme_command *)memory.data,
		.completions = (struct nvme_completion *)(memory.data + at.completions),
		.lists = memory.data + at.lists,
		.lists_iova = memory.iova + at.lists,
		.zero_page_iova = memory.iova + at.zero_page,
		.sq_size = sq_size,
		.cq_size = cq_size,
		.depth = depth,
		.free_cids = zalloc_aligned(depth * sizeof(queue->free_cids[0])),
		.slots = zalloc_aligned((slot_mask + 1) * sizeof(queue->slots[0])),
		.slot_mask = slot_mask,
		.page_size = controller->info.page_size,
		.interrupt_fd = -1,
		.id = id,
		.sgl_support = NVME_GET(NVME_SGLS_SUPPORT, controller->info.identify.sgls),
		.controller = controller,
		.memory = memory,
	};
	while (depth)
		queue->free_cids[queue->free_count++] = --depth;
	return queue;
}

int queue_alloc(struct nvme_controller *controller, uint16_t id, unsigned depth,
		struct nvme_queue **made, struct error *err)
{
	/* MQES is for I/O queues alone. */
	unsigned most = id ? NVME_GET(NVME_CAP_MQES, controller->cap) + 1 : 4096;
	unsigned sq_size = MIN(MIN(depth, MAX_DEPTH) + 1, most), cq_size = MIN(2 * sq_size, most);
	struct memory memory = {0};
	int status = memory_alloc(controller, layout_of(controller, id, sq_size, cq_size).end,
				  &memory, err);

	if (!status)
		*made = queue_lay_out(controller, id, sq_size, cq_size, memory);
	return status;
}

void queue_free(struct nvme_queue *queue)
{
	memory_free(queue->controller, &queue->memory);
	free(queue->free_cids);
	free(queue->slots);
	free(queue);
}

static struct doorbell doorbell_at(const struct nvme_link *link, size_t offset)
{
	return (struct doorbell){
		.mapped = link->doorbells ? (uint32_t *)((char *)link->doorbells + offset) : NULL,
		.offset = offset,
	};
}

void queue_find_doorbells(struct nvme_queue *queue)
{
	const struct nvme_link *link = queue->controller->link;
	size_t stride = doorbell_stride(queue->controller);

	queue->sq_doorbell = doorbell_at(link, nvme_sq_doorbell_offset(queue->id, stride));
	queue->cq_doorbell = doorbell_at(link, nvme_cq_doorbell_offset(queue->id, stride));
}

void queue_rewind(struct nvme_queue *queue)
{
	memset(queue->completions, 0, queue->cq_size * sizeof(queue->completions[0]));
	queue->sq_tail = queue->cq_head = 0;
	queue->phase = 1;
	queue_find_doorbells(queue);
}

static void find_shadow(const struct nvme_controller *controller, struct doorbell *doorbell)
{
	char *shadow = controller->shadows.data + doorbell->offset;

	doorbell->shadow = (uint32_t *)shadow;
	doorbell->event = (uint32_t *)(shadow + controller->info.page_size);
}

void queue_find_shadows(struct nvme_queue *queue)
{
	find_shadow(queue->controller, &queue->sq_doorbell);
	find_shadow(queue->controller, &queue->cq_doorbell);
}

void queue_use_shadows(struct nvme_queue *queue)
{
	queue_find_shadows(queue);
	store_once(*queue->sq_doorbell.shadow, queue->sq_doorbell.value);
	store_once(*queue->cq_doorbell.shadow, queue->cq_doorbell.value);
}

static void ring_by_transport(const struct nvme_queue *queue, struct doorbell *doorbell)
{
	struct nvme_link *link = queue->controller->link;

	doorbell->owed = !link->transport->ring(link, NVME_REG_DOORBELLS + doorbell->offset,
						doorbell->value);
}

static ALWAYS_INLINE void ring(struct nvme_queue *queue, struct doorbell *doorbell, uint16_t value)
{
	uint16_t old = doorbell->value;

	doorbell->value = value;
	dma_write_barrier();
	if (doorbell->shadow) {
		store_once(*doorbell->shadow, value);
		full_barrier();
		/* Controllers differ on whether they watch the admin queue's, so it gets both. */
		if ((uint16_t)(value - load_once(*doorbell->event) - 1) >=
			    (uint16_t)(value - old) &&
		    queue->id)
			return;
	}
	queue->stats.doorbells++;
	if (likely(doorbell->mapped))
		*doorbell->mapped = value;
	else
		ring_by_transport(queue, doorbell);
}

void nvme_queue_ring(struct nvme_queue *queue)
{
	if (queue->sq_tail != queue->sq_doorbell.value)
		ring(queue, &queue->sq_doorbell, queue->sq_tail);
}

/* A command is built in place, with the ID that it will have, and then committed. */

static uint16_t next_cid(const struct nvme_queue *queue)
{
	return queue->free_cids[queue->free_count - 1];
}

static void *next_list(const struct nvme_queue *queue, uint64_t *iova)
{
	size_t offset = (size_t)(next_cid(queue) & queue->slot_mask) * LIST_SIZE;

	*iova = queue->lists_iova + offset;
	return queue->lists + offset;
}

static ALWAYS_INLINE void commit(struct nvme_queue *queue, void *tag)
{
	uint16_t cid = queue->free_cids[--queue->free_count];
	struct slot *slot = &queue->slots[cid & queue->slot_mask];

	queue->commands[queue->sq_tail].cid = cid;
	slot->tag = tag;
	slot->cid = cid;
	slot->age = 0;
	if (++queue->sq_tail == queue->sq_size)
		queue->sq_tail = 0;
}

int queue_command(struct nvme_queue *queue, const struct nvme_command *command, void *tag)
{
	if (!queue->free_count)
		return -EAGAIN;
	queue->commands[queue->sq_tail] = *command;
	commit(queue, tag);
	return 0;
}

/* PRPs name whole pages: only the first may begin late, by whole dwords, and the last end early. */
static bool describe_by_prps(const struct nvme_queue *queue, struct nvme_command *command,
			     const struct dma_segment *segments, unsigned count)
{
	uint64_t page_size = queue->page_size, mask = page_size - 1, list_iova;
	uint64_t *list = next_list(queue, &list_iova);
	unsigned used = 0;

	if (segments[0].iova & 3)
		return false;
	for (unsigned i = 0; i < count; i++) {
		uint64_t start = segments[i].iova, end = start + segments[i].length;

		if ((i && start & mask) || (i + 1 < count && end & mask))
			return false;
		for (uint64_t page = i ? start : (start | mask) + 1; page < end;
		     page += page_size) {
			if (used == MAX_PRP_ENTRIES)
				return false;
			list[used++] = page;
		}
	}
	command->prp1 = segments[0].iova;
	command->prp2 = used > 1 ? list_iova : used ? list[0] : 0;
	return true;
}

static bool describe_by_sgl(const struct nvme_queue *queue, struct nvme_command *command,
			    const struct dma_segment *segments, unsigned count)
{
	uint64_t list_iova, bits = 0;
	struct nvme_sgl *list = next_list(queue, &list_iova);

	if (queue->sgl_support == NVME_SGLS_NONE || count > MAX_SGL_ENTRIES)
		return false;
	for (unsigned i = 0; i < count; i++) {
		list[i] = (struct nvme_sgl){.address = segments[i].iova,
					    .length = segments[i].length,
					    .type = NVME_SGL_DATA};
		bits |= segments[i].iova | segments[i].length;
	}
	if (bits & 3 && queue->sgl_support != NVME_SGLS_ANY_ALIGNMENT)
		return false;
	command->flags = NVME_FLAGS_SGL;
	command->sgl = count == 1 ? list[0]
				  : (struct nvme_sgl){.address = list_iova,
						      .length = count * sizeof(*list),
						      .type = NVME_SGL_LAST_SEGMENT};
	return true;
}

/* PRPs come first: every drive has them, and they are what drives are most tested with. */
static __attribute__((noinline)) int commit_scattered(struct nvme_queue *queue,
						      const struct dma_segment *segments,
						      unsigned count, void *tag)
{
	struct nvme_command *command = &queue->commands[queue->sq_tail];

	if (describe_by_prps(queue, command, segments, count))
		queue->stats.prp_transfers++;
	else if (describe_by_sgl(queue, command, segments, count))
		queue->stats.sgl_transfers++;
	else
		return -EFAULT;
	commit(queue, tag);
	return 0;
}

int nvme_queue_transfer(struct nvme_queue *queue, uint8_t opcode, uint32_t nsid, uint64_t lba,
			uint32_t blocks, uint32_t flags, const struct dma_segment *segments,
			unsigned count, void *tag)
{
	uint64_t iova = segments[0].iova;

	if (unlikely(!queue->free_count))
		return -EAGAIN;
	queue->commands[queue->sq_tail] = (struct nvme_command){.opcode = opcode,
								.nsid = nsid,
								.prp1 = iova,
								.slba = lba,
								.cdw12 = (blocks - 1) | flags};
	if (count > 1 || iova & 3 ||
	    (iova & (queue->page_size - 1)) + segments[0].length > queue->page_size)
		return commit_scattered(queue, segments, count, tag);
	queue->stats.prp_transfers++;
	commit(queue, tag);
	return 0;
}

int nvme_queue_flush(struct nvme_queue *queue, uint32_t nsid, void *tag)
{
	return queue_command(queue, &(struct nvme_command){.opcode = NVME_IO_FLUSH, .nsid = nsid},
			     tag);
}

int nvme_queue_deallocate(struct nvme_queue *queue, uint32_t nsid, uint64_t lba, uint32_t blocks,
			  void *tag)
{
	struct nvme_command command = {
		.opcode = NVME_IO_DATASET, .nsid = nsid, .cdw11 = NVME_DATASET_DEALLOCATE};

	if (!queue->free_count)
		return -EAGAIN;

	struct nvme_dataset_range *range = next_list(queue, &command.prp1);

	/* Some drives read a whole list, whatever the count says. */
	memset(range, 0, LIST_SIZE);
	*range = (struct nvme_dataset_range){.blocks = blocks, .slba = lba};
	return queue_command(queue, &command, tag);
}

int nvme_queue_write_zeroes(struct nvme_queue *queue, uint32_t nsid, uint64_t lba, uint32_t blocks,
			    uint32_t flags, void *tag)
{
	struct nvme_command command = {.opcode = NVME_IO_WRITE_ZEROES,
				       .nsid = nsid,
				       .slba = lba,
				       .cdw12 = (blocks - 1) | flags};

	return queue_command(queue, &command, tag);
}

int nvme_queue_write_zero_pages(struct nvme_queue *queue, uint32_t nsid, uint64_t lba,
				uint32_t blocks, uint32_t length, void *tag)
{
	struct dma_segment segments[NVME_MAX_SEGMENTS];
	unsigned count = 0;

	do {
		segments[count] =
			(struct dma_segment){queue->zero_page_iova, MIN(length, queue->page_size)};
		length -= segments[count++].length;
	} while (length);
	return nvme_queue_transfer(queue, NVME_IO_WRITE, nsid, lba, blocks, 0, segments, count,
				   tag);
}

static void *release(struct nvme_queue *queue, struct slot *slot)
{
	void *tag = slot->tag;

	slot->tag = NULL;
	queue->free_cids[queue->free_count++] = slot->cid + queue->slot_mask + 1;
	return tag;
}

/* For a completion that ends no command. Returns whether those that follow can be believed. */
static COLD bool pass_over(struct nvme_queue *queue, uint16_t cid, unsigned passed)
{
	if ((cid & queue->slot_mask) >= queue->depth || passed > queue->cq_size) {
		store_once(queue->controller->fault,
			   "it completed a command that it was not given");
		return false;
	}
	queue->stats.duplicates++;
	store_once(queue->controller->saw_duplicate, true);
	return true;
}

static ALWAYS_INLINE uint16_t status_of(uint16_t word)
{
	word >>= 1;
	return unlikely(word & NVME_STATUS_CODE) ? word & (NVME_STATUS_CODE | NVME_STATUS_DNR) : 0;
}

/* It works on copies of the queue's fields, which each store would otherwise have it load again. */
static unsigned take_completions(struct nvme_queue *queue, struct nvme_result *results,
				 unsigned max)
{
	const struct nvme_completion *entry = queue->completions + queue->cq_head;
	const struct nvme_completion *end = queue->completions + queue->cq_size;
	uint16_t *free_cid = queue->free_cids + queue->free_count;
	unsigned mask = queue->slot_mask, phase = queue->phase, passed = 0;
	struct nvme_result *result = results, *last = results + max;
	struct slot *slots = queue->slots;

	while (result < last) {
		uint16_t status = load_once(entry->status);

		if ((status ^ phase) & 1)
			break;
		dma_read_barrier();

		uint16_t cid = load_once(entry->cid);
		struct slot *slot = &slots[cid & mask];

		if (likely(slot->cid == cid && slot->tag)) {
			*result++ =
				(struct nvme_result){slot->tag, entry->result, status_of(status)};
			slot->tag = NULL;
			*free_cid++ = cid + mask + 1;
		} else if (!pass_over(queue, cid, ++passed)) {
			break;
		}
		if (unlikely(++entry == end)) {
			entry = queue->completions;
			phase ^= 1;
		}
	}
	queue->cq_head = entry - queue->completions;
	queue->phase = phase;
	queue->free_count = free_cid - queue->free_cids;
	if (queue->cq_head != queue->cq_doorbell.value)
		ring(queue, &queue->cq_doorbell, queue->cq_head);
	return result - results;
}

unsigned nvme_queue_reap(struct nvme_queue *queue, struct nvme_result *results, unsigned max)
{
	if (unlikely(queue->sq_doorbell.owed))
		ring_by_transport(queue, &queue->sq_doorbell);
	if (unlikely(queue->cq_doorbell.owed))
		ring_by_transport(queue, &queue->cq_doorbell);
	if ((load_once(queue->completions[queue->cq_head].status) ^ queue->phase) & 1)
		return 0;
	return take_completions(queue, results, max);
}

bool nvme_queue_arm(struct nvme_queue *queue)
{
	bool was_masked = queue->is_masked;

	if (was_masked)
		store_once(*queue->vector_control, queue->unmasked);
	queue->is_masked = false;
	return !was_masked;
}

void nvme_queue_disarm(struct nvme_queue *queue)
{
	if (queue->is_masked || !queue->vector_control)
		return;
	store_once(*queue->vector_control, queue->unmasked | VECTOR_MASKED);
	queue->is_masked = true;
}

/* Only a reap rings a doorbell that is owed, and until then no interrupt may come. */
int nvme_queue_interrupt_fd(const struct nvme_queue *queue)
{
	return queue->sq_doorbell.owed || queue->cq_doorbell.owed ? -1 : queue->interrupt_fd;
}

unsigned nvme_queue_age(struct nvme_queue *queue, uint16_t *oldest_cid)
{
	unsigned oldest = 0;

	for (struct slot *slot = queue->slots; slot < queue->slots + queue->depth; slot++) {
		if (!slot->tag)
			continue;
		slot->age += slot->age < UINT8_MAX;
		if (slot->age > oldest) {
			oldest = slot->age;
			*oldest_cid = slot->cid;
		}
	}
	return oldest;
}

void *nvme_queue_reclaim(struct nvme_queue *queue)
{
	for (struct slot *slot = queue->slots; slot < queue->slots + queue->depth; slot++) {
		void *tag = slot->tag ? release(queue, slot) : NULL;

		if (tag && tag != &command_tag)
			return tag;
	}
	return NULL;
}

unsigned nvme_queue_depth(const struct nvme_queue *queue)
{
	return queue->depth;
}

unsigned nvme_queue_outstanding(const struct nvme_queue *queue)
{
	return queue->depth - queue->free_count;
}

struct nvme_queue_stats nvme_queue_stats(const struct nvme_queue *queue)
{
	return queue->stats;
}
