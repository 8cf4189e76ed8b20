/*
 * Each list has its holds in the order of their arrival, granted or not, and each hold counts the
 * earlier ones that are in its way. So a release wakes exactly those whose turn it is.
 */
#include <penstock/range_lock.h>

#define SPINS_BEFORE_YIELD 1000 /* its holder's thread has then lost its core */

static struct range_list *list_of(struct range_lock *lock, const struct range_hold *hold)
{
	return &lock->lists[hold->offset / RANGE_LOCK_ZONE % RANGE_LOCK_LISTS];
}

static void lock_list(struct range_list *list)
{
	while (unlikely(__atomic_exchange_n(&list->locked, true, __ATOMIC_ACQUIRE)))
		for (unsigned spins = 0; load_once(list->locked); spins++)
			if (spins >= SPINS_BEFORE_YIELD)
				sched_yield();
	if (unlikely(!list_is_linked(&list->holds)))
		list_init(&list->holds);
}

static void unlock_list(struct range_list *list)
{
	store_release(list->locked, false);
}

static bool conflict(const struct range_hold *a, const struct range_hold *b)
{
	return a->offset < b->offset + b->length && b->offset < a->offset + a->length &&
	       !(a->is_shared && b->is_shared);
}

static bool take(struct range_lock *lock, struct range_hold *hold)
{
	struct range_list *list = list_of(lock, hold);
	const struct range_hold *earlier;
	uint32_t blockers = 0;

	debug_assert(range_fits(hold->offset % RANGE_LOCK_ZONE, hold->length, RANGE_LOCK_ZONE));
	lock_list(list);
	if (unlikely(hold->tags & load_once(lock->waived_tags))) {
		hold->link = (struct list){0};
	} else {
		list_for_each(earlier, &list->holds, link)
			blockers += conflict(earlier, hold);
		list_append(&list->holds, &hold->link);
		list->waiting_count += blockers > 0;
	}
	hold->blockers = blockers;
	unlock_list(list);
	return !blockers;
}

bool range_lock_take(struct range_lock *lock, struct range_hold *hold)
{
	hold->reactor = reactor_self();
	hold->completion = NULL;
	return take(lock, hold);
}

void range_lock_take_wait(struct range_lock *lock, struct range_hold *hold)
{
	struct completion granted = {0};

	hold->completion = &granted;
	if (!take(lock, hold))
		completion_wait(&granted);
	hold->completion = NULL;
}

/* Waking a thread can take a system call, so that is left until the list is unlocked. */
static void grant_later(struct range_list *list, struct range_hold *hold, struct message **due)
{
	list->waiting_count--;
	hold->blockers = 0;
	hold->granted.next = *due;
	*due = &hold->granted;
}

static void grant(struct message *due)
{
	while (due) {
		struct range_hold *hold = container_of(due, struct range_hold, granted);

		due = due->next;
		if (hold->completion)
			completion_signal(hold->completion);
		else
			reactor_post(hold->reactor, &hold->granted);
	}
}

static void withdraw(struct range_list *list, struct range_hold *hold, struct message **due)
{
	for (struct list *node = hold->link.next; list->waiting_count && node != &list->holds;
	     node = node->next) {
		struct range_hold *later = container_of(node, struct range_hold, link);

		if (conflict(hold, later) && !--later->blockers)
			grant_later(list, later, due);
	}
	list_remove(&hold->link);
}

void range_lock_release(struct range_lock *lock, struct range_hold *hold)
{
	struct range_list *list = list_of(lock, hold);
	struct message *due = NULL;

	lock_list(list);
	debug_assert(!hold->blockers);
	if (likely(list_is_linked(&hold->link)))
		withdraw(list, hold, &due);
	unlock_list(list);
	grant(due);
}

void range_lock_waive(struct range_lock *lock, uint32_t tags)
{
	store_once(lock->waived_tags, tags);
	for (struct range_list *list = lock->lists; list < lock->lists + RANGE_LOCK_LISTS; list++) {
		struct message *due = NULL;
		struct range_hold *hold;

		lock_list(list);
		list_for_each_safe(hold, &list->holds, link) {
			if (!(hold->tags & tags))
				continue;
			withdraw(list, hold, &due);
			if (hold->blockers)
				grant_later(list, hold, &due);
		}
		unlock_list(list);
		grant(due);
	}
}
