/* What the files of lib/control share. */
#pragma once

#include <penstock/control.h>

struct fiber;

struct fiber *fiber_self(void);

/* Has a suspended fiber run soon. Waking it again before then changes nothing. */
void fiber_wake(struct fiber *fiber);

/* Returns after fiber_wake(), or at the deadline, which may be WAIT_FOREVER. */
void fiber_suspend_wait(uint64_t deadline_ticks);

/* Forgets the fibers that have not finished. */
void fibers_drop(void);

uint64_t deadline_after(uint64_t timeout_us);
int fd_until_wait(int fd, uint32_t events, uint64_t deadline_ticks);

/* From any thread: reactor_post() to the control thread. Does nothing once that has ended. */
void control_send(struct message *message);

void helpers_set_affinity(const cpu_set_t *cores);

/* bequests.c: its `fd` is -1 where there is none of that name. It has no `name`. */
struct listener_socket bequest_take(const char *name);
