/* Sleeping until a device interrupts, without depending on it. */
#include <penstock/env.h>
#include <penstock/interrupt.h>
#include <sys/epoll.h>

#define BACKSTOP_US 20000
/* Without interrupts, a nap is a part of the wait so far, so it adds only that part to it. */
#define NAPS_PER_WAIT 4
#define SHORTEST_NAP_US 25
#define LONGEST_NAP_US 1000

static void interrupted(struct watch *watch, uint32_t events)
{
	struct interrupt *interrupt = container_of(watch, struct interrupt, watch);

	(void)events;
	interrupt->works = true;
	interrupt->has_napped = false;
	poller_start(interrupt->poller);
}

static void nap_ended(struct timer *timer)
{
	struct interrupt *interrupt = container_of(timer, struct interrupt, nap);

	interrupt->has_napped = !list_is_linked(&interrupt->poller->link);
	poller_start(interrupt->poller);
}

bool interrupt_expect(struct interrupt *interrupt)
{
	interrupt->has_napped = false;
	return spin_expect(&interrupt->spin);
}

void interrupt_found_work(struct interrupt *interrupt)
{
	interrupt->works &= !interrupt->has_napped;
	interrupt->has_napped = false;
	spin_found(&interrupt->spin);
}

static uint64_t nap_ticks(const struct interrupt *interrupt)
{
	uint64_t ticks = (reactor_now() - interrupt->spin.since_ticks) / NAPS_PER_WAIT;

	if (interrupt->works)
		return env_ticks_from_us(BACKSTOP_US);
	return MIN(MAX(ticks, env_ticks_from_us(SHORTEST_NAP_US)),
		   env_ticks_from_us(LONGEST_NAP_US));
}

void interrupt_sleep(struct interrupt *interrupt, int fd)
{
	/* It is never read, so one that was signalled before the watch began is seen too. */
	if (!interrupt->watch.started && fd >= 0) {
		interrupt->watch.ready = interrupted;
		watch_start(&interrupt->watch, fd, EPOLLIN | EPOLLET);
	}
	interrupt->works &= fd >= 0 && interrupt->watch.started;
	/* One backstop serves many sleeps, since moving a timer can cost a system call. */
	if (!interrupt->works || !list_is_linked(&interrupt->nap.link)) {
		interrupt->nap.expired = nap_ended;
		timer_start(&interrupt->nap, reactor_now() + nap_ticks(interrupt));
	}
	interrupt->has_napped = false;
	poller_stop(interrupt->poller);
}

void interrupt_stop(struct interrupt *interrupt)
{
	watch_stop(&interrupt->watch);
	timer_stop(&interrupt->nap);
	poller_stop(interrupt->poller);
	interrupt->works = interrupt->has_napped = false;
}
