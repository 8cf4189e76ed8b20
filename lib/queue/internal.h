/* What the files of the queue library share. */
#pragma once

#include "policy.h"

#include <penstock/queue.h>

/* group.c */
struct reactor *group_pin_of(const struct queue_group *group, unsigned index); /* or NULL */
void group_set_pin(struct queue_group *group, unsigned index, struct reactor *reactor);

/* queue.c: takes over a hold on the queue from its caller. */
int queue_move_wait(struct queue *queue, struct reactor *to, uint64_t timeout_us);

unsigned queue_poll(struct poller *poller);    /* what its poller does */
void queue_apply_poll_us(struct queue *queue); /* paused or not */

/* queue.c: each runs on the reactor of the queue that it is given. */
void queue_attach(void *queue);
void queue_begin_leaving(void *queue);	  /* it takes no more requests, and stays attached */
void queue_leave_if_drained(void *queue); /* or else it goes on as before */

/* hold.c: whether a queue that is made now must wait for the end of a take-over. */
bool queues_are_held(void);

/* trim.c: on the reactor of a queue that parks. Unlinking `untrimmed_link` cancels it. */
void trim_later(struct queue *queue);

/* balancer.c */
struct reactor *balancer_place(const struct queue *queue); /* one that is about to run */
void balancer_leave_alone(struct queue *queue);		   /* it has moved, or failed to */
void balancer_wake(void);				   /* from any thread */

/* A reactor whose queues have work calls this, from that time on. An idle one reports nothing. */
extern __thread uint64_t balancer_report_ticks;
void balancer_report(void);
