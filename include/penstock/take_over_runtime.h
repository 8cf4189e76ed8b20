/* Carrying out a take-over, on a connection that the two daemons have. See take_over.h. */
#pragma once

#include <penstock/take_over.h>

struct take_over_limits {
	uint64_t pause_us;    /* for which guests may wait; their front ends wait thrice that */
	uint64_t patience_us; /* for which the successor may be silent while it prepares */
};

/*
 * The predecessor's side. After a failure the daemon serves as before. After a success, which gives
 * the successor's process id, it must end at once and take nothing apart. -ESRCH means the same,
 * except that the successor has died since its commit.
 */
int take_over_offer_wait(int fd, struct take_over_limits limits, void (*committed)(pid_t successor),
			 struct error *err);

/*
 * For a daemon that has been told to stop. Returns false where a successor has committed: that one
 * gets the signal, and nothing here may begin to stop.
 */
bool take_over_withdraw(void);

/* After that: returns when it serves as before. */
void take_over_resumed_wait(void);

/* The successor's side. After an error, take_over_give_up_wait() must follow. */

/* Before its reactors start. It is arriving from now on. */
void take_over_set_out(void);

/* Returns once take_over_inherited() has its answers. */
int take_over_arrive_wait(int fd, uint64_t patience_us, struct error *err);

/* For when the objects have been made. On success, this daemon serves. */
int take_over_complete_wait(uint64_t pause_us, struct error *err);

/* Tells the predecessor. The process must then end, or be replaced, and take nothing apart. */
void take_over_give_up_wait(struct error *err);
