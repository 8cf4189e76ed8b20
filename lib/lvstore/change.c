/*
 * One change of a map: a fill, which writes whole granules to a cluster of the volume's own, or an
 * erasure, which makes granules read as zeros. On the mapper's reactor.
 *
 * A change claims its granules until the map shows it. Nobody can write them in place meanwhile,
 * since they are not the volume's own, and no count of references falls while a change is under
 * way.
 *
 * The base may lose a fill's data and keep its record. What a volume would then read decides how
 * the fill is recorded:
 *
 *  - Zeros, where it read zeros before. That is harmless, so the record stands alone.
 *  - Zeros, where it had data. The record counts only once it is committed.
 *  - Anything else, since the place is not known to be zero. The base is flushed before the record.
 */
#include "mapper.h"

#include <penstock/guest_memory.h>
#include <string.h>

#define NODES_PER_CHANGE 2
#define MAX_CLUSTER_TO_CLEAN (16 * MiB)

static struct claim **find_claim(struct mapper *mapper, const struct lvol *volume, uint32_t cluster)
{
	struct claim **place =
		&mapper->buckets[(volume->state.head.id * 97 + cluster) % CLAIM_BUCKETS];

	while (*place && ((*place)->volume != volume || (*place)->cluster != cluster))
		place = &(*place)->next;
	return place;
}

void change_drop_claim(struct change *change)
{
	struct mapper *mapper = change->mapper;
	struct lvstore *store = mapper->store;
	struct claim *claim = change->claim;

	change->claim = NULL;
	claim->busy &= ~change->busy;
	mapper_requeue(mapper, &claim->waiting);
	if (claim->busy)
		return;
	/* No fill of a new cluster has come to be mapped. */
	if (claim->target && !store->arena->cluster_refs[claim->target])
		space_give_back(store, claim->target, false);
	*find_claim(mapper, claim->volume, claim->cluster) = claim->next;
	pool_put(&mapper->claim_pool, claim);
}

/* One that was abandoned may end while a fiber is the writer. */
void change_end(struct change *change, int status)
{
	struct mapper *mapper = change->mapper;
	struct bdev_io *request = change->request;
	bool was_abandoned = !change->claim;

	if (!was_abandoned) {
		if (status && is_cluster(change->record.source))
			space_soil(mapper->store, change->record.source);
		mapper->fullness.has_filled |= !status && is_cluster(change->record.source);
		change_drop_claim(change);
	}
	pool_put(&mapper->change_pool, change);
	mapper_note_change_ended(mapper, disk_channel_of(request->hop.channel)->volume,
				 was_abandoned);
	if (status == -EAGAIN)
		bdev_io_list_append(&mapper->waiting, request);
	else if (status == -ENOSPC && chores_will_free_space(mapper))
		bdev_io_list_append(&mapper->starved, request);
	else
		bdev_hop_complete(request, status);
}

static void await_journal(struct change *change)
{
	struct mapper *mapper = change->mapper;

	change->next = mapper->ready;
	mapper->ready = change;
	defer(&mapper->turn);
}

/* Filling. Only the first and the last granule can be covered in part; each has a buffer. */

static char *buffer_of(const struct change *change, unsigned granule)
{
	struct mapper *mapper = change->mapper;
	size_t index = 2 * (change - mapper->changes) + (granule != lowest_bit(change->touched));

	return mapper->buffers + index * mapper->store->granule_size;
}

static void data_written(struct bdev_io *io, int status)
{
	struct change *change = container_of(io, struct change, io);

	if (status)
		change_end(change, status);
	else
		await_journal(change);
}

/* Lays the request's part over a granule's old data, and returns its length or an error. */
static int overlay(struct change *change, unsigned granule)
{
	const struct lvstore *store = change->mapper->store;
	const struct bdev_io *request = change->request;
	uint32_t offset = request->offset & (store->cluster_size - 1);
	uint32_t granule_start = granule << store->granule_shift,
		 start = MAX(offset, granule_start);
	uint32_t length =
		MIN(offset + request->length, granule_start + store->granule_size) - start;
	char *to = buffer_of(change, granule) + (start - granule_start);

	if (request->op != BDEV_WRITE)
		memset(to, 0, length);
	else if (peer_buffers_gather(request->iov, request->iov_count, start - offset, to, length))
		return -EIO;
	return length;
}

static void write_data(struct change *change)
{
	const struct lvstore *store = change->mapper->store;
	const struct bdev_io *request = change->request;
	unsigned first = lowest_bit(change->touched), last = 63 - __builtin_clzll(change->touched);
	bool pad_first = change->padded & BIT(first);
	bool pad_last = last != first && change->padded & BIT(last);
	int head = pad_first ? overlay(change, first) : 0;
	int tail = pad_last ? overlay(change, last) : 0;
	uint64_t offset = request->offset & (store->cluster_size - 1);
	uint64_t middle = request->length - head - tail;
	unsigned count = 0;

	if (head < 0 || tail < 0) {
		change_end(change, -EIO);
		return;
	}
	if (pad_first)
		change->iov[count++] =
			(struct iovec){buffer_of(change, first), store->granule_size};
	if (middle)
		count += iov_slice(request->iov, request->iov_count, head, middle,
				   change->iov + count);
	if (pad_last)
		change->iov[count++] = (struct iovec){buffer_of(change, last), store->granule_size};
	change->io = (struct bdev_io){
		.op = BDEV_WRITE,
		.offset = cluster_offset(store, change->record.source) +
			  (pad_first ? first << store->granule_shift : offset),
		.length = middle + (uint64_t)(pad_first + pad_last) * store->granule_size,
		.iov = change->iov,
		.iov_count = count,
		.done = data_written,
	};
	bdev_submit_for(bdev_channel(store->base), &change->io, change->request);
}

static void read_old_data(struct bdev_io *io, int status)
{
	struct change *change = container_of(io, struct change, io);
	const struct lvstore *store = change->mapper->store;
	uint32_t cluster = change->record.cluster;

	change->reads_image = false;
	if (status || !change->claim) {
		change_end(change, change->claim ? status : -EAGAIN);
		return;
	}

	const struct lvol *volume = change->claim->volume;

	while (change->to_merge) {
		unsigned granule = lowest_bit(change->to_merge);
		uint32_t entry = place_of(store->arena, volume, cluster).entry;
		uint32_t source = source_at(store->arena, entry, granule);
		bool stored = is_cluster(source);
		uint64_t offset = (stored ? cluster_offset(store, source)
					  : (uint64_t)cluster << store->cluster_shift) +
				  (granule << store->granule_shift);

		change->to_merge &= ~BIT(granule);
		change->iov[0] = (struct iovec){buffer_of(change, granule), store->granule_size};
		/* Also before a read: some devices leave the buffer alone. */
		memset(change->iov[0].iov_base, 0, store->granule_size);
		if (!stored)
			change->iov[0].iov_len =
				length_in_image(volume, offset, store->granule_size);
		if (is_zeros(volume, cluster, source) || !change->iov[0].iov_len)
			continue;
		*io = (struct bdev_io){
			.op = BDEV_READ,
			.offset = offset,
			.length = change->iov[0].iov_len,
			.iov = change->iov,
			.iov_count = 1,
			.done = read_old_data,
		};
		change->reads_image = !stored;
		bdev_submit_for(bdev_channel(stored ? store->base : volume->disk->image), io,
				change->request);
		return;
	}
	write_data(change);
}

/*
 * Cleaning. What the holes of a cluster hold is unknown after a restart, or once granules have been
 * given up. A fill that must be flushed anyway zeroes them, so that the next ones need not be.
 */

static void clean_holes(struct bdev_io *io, int status)
{
	struct change *change = container_of(io, struct change, io);
	const struct lvstore *store = change->mapper->store;
	uint64_t run = lowest_run(change->to_zero);

	if (status)
		change->cleans = false;
	if (!run || !change->cleans) {
		read_old_data(io, 0);
		return;
	}
	change->to_zero &= ~run;
	*io = (struct bdev_io){
		.op = BDEV_WRITE_ZEROES,
		.flags = store->super.clear == LVSTORE_CLEAR_UNMAP &&
					 change->record.source < space_data_end(store)
				 ? BDEV_IO_MAY_UNMAP
				 : 0,
		.offset = cluster_offset(store, change->record.source) +
			  ((uint64_t)lowest_bit(run) << store->granule_shift),
		.length = (uint64_t)__builtin_popcountll(run) << store->granule_shift,
		.done = clean_holes,
	};
	bdev_submit_for(bdev_channel(store->base), io, change->request);
}

/* Until the store has settled, a hole may be in use by an old request or after a power cut. */
static bool can_clean(const struct lvstore *store, uint32_t cluster)
{
	return store->arena->soiled_in_round[cluster] <= store->settled_round &&
	       store->cluster_size <= MAX_CLUSTER_TO_CLEAN &&
	       bdev_supports(bdev_of(store->base), BDEV_WRITE_ZEROES);
}

/* Planning. */

struct plan {
	struct bdev_io *request;
	struct lvol *volume;
	uint32_t cluster;
	uint64_t touched, covered;
	struct claim **claim;
	struct layout layout;
};

static bool takes_nodes(const struct lvstore *store, const struct plan *plan, uint64_t granules)
{
	struct place place = plan->layout.place;

	return !place_is_private(store->arena, place) ||
	       (!is_table(place.entry) && granules != store->all_granules);
}

/* Where there is none, the request has been ended or set aside. */
static bool find_space(struct mapper *mapper, const struct plan *plan, bool takes_cluster,
		       uint64_t granules)
{
	const struct lvstore *store = mapper->store;
	uint64_t promised = is_promised_space(&plan->volume->state) ? 0 : store->promised_count;
	uint64_t records = NODES_PER_CHANGE * (mapper->change_count + 1ULL);
	struct bdev_io *request = plan->request;

	if (!takes_cluster && !takes_nodes(store, plan, granules))
		return true;

	bool fits = space_spare(store, records, promised) >= takes_cluster;

	if (fits && mapper->reserve_is_short &&
	    space_checkpoint_records(store) + records > store->reserved_records) {
		bdev_io_list_append(&mapper->awaiting_room, request);
	} else if (fits &&
		   space_spare(store, records, 0) - store->clearing_count >= takes_cluster) {
		return true;
	} else if (request->op == BDEV_UNMAP && !fits) { /* only a hint */
		bdev_hop_complete(request, 0);
	} else if (fits || store->pending_cluster_count) {
		bdev_io_list_append(&mapper->starved, request);
	} else {
		if (!store_holds_writes(store))
			log_limited(
				&mapper->full_log_limit, LOG_LEVEL_ERROR,
				"volume store %s is full: a write to %s failed; delete or unmap something, or grow the store",
				store->super.name, plan->volume->state.name);
		bdev_hop_complete(request, -ENOSPC);
	}
	return false;
}

static struct change *new_change(struct mapper *mapper, const struct plan *plan, uint64_t busy,
				 uint64_t granules, uint32_t source)
{
	struct change *change = pool_get(&mapper->change_pool);

	if (!*plan->claim) {
		*plan->claim = pool_get(&mapper->claim_pool);
		**plan->claim = (struct claim){.volume = plan->volume,
					       .cluster = plan->cluster,
					       .target = is_cluster(source) ? source : 0};
	}
	mapper_note_change_begun(mapper, plan->volume);
	change->mapper = mapper;
	change->request = plan->request;
	change->claim = *plan->claim;
	change->claim->busy |= busy;
	change->busy = busy;
	change->touched = plan->touched;
	change->cleans = change->needs_flush = false;
	change->record = (struct map_record){
		.head = {.type = RECORD_SAFE_MAP, .id = plan->volume->state.head.id},
		.cluster = plan->cluster,
		.source = source,
		.granules = granules,
	};
	return change;
}

static void begin_erasure(struct mapper *mapper, const struct plan *plan)
{
	bool has_image = is_from_image(plan->volume, plan->cluster, SOURCE_NONE);

	if (!(plan->covered & ~plan->layout.zeros))
		bdev_hop_complete(plan->request, 0);
	else if (find_space(mapper, plan, false, plan->covered))
		await_journal(new_change(mapper, plan, UINT64_MAX, plan->covered,
					 has_image ? SOURCE_ZERO : SOURCE_NONE));
}

static void begin_fill(struct mapper *mapper, const struct plan *plan)
{
	const struct layout *layout = &plan->layout;
	uint32_t target = *plan->claim ? (*plan->claim)->target : layout->own_cluster;
	uint64_t to_fill = plan->touched & ~(target ? layout_granules_in(layout, target) : 0);
	uint64_t padded = to_fill & ~plan->covered;
	bool one_granule = is_power_of_two(plan->touched);

	/* Part of an own granule must be written where it is, since others may be writing the rest.
	 */
	if (!(plan->touched & ~layout->owned) || padded & layout->owned ||
	    (!one_granule && plan->request->iov_count > BDEV_MAX_SEGMENTS - 2)) {
		bdev_hop_back(plan->request, disk_resume);
		return;
	}
	if (!find_space(mapper, plan, !target, to_fill))
		return;

	struct lvstore *store = mapper->store;
	bool cleans = target && !*plan->claim && can_clean(store, target);
	struct change *change = new_change(mapper, plan, cleans ? UINT64_MAX : plan->touched,
					   to_fill, target ?: space_take(store));
	bool is_zeroed = store->arena->soiled_in_round[change->record.source] == NEVER_SOILED;

	if (!is_zeroed || to_fill & ~layout->zeros) {
		change->record.head.type = RECORD_MAP;
		change->needs_flush = !is_zeroed || !store->vouched;
	}
	change->cleans = cleans;
	change->to_zero = store->all_granules & ~to_fill & ~layout_granules_in(layout, target);
	change->padded = change->to_merge = padded;
	clean_holes(&change->io, 0);
}

/* A write that copies in goes on only where no guest has overtaken it. */
static bool is_overtaken(const struct plan *plan, const struct copy_in *copy)
{
	uint64_t wanted = copy_in_granules(copy, &plan->layout) & plan->touched;

	if (!wanted)
		bdev_hop_complete(plan->request, 0);
	else if (wanted != plan->touched)
		bdev_hop_back(plan->request, disk_resume); /* to be divided */
	return wanted != plan->touched;
}

void change_begin(struct mapper *mapper, struct bdev_io *request)
{
	const struct lvstore *store = mapper->store;
	const struct copy_in *copy_in = disk_channel_of(request->hop.channel)->copy_in;
	struct plan plan;

	plan.request = request;
	plan.volume = disk_channel_of(request->hop.channel)->volume;
	plan.cluster = request->offset >> store->cluster_shift;
	plan.touched = granules_touched(store, request->offset, request->length);
	plan.covered = granules_covered(store, request->offset, request->length);
	plan.claim = find_claim(mapper, plan.volume, plan.cluster);

	bool erases = request->op == BDEV_UNMAP ||
		      (request->op == BDEV_WRITE_ZEROES && plan.covered == plan.touched);

	if (*plan.claim && (erases || (*plan.claim)->busy & plan.touched)) {
		bdev_io_list_append(&(*plan.claim)->waiting, request);
		return;
	}
	if (plan.volume->merging && merge_is_fencing(plan.volume->merging, plan.cluster)) {
		bdev_io_list_append(&mapper->fenced, request);
		return;
	}
	map_layout(plan.volume, plan.cluster, &plan.layout);
	if (copy_in && is_overtaken(&plan, copy_in))
		return;
	if (erases)
		begin_erasure(mapper, &plan);
	else
		begin_fill(mapper, &plan);
}
