/*
 * A completion queue and its submission queues on their reactor: fetching, publishing and
 * interrupting, each once a batch.
 *
 * A host with shadow doorbells rings the real one only when it moves a doorbell off the value in
 * the event index. While the queue is polled, the index is kept half a lap away.
 */
#include "internal.h"

#include <penstock/env.h>

#define BATCH 32
#define BATCH_PAGES 512 /* in PRP lists; see VIRTQ_BATCH_DESCRIPTORS */

/* The longest that an interrupt waits for the host to finish with the one before. */
#define INTERRUPT_HOLD_US 50

#define ENTRIES_PER_LINE (CACHE_LINE >> NVME_CQE_SHIFT)

static struct ring_cq *cq_of(struct queue *queue)
{
	return container_of(queue, struct ring_cq, queue);
}

bool rings_sq_set_tail(struct nvme_rings *rings, struct ring *sq, uint32_t tail)
{
	if (unlikely(tail >= sq->size)) {
		nvmet_fail(&rings->controller,
			   "the doorbell of submission queue %u says %u, of %u entries", sq->id,
			   tail, sq->size);
		return false;
	}
	sq->tail = tail;
	return true;
}

bool rings_cq_set_head(struct nvme_rings *rings, struct ring *cq, uint32_t head)
{
	if (unlikely(head >= cq->size ||
		     ring_distance(cq, cq->head, head) > ring_distance(cq, cq->head, cq->tail))) {
		nvmet_fail(&rings->controller,
			   "the doorbell of completion queue %u says %u, which has not been filled",
			   cq->id, head);
		return false;
	}
	cq->head = head;
	return true;
}

static void silence(struct ring *ring, uint32_t doorbell)
{
	ring->silenced_at = doorbell;
	if (ring->event_index)
		store_once(*ring->event_index, (doorbell + ring->size / 2) % ring->size);
}

/* Seldom, since the host reads that line for every ring. An index that asks for a kick stays. */
static void keep_silent(const struct ring_cq *cq, struct ring *ring, uint32_t doorbell)
{
	if (ring_distance(ring, ring->silenced_at, doorbell) > ring->size / 8 &&
	    cq->kicks == RING_KICK_NEVER)
		silence(ring, doorbell);
}

/* Takes back the slots that the host has read. */
static void read_head(struct ring_cq *cq)
{
	uint32_t old = cq->ring.head, head = load_acquire(*cq->ring.doorbell);

	if (head != old && rings_cq_set_head(cq->rings, &cq->ring, head)) {
		cq->room += ring_distance(&cq->ring, old, head);
		keep_silent(cq, &cq->ring, head);
	}
}

static uint32_t sq_waiting(const struct ring_sq *sq)
{
	return ring_distance(&sq->ring, sq->ring.head, sq->ring.tail);
}

static void read_tail(struct ring_sq *sq)
{
	uint32_t tail = load_acquire(*sq->ring.doorbell);

	if (tail != sq->ring.tail && rings_sq_set_tail(sq->cq->rings, &sq->ring, tail))
		keep_silent(sq->cq, &sq->ring, tail);
}

/*
 * A host that has not yet read up to the last interrupt is still in its handler, and will most
 * likely find the new entries too. `last` says that no poll will come to make sure.
 */
static void interrupt_if_needed(struct ring_cq *cq, bool last)
{
	const struct nvme_rings_host *host = cq->rings->host;

	read_head(cq);

	uint32_t unread = ring_distance(&cq->ring, cq->ring.head, cq->ring.tail);

	if (unread > cq->unannounced && !last && reactor_now() < cq->hold_until_ticks)
		return;
	cq->unannounced = 0;
	if (!unread)
		return;
	cq->hold_until_ticks = reactor_now() + env_ticks_from_us(INTERRUPT_HOLD_US);
	host->interrupt(host, cq->vector);
	queue_count(&cq->queue, interrupts, 1);
}

void rings_cq_announce(struct ring_cq *cq)
{
	if (cq->unannounced)
		interrupt_if_needed(cq, true);
}

/* No drain waits for memory that may never return. */
static COLD void withhold(struct ring_cq *cq)
{
	uint32_t count = cq->staged_count - cq->withheld_count;

	cq->withheld_count = cq->staged_count;
	gate_leave(&cq->queue.gate, count);
}

void rings_cq_publish_withheld(struct ring_cq *cq)
{
	if (!cq->is_located || !cq->withheld_count)
		return;
	gate_enter(&cq->queue.gate, cq->withheld_count);
	cq->withheld_count = 0;
	defer(&cq->publish);
}

/* In one burst, since the host may be spinning on the line that is being written. */
void rings_cq_publish(struct deferred *publish)
{
	struct ring_cq *cq = container_of(publish, struct ring_cq, publish);
	uint64_t(*entries)[2] = cq->ring.entries;
	const uint64_t *staged = cq->staged;
	uint32_t count = cq->staged_count, size = cq->ring.size, slot = cq->ring.tail;
	uint64_t phase = cq->phase;

	if (unlikely(!cq->is_located)) {
		withhold(cq);
		return;
	}
	queue_answered(&cq->queue);
	/* First, so that nvme_rings_interrupt_asserted() never sees the host ahead of it. */
	store_once(cq->ring.tail, slot + count - (slot + count >= size ? size : 0));
	for (uint32_t i = 0; i < count; i++) {
		store_once(entries[slot][0], 0);
		store_release(entries[slot][1], staged[i] | phase << 48);
		if (unlikely(++slot == size)) {
			slot = 0;
			phase ^= 1;
		}
	}
	cq->phase = phase;
	cq->staged_count = 0;
	if (cq->interrupts) {
		cq->unannounced += count;
		interrupt_if_needed(cq, !queue_is_polled(&cq->queue));
	}
	gate_leave(&cq->queue.gate, count);
}

/* The dwords of a command that a read or a write uses, each read from the host once. */
static ALWAYS_INLINE struct nvme_command read_command(const volatile struct nvme_command *shared)
{
	return (struct nvme_command){
		.opcode = shared->opcode,
		.flags = shared->flags,
		.cid = shared->cid,
		.nsid = shared->nsid,
		.prp1 = shared->prp1,
		.prp2 = shared->prp2,
		.slba = shared->slba,
		.cdw12 = shared->cdw12,
	};
}

void rings_command_done(struct nvmet_request *request, int status)
{
	rings_complete(container_of(request, struct ring_request, base), status);
}

static __attribute__((noinline)) void start(struct ring_cq *cq, struct ring_request *request,
					    const struct nvme_command *command)
{
	struct bdev_io *io = &request->base.io;
	uint64_t length;
	int status = nvmet_io_check(&cq->commands, command, &length);

	if (!status && length)
		status = rings_request_map(request, command, length);
	/* A list is a page at most, so its buffers are not in the overflow that it is copied to. */
	if (!status && length && command->opcode == NVME_IO_DATASET) {
		void *ranges = rings_overflow_of(request)->ranges;

		iov_gather(io->iov, io->iov_count, 0, ranges, length);
		request->short_iov[0] = (struct iovec){ranges, length};
	}
	/* Part of the command, or of a list, may then have been read as zeros. */
	if (!status && peer_is_lost(cq->rings->host->memory->peer))
		status = NVME_DATA_TRANSFER_ERROR;
	if (status)
		rings_complete(request, status);
	else
		nvmet_io_start(&cq->commands, &request->base, command);
}

/* The queue's namespaces stay as they are until all its requests have ended. */
static COLD void plain_failed(struct ring_request *request, int status)
{
	struct nvmet_queue *commands = &request->sq->cq->commands;

	request->base.queue = commands;
	request->base.desc = commands->paths[request->base.nsid - 1].desc;
	nvmet_io_done(&request->base.io, status);
}

static void plain_done(struct bdev_io *io, int status)
{
	struct ring_request *request = container_of(io, struct ring_request, base.io);

	if (likely(!status))
		rings_complete(request, NVME_SUCCESS);
	else
		plain_failed(request, status);
}

/* A read or a write of one piece of memory. Nothing here branches on which, since hosts mix them.
 */
static ALWAYS_INLINE bool start_plain(struct ring_cq *cq, struct ring_request *request,
				      const struct nvme_command *command)
{
	_Static_assert(NVME_IO_READ - NVME_IO_WRITE == BDEV_WRITE && !BDEV_READ,
		       "one gives the other");
	uint32_t op = NVME_IO_READ - command->opcode, index = command->nsid - 1;

	if (unlikely(op > BDEV_WRITE || index >= cq->commands.path_count ||
		     (command->flags | cq->commands.write_flags | command->cdw12 >> 16)))
		return false;

	const struct nvmet_path *path = &cq->commands.paths[index];
	uint64_t length = (uint64_t)(command->cdw12 + 1) << path->block_shift;
	uint64_t offset = command->prp1 % RING_PAGE_SIZE, end = offset + length;
	void *data = guest_region_translate(&cq->window, command->prp1, length);

	if (unlikely(!path->desc || !data || offset % sizeof(uint32_t)))
		return false;
	if (end > RING_PAGE_SIZE &&
	    (end > 2 * RING_PAGE_SIZE || command->prp2 != command->prp1 - offset + RING_PAGE_SIZE))
		return false;

	struct bdev_io *io = &request->base.io;

	request->base.nsid = command->nsid;
	request->short_iov[0] = (struct iovec){data, length};
	io->op = op;
	io->flags = 0;
	io->iov_count = 1;
	io->offset = request->base.offset = nvmet_block_offset(path->block_shift, command->slba);
	io->length = length;
	io->iov = request->short_iov;
	io->done = plain_done;
	bdev_submit(bdev_channel(path->desc), io);
	return true;
}

/* Starts the cache misses of a whole batch at once. */
static void prefetch_batch(const struct ring_cq *cq, const struct nvme_command *commands,
			   unsigned count)
{
	const struct nvme_completion *completions = cq->ring.entries;
	uint32_t first = cq->ring.tail, end = MIN(first + count, cq->ring.size);

	for (unsigned i = 0; i < count; i++)
		prefetch_for_read(&commands[i]);
	/* Not the first line, which a host that polls would take straight back. */
	for (uint32_t slot = (first | (ENTRIES_PER_LINE - 1)) + 1; slot < end;
	     slot += ENTRIES_PER_LINE)
		prefetch_for_write(&completions[slot]);
}

/*
 * Starts the misses on the commands' PRP lists, and returns how many of the commands make a batch.
 * What it reads of them is only a hint. A queue whose commands have no lists stops paying for this.
 */
static __attribute__((noinline)) unsigned
prefetch_lists(struct ring_cq *cq, const volatile struct nvme_command *commands, unsigned count)
{
	uint64_t budget = BATCH_PAGES;
	unsigned seen = 0;

	while (seen < count && budget) {
		const volatile struct nvme_command *command = &commands[seen++];
		uint32_t index = command->nsid - 1;
		uint64_t blocks = NVME_GET(NVME_RW_BLOCKS, command->cdw12) + 1;
		uint64_t length = index < cq->commands.path_count
					  ? blocks << cq->commands.paths[index].block_shift
					  : 0;

		if (length <= 2 * RING_PAGE_SIZE)
			continue;

		uint64_t pages = MIN(length / RING_PAGE_SIZE, budget);

		prefetch_range(guest_region_guess(&cq->window, command->prp2),
			       pages * sizeof(uint64_t));
		budget -= pages;
	}
	cq->expects_lists = budget < BATCH_PAGES;
	return seen;
}

/* Doorbells are on a line that the host keeps taking back, so they are read only in need. */
static unsigned serve_batch(struct ring_cq *cq, struct ring_sq *sq)
{
	if (sq->ring.head == sq->ring.tail)
		read_tail(sq);

	uint32_t head = sq->ring.head;
	unsigned count = MIN(MIN(sq_waiting(sq), sq->ring.size - head), BATCH);

	/* Well before the room runs out, so that the host does not reach the event index. */
	if (count && cq->room < count + cq->ring.size / 4 * 3)
		read_head(cq);
	count = MIN(count, cq->room);
	if (!count)
		return 0;

	const struct nvme_command *commands = (const struct nvme_command *)sq->ring.entries + head;
	const struct peer *peer = cq->rings->host->memory->peer;

	prefetch_batch(cq, commands, count);
	if (unlikely(cq->expects_lists))
		count = prefetch_lists(cq, commands, count);
	cq->room -= count;
	gate_enter(&cq->queue.gate, count);
	/* Completions carry this to the host, but none is published before the loop has ended. */
	sq->ring.head = head + count == sq->ring.size ? 0 : head + count;

	for (unsigned i = 0; i < count; i++) {
		struct nvme_command command = read_command(&commands[i]);
		struct ring_request *request = pool_get(&cq->pool);

		request->sq = sq;
		request->cid = command.cid;
		if (peer_is_lost(peer) || unlikely(!start_plain(cq, request, &command))) {
			struct nvme_command copy = command; /* lets `command` stay in registers */

			start(cq, request, &copy);
		}
	}
	return count;
}

static unsigned poll_queue(struct queue *queue)
{
	struct ring_cq *cq = cq_of(queue);
	struct ring_sq *sq;
	unsigned count = 0;

	if (unlikely(load_once(cq->rings->controller.failed) | !cq->is_located))
		return 0;
	list_for_each(sq, &cq->sqs, link)
		count += serve_batch(cq, sq);
	/* Where slots are short, the submission queues take turns at being first. */
	if (unlikely(!cq->room && count)) {
		struct list *first = cq->sqs.next;

		list_remove(first);
		list_append(&cq->sqs, first);
	}
	if (!count && cq->unannounced)
		interrupt_if_needed(cq, false);
	return count;
}

static bool has_commands(struct ring_cq *cq)
{
	struct ring_sq *sq;
	bool found = false;

	list_for_each(sq, &cq->sqs, link) {
		read_tail(sq);
		found |= sq_waiting(sq) > 0;
	}
	return found;
}

/* With commands waiting, what the queue lacks is slots, which the other doorbell gives back. */
static bool enable_kicks(struct queue *queue)
{
	struct ring_cq *cq = cq_of(queue);
	struct ring_sq *sq;

	if (!cq->is_located)
		return false;
	rings_cq_announce(cq);

	bool starved = has_commands(cq);

	store_once(cq->kicks, starved ? RING_KICK_ON_CQ : RING_KICK_ON_SQ);
	if (cq->ring.event_index && starved)
		store_once(*cq->ring.event_index, cq->ring.head);
	else if (cq->ring.event_index)
		list_for_each(sq, &cq->sqs, link)
			store_once(*sq->ring.event_index, sq->ring.tail);
	full_barrier();
	if (starved)
		read_head(cq);
	return (starved ? cq->room > 0 : has_commands(cq)) &&
	       !load_once(cq->rings->controller.failed);
}

static void disable_kicks(struct queue *queue)
{
	struct ring_cq *cq = cq_of(queue);
	struct ring_sq *sq;

	store_once(cq->kicks, RING_KICK_NEVER);
	if (!cq->is_located)
		return;
	silence(&cq->ring, cq->ring.head);
	list_for_each(sq, &cq->sqs, link)
		silence(&sq->ring, sq->ring.tail);
}

static void attach(struct queue *queue)
{
	rings_cq_publish_withheld(cq_of(queue));
}

static void detach(struct queue *queue)
{
	rings_cq_announce(cq_of(queue));
}

const struct queue_ops rings_queue_ops = {
	.attach = attach,
	.poll = poll_queue,
	.enable_kicks = enable_kicks,
	.disable_kicks = disable_kicks,
	.detach = detach,
};
