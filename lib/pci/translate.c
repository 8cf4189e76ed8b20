/*
 * Pinning guests' memory when a request first needs it, and finding its IOVAs on the reactors.
 *
 * The control thread owns the areas. Reactors read a sorted copy, which is never changed, only
 * replaced, and is freed once each of them has been between two pollers.
 */
#include <penstock/control.h>
#include <penstock/dma.h>
#include <penstock/env.h>
#include <penstock/guest_memory.h>
#include <penstock/log.h>

/* Memory that cannot be pinned is asked for again and again, but no more often than this. */
#define ASK_INTERVAL_US 2000

enum area_state { AREA_OFFERED, AREA_CHANGING, AREA_PINNED, AREA_REFUSED };

struct area {
	struct list link;
	char *start;
	size_t size;
	uint64_t iova;
	enum area_state state;
	struct error err;
};

struct entry {
	uintptr_t start;
	uint64_t size, iova; /* an IOVA of 0: it was refused */
};

struct table {
	unsigned count;
	struct entry entries[];
};

/* A reactor's one question to the control thread. */
struct question {
	_Alignas(CACHE_LINE) struct message message;
	const char *address;
	uint64_t next_ticks;
	bool open; /* cleared by the control thread */
};

static struct list areas = LIST_INIT(areas);
static struct condition area_changed;
static unsigned users;
static struct table *table;
static struct question questions[REACTOR_MAX];

static int compare_entries(const void *a, const void *b)
{
	const struct entry *left = a, *right = b;

	return (left->start > right->start) - (left->start < right->start);
}

static void do_nothing(void *arg)
{
	(void)arg;
}

static bool is_settled(const struct area *area)
{
	return area->state == AREA_PINNED || area->state == AREA_REFUSED;
}

static void publish_wait(void)
{
	struct table *old = table, *new = NULL;
	const struct area *area;
	size_t count = 0;

	list_for_each(area, &areas, link)
		count += is_settled(area);
	if (count) {
		new = zalloc(sizeof(*new) + count * sizeof(new->entries[0]));
		list_for_each(area, &areas, link)
			if (is_settled(area))
				new->entries[new->count++] = (struct entry){(uintptr_t)area->start,
									    area->size, area->iova};
		qsort(new->entries, count, sizeof(new->entries[0]), compare_entries);
	}
	store_release(table, new);
	reactors_call_wait(do_nothing, NULL);
	free(old);
}

static struct area *area_at(const char *address)
{
	struct area *area;

	list_for_each(area, &areas, link)
		if ((uintptr_t)address - (uintptr_t)area->start < area->size)
			return area;
	return NULL;
}

void dma_offer(void *address, size_t size)
{
	ASSERT_CONTROL_THREAD();

	struct area *area = zalloc(sizeof(*area));

	area->start = address;
	area->size = size;
	list_append(&areas, &area->link);
}

static int pin(void *arg)
{
	struct area *area = arg;

	return dma_map(area->start, area->size, &area->iova, &area->err);
}

static int unpin(void *arg)
{
	dma_unmap(((const struct area *)arg)->iova);
	return 0;
}

static void pin_wait(struct area *area)
{
	area->state = AREA_CHANGING;

	int status = blocking_call_wait(pin, area);

	if (status)
		log_warning("I/O to %zu MiB of a guest's memory will be copied: %s",
			    area->size >> 20, area->err.message);
	area->state = status ? AREA_REFUSED : AREA_PINNED;
	condition_broadcast(&area_changed);
	publish_wait();
}

static void unpin_wait(struct area *area)
{
	area->state = AREA_CHANGING;
	publish_wait();
	if (area->iova)
		blocking_call_wait(unpin, area);
	area->iova = 0;
	area->state = AREA_OFFERED;
	condition_broadcast(&area_changed);
}

void dma_withdraw_wait(void *address)
{
	struct area *area;

	while ((area = area_at(address)) && area->state != AREA_OFFERED) {
		if (area->state == AREA_CHANGING)
			condition_wait(&area_changed, WAIT_FOREVER);
		else
			unpin_wait(area);
	}
	if (area)
		list_remove(&area->link);
	free(area);
}

static void forget_mapping_wait(struct peer_mapping *mapping)
{
	dma_withdraw_wait(mapping->pages);
}

void dma_translation_join(void)
{
	static struct peer_mapping_observer observer = {.unmapping_wait = forget_mapping_wait};

	if (!list_is_linked(&observer.link))
		peer_mappings_observe(&observer);
	users++;
}

static struct area *first_in_use(void)
{
	struct area *area;

	list_for_each(area, &areas, link)
		if (area->state != AREA_OFFERED)
			return area;
	return NULL;
}

void dma_translation_leave_wait(void)
{
	struct area *area;

	users--;
	/* A user that joins meanwhile inherits what is left, and keeps the address space alive. */
	while (!users && (area = first_in_use())) {
		if (area->state == AREA_CHANGING)
			condition_wait(&area_changed, WAIT_FOREVER);
		else
			unpin_wait(area);
	}
}

static void answer_wait(struct message *message)
{
	struct question *question = container_of(message, struct question, message);
	const char *address = question->address;
	const struct peer_mapping *mapping = peer_mapping_at(address);

	store_release(question->open, false);
	if (!users)
		return;
	if (mapping && !area_at(address))
		dma_offer(mapping->pages, mapping->pages_size);

	struct area *area = area_at(address);

	if (area && area->state == AREA_OFFERED)
		pin_wait(area);
}

static COLD void ask_for(const void *address)
{
	struct question *question = &questions[reactor_index()];

	if (reactor_now() < question->next_ticks || load_acquire(question->open))
		return;
	question->message.deliver_wait = answer_wait;
	question->address = address;
	question->next_ticks = reactor_now() + env_ticks_from_us(ASK_INTERVAL_US);
	question->open = true;
	control_post(&question->message);
}

static const struct entry *find_entry(const struct table *known, uintptr_t address)
{
	if (unlikely(!known))
		return NULL;

	const struct entry *entry = known->entries;

	for (unsigned count = known->count; count > 1; count -= count / 2)
		if (entry[count / 2].start <= address)
			entry += count / 2;
	return address - entry->start < entry->size ? entry : NULL;
}

int dma_translate(const struct iovec *iov, unsigned count, struct dma_segment *segments,
		  unsigned max)
{
	ASSERT_REACTOR();

	const struct table *known = load_acquire(table);
	uint64_t end = 0;
	unsigned used = 0;

	for (const struct iovec *last = iov + count; iov < last; iov++) {
		if (unlikely(!iov->iov_len))
			continue;

		const struct entry *entry = find_entry(known, (uintptr_t)iov->iov_base);

		if (unlikely(!entry)) {
			ask_for(iov->iov_base);
			return -EFAULT;
		}

		uint64_t offset = (uintptr_t)iov->iov_base - entry->start;
		uint64_t iova = entry->iova + offset;

		if (unlikely(!entry->iova || iov->iov_len > entry->size - offset))
			return -EFAULT;
		if (used && iova == end)
			segments[used - 1].length += iov->iov_len;
		else if (likely(used < max))
			segments[used++] = (struct dma_segment){iova, iov->iov_len};
		else
			return -E2BIG;
		end = iova + iov->iov_len;
	}
	return (int)used;
}
