/*
 * The list of peers' mappings, and what happens when a page of one cannot be had: its file has
 * shrunk, huge pages have run out, or the memory has failed. Touching such a page raises SIGBUS.
 *
 * The handler marks the mapping lost, covers the page with zeros so that the thread can go on, and
 * has the control thread tell the peer's owner. It covers no more than it must, since the kernel
 * fails I/O on a page that is missing, but would take a cover for data.
 */
#include "internal.h"

#include <penstock/control.h>
#include <penstock/iov.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

/* Each splits a mapping, and a process can have only so many. After these, all of it is covered. */
#define MAX_PAGE_COVERS 256

#define SMALLEST_PAGE_SIZE 4096

unsigned peer_mappings_lost;

/*
 * The control thread changes the list under this lock, and other threads read it under it. Nobody
 * touches a peer's memory while holding it, so the handler can take it too.
 */
static bool locked;
static struct list mappings = LIST_INIT(mappings);

static struct sigaction earlier_action;
static bus_error_cover *other_cover;
static bool news_posted;

static void lock(void)
{
	while (__atomic_test_and_set(&locked, __ATOMIC_ACQUIRE))
		sched_yield();
}

static void unlock(void)
{
	__atomic_clear(&locked, __ATOMIC_RELEASE);
}

struct peer_mapping *peer_mapping_at(const void *address)
{
	struct peer_mapping *mapping;

	assert(on_control_thread || load_once(locked));
	list_for_each(mapping, &mappings, link)
		if ((uintptr_t)address - (uintptr_t)mapping->pages < mapping->pages_size)
			return mapping;
	return NULL;
}

static bool find_loss(const struct iovec *iov, unsigned count, bool or_revoked)
{
	bool lost = false;

	lock();
	for (unsigned i = 0; i < count && !lost; i++) {
		const struct peer_mapping *mapping = peer_mapping_at(iov[i].iov_base);

		lost = mapping && (or_revoked ? mapping->covers : mapping->has_zeros);
	}
	unlock();
	return lost;
}

COLD bool peer_buffers_find_loss(const struct iovec *iov, unsigned count)
{
	return find_loss(iov, count, true);
}

COLD bool peer_buffers_find_zeros(const struct iovec *iov, unsigned count)
{
	return find_loss(iov, count, false);
}

/* Brings on any SIGBUS that reading the range would raise. */
static void touch(const struct iovec *iov, unsigned count, size_t skip, size_t length)
{
	for (; count && skip >= iov->iov_len; count--)
		skip -= iov++->iov_len;
	for (; count && length; count--, iov++, skip = 0) {
		const volatile char *start = (char *)iov->iov_base + skip;
		size_t part = MIN(length, iov->iov_len - skip);

		for (size_t at = 0; at < part;
		     at += SMALLEST_PAGE_SIZE - (uintptr_t)&start[at] % SMALLEST_PAGE_SIZE)
			(void)start[at];
		length -= part;
	}
}

int peer_buffers_check(const struct iovec *iov, unsigned count, size_t skip, size_t length)
{
	touch(iov, count, skip, length);
	return peer_buffers_are_lost(iov, count) ? -EIO : 0;
}

int peer_buffers_gather(const struct iovec *iov, unsigned count, size_t skip, void *to,
			size_t length)
{
	if (peer_buffers_check(iov, count, skip, length))
		return -EIO;
	iov_gather(iov, count, skip, to, length);
	return peer_buffers_are_lost(iov, count) ? -EIO : 0;
}

static void tell_if_lost(struct peer *peer)
{
	if (peer && load_once(peer->lost) && !peer->told) {
		peer->told = true;
		peer->on_loss(peer);
	}
}

static void tell_owners(struct message *news)
{
	struct peer_mapping *mapping;

	(void)news;
	(void)__atomic_exchange_n(&news_posted, false, __ATOMIC_ACQ_REL);
	list_for_each(mapping, &mappings, link)
		tell_if_lost(mapping->peer);
}

static bool put_zeros(char *start, size_t size)
{
	return mmap(start, size, PROT_READ | PROT_WRITE,
		    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0) != MAP_FAILED;
}

/* The marks come first, so that whoever has read a cover can find them. */
static bool cover(struct peer_mapping *mapping, const char *address)
{
	char *page = mapping->pages + round_down(address - mapping->pages, mapping->page_size);

	mapping->has_zeros = true;
	if (!mapping->covers++)
		__atomic_fetch_add(&peer_mappings_lost, 1, __ATOMIC_SEQ_CST);
	if (mapping->peer)
		__atomic_store_n(&mapping->peer->lost, true, __ATOMIC_SEQ_CST);
	return (mapping->covers <= MAX_PAGE_COVERS && put_zeros(page, mapping->page_size)) ||
	       put_zeros(mapping->pages, mapping->pages_size);
}

/* By the kernel, which fails on a page that the peer's file lacks. */
static int copy_buffers(const struct peer_mapping *mapping, int fd, const struct iovec *iov,
			size_t count)
{
	if (ftruncate(fd, (off_t)mapping->pages_size))
		return -errno;
	for (; count; count--, iov++)
		if (pwrite(fd, iov->iov_base, iov->iov_len,
			   (char *)iov->iov_base - mapping->pages) != (ssize_t)iov->iov_len)
			return -EIO;
	return 0;
}

/* A sparse file takes its place. The marks come first, as for a cover. */
int peer_mapping_revoke(struct peer_mapping *mapping, const struct iovec *kept, size_t count)
{
	int fd = memfd_create("revoked", MFD_CLOEXEC);
	int rc = fd < 0 ? -errno : copy_buffers(mapping, fd, kept, count);

	if (!rc) {
		lock();
		if (!mapping->covers++)
			__atomic_fetch_add(&peer_mappings_lost, 1, __ATOMIC_SEQ_CST);
		unlock();
		if (mmap(mapping->pages, mapping->pages_size, PROT_READ | PROT_WRITE,
			 MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED)
			rc = -errno;
		madvise(mapping->pages, mapping->pages_size, MADV_DONTDUMP);
	}
	close_fd(&fd);
	return rc;
}

static void bus_error(int number, siginfo_t *info, void *context)
{
	static struct message news = {.deliver = tell_owners};
	bool is_fault = info->si_code > 0, covered = false;
	bus_error_cover *other = load_once(other_cover);
	int saved_errno = errno;

	(void)context;
	if (is_fault) {
		lock();

		struct peer_mapping *mapping = peer_mapping_at(info->si_addr);

		covered = mapping && cover(mapping, info->si_addr);
		unlock();
	}
	if (covered) {
		if (!__atomic_exchange_n(&news_posted, true, __ATOMIC_ACQ_REL))
			control_post(&news);
	} else if (!is_fault || !other || !other(info->si_addr)) {
		/* Nobody's doing. A fault comes again by itself. */
		sigaction(number, &earlier_action, NULL);
		if (!is_fault)
			raise(number);
	}
	errno = saved_errno;
}

static void install_handler(void)
{
	sigaction(SIGBUS, &(struct sigaction){.sa_sigaction = bus_error, .sa_flags = SA_SIGINFO},
		  &earlier_action);
}

static void catch_bus_errors(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, install_handler);
}

void bus_errors_pass_to(bus_error_cover *other)
{
	store_once(other_cover, other);
	catch_bus_errors();
}

void mapping_register(struct peer_mapping *mapping)
{
	catch_bus_errors();
	lock();
	list_append(&mappings, &mapping->link);
	unlock();
}

void mapping_unregister(struct peer_mapping *mapping)
{
	lock();
	list_remove(&mapping->link);
	if (mapping->covers)
		__atomic_fetch_sub(&peer_mappings_lost, 1, __ATOMIC_RELAXED);
	unlock();
	tell_if_lost(mapping->peer); /* the news may still be on its way */
}
