/*
 * A device's interrupt, as what starts its poller again once the spin is over (see spin.h).
 *
 * A device may have none, or lose some, so a timer stands behind it: a slow one while interrupts
 * are seen to come, and a quick one otherwise.
 */
#pragma once

#include <penstock/spin.h>

/* Belongs to one reactor. All zeros but for `poller` to begin with. */
struct interrupt {
	struct poller *poller;
	struct spin spin;
	struct watch watch;
	struct timer nap;
	bool works;	 /* one has come, and the timer has not had to stand in since */
	bool has_napped; /* it was the timer that started the poller */
};

/* In place of spin_expect() and spin_found(). */
bool interrupt_expect(struct interrupt *interrupt);
void interrupt_found_work(struct interrupt *interrupt);

/*
 * Stops the poller until the eventfd is signalled, or `fd` is -1 and it is time to look. The caller
 * has let the device interrupt, and has looked once more since.
 */
void interrupt_sleep(struct interrupt *interrupt, int fd);

/* Stops the poller, and keeps anything from starting it. The descriptor may then be closed. */
void interrupt_stop(struct interrupt *interrupt);
