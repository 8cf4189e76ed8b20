/* The process that takes over: see take_over.h for what passes between the two daemons. */
#pragma once

#include <penstock/app.h>

#define PROCESS_PART "process" /* the kind of predecessor.c's part */

/* Before any thread is started: finds the running daemon, and becomes its user. */
int successor_connect(const struct app_options *options, struct error *err);

/* Asks it to hand over. The objects are made next. */
int successor_begin_wait(struct error *err);

/* After that. On success this daemon serves. */
int successor_complete_wait(struct error *err);

/* Says that the start-up is over, to a process that waits for that. */
void successor_announce(void);

/* Ends the process, or begins it again for another attempt. */
_Noreturn void successor_give_up_wait(struct error *err);
