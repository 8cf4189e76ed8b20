#pragma once

#include <penstock/app.h>

/*
 * Stops every subsystem, and returns once nothing is running any more. Where something will not
 * end, this calls `leave` instead, which ends the process: `in_order` says that only calls are
 * left, which hold no disk.
 */
void stop_everything_wait(uint64_t timeout_us, void (*leave)(bool in_order));
