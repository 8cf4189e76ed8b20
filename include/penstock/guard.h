/*
 * Guard rails: calls that are allowed, since scripts rely on them, but are more often a slip.
 *
 * A method with RPC_GUARDED takes `force`. Whatever code sees the danger, however deep below the
 * handler, calls guard_check(), which knows the call that its fiber is making. bdev_guard.h has the
 * usual checks. For the control thread only.
 */
#pragma once

#include <penstock/util.h>

/* --protect. It is set before any other thread starts, so any may read it. */
extern bool guard_protects;

/*
 * Says what would be lost, as in "controller vm1 would lose its disk". Returns 0 where the call may
 * go on: with a warning in the log, unless the state file or the daemon itself is acting. Otherwise
 * it returns -EACCES, which is then the call's error code, whatever its handler makes of it.
 */
int guard_check(struct error *err, const char *format, ...) PRINTF_LIKE(2, 3);

/* False where guard_check() would do nothing, so that a costly look can be left out. */
bool guard_is_watching(void);
