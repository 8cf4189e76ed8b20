/* Time, in ticks of a microsecond, which the seed decides like everything else; see build.mk. */
#include "sim.h"

#include <penstock/job.h>

#define LOOKS_PER_STALL 25

uint64_t __wrap_env_ticks_from_eal(void);	 /* NOLINT: the linker's name */
uint64_t __wrap_env_ticks_from_us(uint64_t us);	 /* NOLINT */
uint64_t __wrap_env_ticks_to_ns(uint64_t ticks); /* NOLINT */
void __wrap_fiber_share_wait(void);		 /* NOLINT */

/* Now and then the thread loses its core, for up to two seconds. */
uint64_t __wrap_env_ticks_from_eal(void) /* NOLINT */
{
	static uint64_t now = 1;

	return now += random_one_in(LOOKS_PER_STALL) ? BIT(random_below(22)) : 1;
}

uint64_t __wrap_env_ticks_from_us(uint64_t us) /* NOLINT */
{
	return us;
}

void __wrap_fiber_share_wait(void) /* NOLINT */
{
	if (random_one_in(16))
		guests_pass_time_wait(random_below(8 << random_below(5)));
}

/* So that the loop's alarm rings at once. */
uint64_t __wrap_env_ticks_to_ns(uint64_t ticks) /* NOLINT */
{
	(void)ticks;
	return 0;
}

void __wrap_job_sleep_wait(struct job *job, uint64_t us); /* NOLINT */
void __real_job_sleep_wait(struct job *job, uint64_t us); /* NOLINT */

void __wrap_job_sleep_wait(struct job *job, uint64_t us) /* NOLINT */
{
	if (us == WAIT_FOREVER || device_crashed())
		__real_job_sleep_wait(job, WAIT_FOREVER);
	else
		guests_pass_time_wait(1 + random_below(400));
}

int __wrap_blocking_call_wait(int (*run)(void *arg), void *arg); /* NOLINT */

/* A helper thread would take real time. */
int __wrap_blocking_call_wait(int (*run)(void *arg), void *arg) /* NOLINT */
{
	guests_pass_time_wait(random_below(8 << random_below(5)));
	return run(arg);
}
