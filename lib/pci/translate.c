/*
 * Pinning guests' memory as requests need it, and finding its IOVAs on the reactors.
 *
 * A device goes on using a pinned page after the guest has given it up, as to a balloon, and the
 * guest then has another in its place. So only huge pages, which are seldom given up, are pinned
 * unasked. They are pinned a step at a time, since the kernel brings in every page of a step, and
 * lets nobody else pin or unpin meanwhile.
 *
 * The control thread owns the areas. Reactors read a sorted copy, which is never changed, only
 * replaced, and is freed once each of them has been between two pollers.
 */
#include "internal.h"

#include <linux/kcmp.h>
#include <penstock/control.h>
#include <penstock/guest_memory.h>
#include <penstock/log.h>
#include <penstock/take_over.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Memory that is nobody's to pin is asked for again and again, but no more often than this. */
#define ASK_INTERVAL_US 2000

enum step_state { STEP_UNPINNED, STEP_PINNED, STEP_REFUSED };

/* The IOVAs of some memory. Each of a guest's controllers maps that anew, and they share this. */
struct pin {
	uint64_t iova, size;
	unsigned step_shift, users;
	bool has_warned;
	uint8_t steps[]; /* reactors read these too */
};

struct area {
	struct list link;
	char *start;
	size_t size;
	const struct peer_mapping *mapping; /* NULL for memory of our own */
	bool is_known;			    /* to the reactors */
	struct pin *pin;		    /* NULL where it is not to be pinned */
};

struct entry {
	uintptr_t start;
	uint64_t size, iova;
	const uint8_t *steps; /* or NULL */
	unsigned step_shift;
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
	bool open; /* until the control thread clears it, that has the rest too */
};

static struct list areas = LIST_INIT(areas);
static struct mutex lock; /* over known areas and the table; held for one step at most */
static unsigned users, pin_count, letting_go;
static struct condition pin_gone;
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

static struct entry entry_of(const struct area *area)
{
	const struct pin *pin = area->pin;

	if (!pin)
		return (struct entry){.start = (uintptr_t)area->start, .size = area->size};
	return (struct entry){(uintptr_t)area->start, area->size, pin->iova, pin->steps,
			      pin->step_shift};
}

static void publish_wait(void)
{
	struct table *old = table, *new = NULL;
	const struct area *area;
	size_t count = 0;

	list_for_each(area, &areas, link)
		count += area->is_known;
	if (count) {
		new = zalloc(sizeof(*new) + count * sizeof(new->entries[0]));
		list_for_each(area, &areas, link)
			if (area->is_known)
				new->entries[new->count++] = entry_of(area);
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

static struct area *add_area(void *address, size_t size, const struct peer_mapping *mapping)
{
	struct area *area = zalloc(sizeof(*area));

	*area = (struct area){.start = address, .size = size, .mapping = mapping};
	list_append(&areas, &area->link);
	return area;
}

void dma_offer(void *address, size_t size)
{
	ASSERT_CONTROL_THREAD();
	add_area(address, size, NULL);
}

static bool may_pin(const struct peer_mapping *mapping)
{
	static bool has_warned;

	if (!mapping || (mapping->peer && mapping->peer->wants_pinning))
		return true;
	if (mapping->page_size == (size_t)getpagesize())
		return false;
	if (!has_warned)
		log_warning(
			"guests on huge pages are pinned for NVMe drives. Such a guest must have "
			"no balloon and no free page reporting, or it will lose data; if one "
			"does, attach its drives with --bounce-only");
	has_warned = true;
	return true;
}

/* It may have zeros of our own in place of the guest's pages, which nobody else must be given. */
static bool is_lost(const struct peer_mapping *mapping)
{
	return mapping && load_once(mapping->covers);
}

/* Not by inode: on hugetlbfs those numbers wrap around, so two guests' files can have the same. */
static bool is_same_memory(const struct peer_mapping *a, const struct peer_mapping *b)
{
	return a && b && !is_lost(a) && !is_lost(b) && a->offset == b->offset &&
	       a->size == b->size &&
	       !syscall(SYS_kcmp, getpid(), getpid(), KCMP_FILE, a->fd, b->fd);
}

static void warn_of_copying(const struct error *err)
{
	log_warning("I/O to part of a guest's memory will be copied: %s", err->message);
}

/* Part of an area, for a helper thread. */
struct step {
	const struct area *area;
	uint64_t offset, size, iova;
	struct error err;
};

static int reserve(void *arg)
{
	struct step *step = arg;

	return iova_reserve(step->area->start, step->area->size, step->size, &step->iova,
			    &step->err);
}

static struct pin *get_pin_wait(const struct area *area)
{
	struct step step = {
		area, .size = MAX(DMA_PIN_STEP, area->mapping ? area->mapping->page_size : 0)};
	const struct area *other;

	list_for_each(other, &areas, link)
		if (other->pin && is_same_memory(area->mapping, other->mapping)) {
			other->pin->users++;
			return other->pin;
		}
	if (blocking_call_wait(reserve, &step)) {
		warn_of_copying(&step.err);
		return NULL;
	}

	struct pin *pin = zalloc(sizeof(*pin) + div_round_up(area->size, step.size));

	*pin = (struct pin){step.iova, area->size, __builtin_ctzll(step.size), .users = 1};
	pin_count++;
	return pin;
}

static int unpin(void *pin)
{
	iova_release(((const struct pin *)pin)->iova);
	return 0;
}

/* A successor may use the same addresses, once it has been told of them. */
static int let_go_wait(int (*run)(void *arg), void *arg)
{
	take_over_yield_wait(TAKE_OVER_REQUESTS);
	letting_go++;

	int result = blocking_call_wait(run, arg);

	letting_go--;
	return result;
}

bool pinning_is_letting_go(void)
{
	return letting_go;
}

static int unpin_inherited(void *arg)
{
	(void)arg;
	return iova_release_inherited_step();
}

static void release_inheritance_wait(void *arg)
{
	/* It rests during a further take-over, which it would keep putting off. */
	do
		take_over_yield_wait(TAKE_OVER_OBJECTS);
	while (let_go_wait(unpin_inherited, arg));
}

void pinning_release_inheritance(void)
{
	if (vfio_container_fd() >= 0 && fiber_spawn(release_inheritance_wait, NULL))
		log_warning("no memory is left to unpin what the earlier daemon had pinned");
}

int pinning_hold_wait(uint64_t timeout_us)
{
	int status = mutex_lock_within_wait(&lock, timeout_us);

	if (!status)
		mutex_unlock(&lock);
	return status;
}

static int pin_step(void *arg)
{
	struct step *step = arg;
	const struct pin *pin = step->area->pin;

	return iommu_map(step->area->start + step->offset,
			 MIN(BIT(pin->step_shift), pin->size - step->offset),
			 pin->iova + step->offset, &step->err);
}

static void pin_step_wait(const struct area *area, const char *address)
{
	struct pin *pin = area->pin;
	size_t index = (size_t)(address - area->start) >> pin->step_shift;
	struct step step = {.area = area, .offset = index << pin->step_shift};

	if (pin->steps[index] != STEP_UNPINNED)
		return;

	int status = blocking_call_wait(pin_step, &step);

	if (status && !pin->has_warned)
		warn_of_copying(&step.err);
	pin->has_warned |= status;
	store_release(pin->steps[index],
		      status || is_lost(area->mapping) ? STEP_REFUSED : STEP_PINNED);
}

/* Unlocks, since unpinning a large guest takes long. */
static void forget_and_unlock_wait(struct area *area, bool for_good)
{
	struct pin *pin = area->pin;
	bool was_known = area->is_known, is_last = pin && !--pin->users;

	area->is_known = false;
	area->pin = NULL;
	if (for_good) {
		list_remove(&area->link);
		free(area);
	}
	if (was_known)
		publish_wait();
	mutex_unlock(&lock);
	if (!is_last)
		return;
	let_go_wait(unpin, pin);
	free(pin);
	pin_count--;
	condition_broadcast(&pin_gone);
}

void dma_withdraw_wait(void *address)
{
	struct area *area = area_at(address);

	if (!area)
		return;
	mutex_lock_wait(&lock);
	forget_and_unlock_wait(area, true);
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

static struct area *first_known(void)
{
	struct area *area;

	list_for_each(area, &areas, link)
		if (area->is_known)
			return area;
	return NULL;
}

void dma_translation_leave_wait(void)
{
	struct area *area;

	users--;
	/* A user that joins meanwhile inherits what is left, and keeps the address space alive. */
	for (mutex_lock_wait(&lock); !users && (area = first_known()); mutex_lock_wait(&lock))
		forget_and_unlock_wait(area, false);
	mutex_unlock(&lock);
	while (!users && pin_count)
		condition_wait(&pin_gone, WAIT_FOREVER);
}

/* Returns false for memory that is neither a guest's nor offered. */
static bool look_into_wait(const char *address)
{
	const struct peer_mapping *mapping = peer_mapping_at(address);
	struct area *area = area_at(address);

	if (!area && mapping)
		area = add_area(mapping->pages, mapping->pages_size, mapping);
	if (!area)
		return false;
	if (!area->is_known) {
		area->pin = may_pin(area->mapping) ? get_pin_wait(area) : NULL;
		area->is_known = true;
		publish_wait();
	}
	if (area->pin)
		pin_step_wait(area, address);
	return true;
}

static void answer_wait(struct message *message)
{
	struct question *question = container_of(message, struct question, message);

	mutex_lock_wait(&lock);
	if (!users || take_over_holds(TAKE_OVER_OBJECTS) || !look_into_wait(question->address))
		question->next_ticks = env_ticks() + env_ticks_from_us(ASK_INTERVAL_US);
	mutex_unlock(&lock);
	store_release(question->open, false);
}

static COLD void ask_for(const void *address)
{
	struct question *question = &questions[reactor_index()];

	if (load_acquire(question->open) || reactor_now() < question->next_ticks)
		return;
	question->message.deliver_wait = answer_wait;
	question->address = address;
	store_once(question->open, true);
	control_post(&question->message);
}

static COLD void ask_for_steps(const struct entry *entry, const struct iovec *buffer)
{
	uint64_t first = (uintptr_t)buffer->iov_base - entry->start;
	uint64_t offset = load_once(entry->steps[first >> entry->step_shift]) == STEP_PINNED
				  ? first + buffer->iov_len - 1
				  : first;

	if (load_once(entry->steps[offset >> entry->step_shift]) == STEP_UNPINNED)
		ask_for((void *)(entry->start + offset));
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

/* For a buffer that is not empty. False where devices cannot reach it. */
static ALWAYS_INLINE bool find_iova(const struct table *known, const struct iovec *buffer,
				    uint64_t *iova)
{
	const struct entry *entry = find_entry(known, (uintptr_t)buffer->iov_base);

	if (unlikely(!entry)) {
		ask_for(buffer->iov_base);
		return false;
	}

	uint64_t first = (uintptr_t)buffer->iov_base - entry->start;
	uint64_t last = first + buffer->iov_len - 1;
	const uint8_t *steps = entry->steps;
	unsigned shift = entry->step_shift;

	debug_assert(buffer->iov_len <= DMA_PIN_STEP);
	if (!steps || unlikely(last >= entry->size))
		return false;
	*iova = entry->iova + first;
	if (likely(load_acquire(steps[first >> shift]) == STEP_PINNED &&
		   load_acquire(steps[last >> shift]) == STEP_PINNED))
		return true;
	ask_for_steps(entry, buffer);
	return false;
}

static __attribute__((noinline)) int translate_list(const struct table *known,
						    const struct iovec *iov, unsigned count,
						    struct dma_segment *segments, unsigned max)
{
	uint64_t iova, end = 0;
	unsigned used = 0;

	for (const struct iovec *last = iov + count; iov < last; iov++) {
		if (unlikely(!iov->iov_len))
			continue;
		if (!find_iova(known, iov, &iova))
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

int dma_translate(const struct iovec *iov, unsigned count, struct dma_segment *segments,
		  unsigned max)
{
	ASSERT_REACTOR();

	const struct table *known = load_acquire(table);

	if (count != 1 || !max || !iov->iov_len)
		return translate_list(known, iov, count, segments, max);
	segments->length = iov->iov_len;
	return find_iova(known, iov, &segments->iova) ? 1 : -EFAULT;
}
